"""The record of a run: its events, folded into one result per case and a verdict."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path

from npuflow.records.events import (
    CardQuarantined,
    CaseEnded,
    Ending,
    Event,
    Notice,
    Outcome,
    PlannedCase,
    RunEnded,
    RunResumed,
    RunStarted,
    SlotChanged,
    Spilled,
    StageEnded,
    StageStarted,
    Status,
    StepResult,
    Stop,
)
from npuflow.suites.case import Stage

KILLED = Stop("the run was killed, or is still going", 128 + 9)


@dataclass(slots=True)
class StageRecord:
    """One attempt at one stage. It counts as interrupted until its end is known."""

    stage: Stage
    attempt: int
    log: str
    card: str | None
    slot: int
    start_s: float
    end_s: float
    ending: Ending = Ending.INTERRUPTED
    steps: tuple[StepResult, ...] = ()
    reason: str = ""
    detail: str = ""
    leaked: int = 0

    @property
    def duration_s(self) -> float:
        return self.end_s - self.start_s

    @property
    def peak_bytes(self) -> int:
        return max((step.peak_bytes for step in self.steps), default=0)

    @property
    def failed(self) -> bool:
        return self.ending in (Ending.FAILED, Ending.TIMED_OUT)


@dataclass(slots=True)
class CaseRecord:
    case: PlannedCase
    stages: list[StageRecord] = field(default_factory=list)
    """Of every attempt, in order."""
    blamed_cards: set[str] = field(default_factory=set)
    ended: CaseEnded | None = None

    @property
    def attempts(self) -> list[list[StageRecord]]:
        by_number: dict[int, list[StageRecord]] = {}
        for stage in self.stages:
            by_number.setdefault(stage.attempt, []).append(stage)
        return list(by_number.values())

    @property
    def last_attempt(self) -> list[StageRecord]:
        return self.attempts[-1] if self.stages else []

    @property
    def own_failures(self) -> list[StageRecord]:
        """The failed stages that no card is blamed for."""
        return [
            attempt[-1]
            for attempt in self.attempts
            if attempt[-1].failed and not any(stage.card in self.blamed_cards for stage in attempt)
        ]

    @property
    def outcome(self) -> Outcome:
        """A pass is refined here, since a card can be blamed after the case has ended."""
        if self.ended is None:
            return Outcome.NOT_RUN
        if self.ended.outcome is not Outcome.PASSED:
            return self.ended.outcome
        if self.own_failures:
            return Outcome.FLAKY
        return Outcome.LEAKY if any(stage.leaked for stage in self.last_attempt) else Outcome.PASSED

    @property
    def status(self) -> Status:
        return self.ended.outcome.status if self.ended else "SKIP"

    @property
    def reason(self) -> str:
        return self.ended.reason if self.ended else "not run"


class Record:
    """Feed it events as they happen, or all at once from a journal."""

    def __init__(self, folder: Path, start: RunStarted, events: Iterable[Event] = ()) -> None:
        self.folder = folder
        self.start = start
        self.cases = {case.id: CaseRecord(case) for case in start.cases}
        self.slot_changes: list[SlotChanged] = []
        self.quarantined: dict[str, CardQuarantined] = {}
        self.spills: list[Spilled] = []
        self.notices: list[Notice] = []
        self.resumes: list[RunResumed] = []
        self.end: RunEnded | None = None
        self.now_s = 0.0
        """The time of the latest event."""
        self._open: dict[str, StageRecord] = {}
        for event in events:
            self.apply(event)
        self._interrupt_open_stages()

    def apply(self, event: Event) -> None:
        if isinstance(event, RunStarted):
            return
        self.now_s = max(self.now_s, event.at_s)
        match event:
            case StageStarted(at_s=at_s):
                stage = StageRecord(
                    event.stage, event.attempt, event.log, event.card, event.slot, at_s, at_s
                )
                self.cases[event.case].stages.append(stage)
                self._open[event.case] = stage
            case StageEnded():
                stage = self._open.pop(event.case)
                stage.end_s, stage.ending, stage.steps = event.at_s, event.ending, event.steps
                stage.reason, stage.detail, stage.leaked = event.reason, event.detail, event.leaked
            case CaseEnded():
                self.cases[event.case].ended = event
            case SlotChanged():
                self.slot_changes.append(event)
            case CardQuarantined():
                self.quarantined.setdefault(event.card, event)
                for victim in event.victims:
                    self.cases[victim].blamed_cards.add(event.card)
            case Spilled():
                self.spills.append(event)
            case Notice():
                self.notices.append(event)
            case RunResumed():
                self._interrupt_open_stages()
                self._open.clear()
                self.resumes.append(event)
                self.end = None
            case RunEnded():
                self._interrupt_open_stages()
                self.end = event

    def _interrupt_open_stages(self) -> None:
        for stage in self._open.values():
            stage.end_s = self.now_s

    @property
    def finished_at(self) -> datetime:
        if self.end:
            return self.end.finished_at
        return self.start.started_at + timedelta(seconds=self.now_s)

    @property
    def stop(self) -> Stop | None:
        return self.end.stop if self.end else KILLED

    @property
    def summary(self) -> dict[Status, int]:
        counts = Counter(case.status for case in self.cases.values())
        return {"PASS": counts["PASS"], "FAIL": counts["FAIL"], "SKIP": counts["SKIP"]}

    @property
    def failures(self) -> list[CaseRecord]:
        return [case for case in self.cases.values() if case.status == "FAIL"]

    @property
    def exit_code(self) -> int:
        """0 only if every planned case has a result, none failed, and at least one passed."""
        if self.stop:
            return self.stop.exit_code
        summary = self.summary
        if summary["FAIL"] or any(case.ended is None for case in self.cases.values()):
            return 1
        # A shard may hold no runnable case; the merge asks the same of the whole suite.
        return 0 if summary["PASS"] or self.start.dry_run or self.start.shard else 1
