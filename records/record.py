"""The record of a run: its events, folded into one result per case and a verdict."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from pathlib import Path

from npuflow.records.events import (
    BatchPassed,
    BudgetSpent,
    CardQuarantined,
    CardUsed,
    CaseEnded,
    CasesAdded,
    EditsFound,
    Event,
    Notice,
    Replanned,
    RunEnded,
    RunFailed,
    RunResumed,
    RunStarted,
    SlotChanged,
    Spilled,
    StageEnded,
    StageStarted,
    Stop,
)
from npuflow.records.outcomes import (
    FAILED_ENDINGS,
    NO_METRICS,
    STAGE_FACTS,
    Doubt,
    Ending,
    InnerTest,
    Outcome,
    Raised,
    Status,
    StepResult,
)
from npuflow.records.planned import PlannedCase
from npuflow.suites.case import Stage

KILLED = Stop("the run was killed, or is still going", 128 + 9)

_TIMEOUT = re.compile(r"time-?out|timed out", re.IGNORECASE)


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
    marker: str = ""
    worker_start_s: float = 0.0
    error: Raised | None = None
    doubt: Doubt | None = None
    cards_wanted: int = 0
    device_memory_bytes: int = 0
    out_of_memory: bool = False
    inconclusive: bool = False
    logged: bool = True
    tests: tuple[InnerTest, ...] = ()
    metrics: Mapping[str, float] = field(default_factory=lambda: NO_METRICS)

    @property
    def cards(self) -> list[str]:
        return self.card.split(",") if self.card else []

    @property
    def duration_s(self) -> float:
        return self.end_s - self.start_s

    @property
    def peak_bytes(self) -> int:
        return max((step.peak_bytes for step in self.steps), default=0)

    @property
    def failed(self) -> bool:
        return self.ending in FAILED_ENDINGS


def ran_out_of_time(stage: StageEnded | StageRecord) -> bool:
    """By our limit, or by one of the suite's own."""
    if stage.error and _TIMEOUT.search(f"{stage.error.type} {stage.error.message[:200]}"):
        return True
    return stage.ending is Ending.TIMED_OUT


@dataclass(slots=True)
class CaseRecord:
    case: PlannedCase
    stages: list[StageRecord] = field(default_factory=list)
    """Of every attempt, in order."""
    blamed_cards: frozenset[str] = frozenset()
    ended: CaseEnded | None = None

    @property
    def attempts(self) -> list[list[StageRecord]]:
        by_number: dict[int, list[StageRecord]] = {}
        for stage in self.stages:
            by_number.setdefault(stage.attempt, []).append(stage)
        return list(by_number.values())

    @property
    def last_attempt(self) -> list[StageRecord]:
        """The last one that counts. A pass that came after a failure which stands does not."""
        failed = [stage for stage in self.stages if stage.failed] if self.status == "FAIL" else []
        deciding = failed if failed and self.outcome is not Outcome.XPASSED else self.stages
        return [stage for stage in self.stages if stage.attempt == deciding[-1].attempt]

    @property
    def own_failures(self) -> list[StageRecord]:
        """The failed stages that count against the case, since nothing else is blamed for them."""
        if not any(stage.failed for stage in self.stages):
            return []
        return [
            attempt[-1]
            for attempt in self.attempts
            if attempt[-1].failed
            and not attempt[-1].inconclusive
            and all(self.blamed_cards.isdisjoint(stage.cards) for stage in attempt)
        ]

    @property
    def tests(self) -> list[InnerTest]:
        return [test for stage in self.last_attempt for test in stage.tests]

    @property
    def metrics(self) -> dict[str, float]:
        return {name: value for stage in self.last_attempt for name, value in stage.metrics.items()}

    @property
    def outcome(self) -> Outcome:
        """A pass is refined here, since a card can be blamed after the case has ended."""
        if self.ended is None:
            return Outcome.NOT_RUN
        is_plain = not any(stage.failed or stage.leaked for stage in self.stages)
        if is_plain or self.ended.outcome is not Outcome.PASSED:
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
        self.planned_ids = tuple(self.cases)
        """The cases at the start, with any placeholders."""
        self.placeholders: dict[str, tuple[str, ...]] = {}
        """The cases that took the place of each placeholder."""
        self.left_out = start.budget.left_out if start.budget else 0
        self.slot_changes: list[SlotChanged] = []
        self.quarantined: dict[str, CardQuarantined] = {}
        self.card_uses: list[CardUsed] = []
        self.spills: list[Spilled] = []
        self.notices: list[Notice] = []
        self.resumes: list[RunResumed] = []
        self.edits: list[EditsFound] = []
        self.end: RunEnded | None = None
        self.now_s = 0.0
        """The time of the latest event."""
        self._discovered_by: dict[str, str] = {}
        self._builds_s: dict[str, float] = {}
        """When each placeholder's build began. The first of its tests takes over that time."""
        self._failure: Stop | None = None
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
                if event.stage is Stage.BUILD and event.case in self._discovered_by:
                    stage.start_s = self._builds_s.pop(self._discovered_by[event.case], at_s)
                self.cases[event.case].stages.append(stage)
                self._open[event.case] = stage
            case StageEnded():
                stage = self._open.pop(event.case)
                stage.end_s, stage.inconclusive = event.at_s, event.inconclusive
                for name in STAGE_FACTS:
                    setattr(stage, name, getattr(event, name))
            case Replanned():
                self._replan(event)
            case CasesAdded():
                self._add_cases(event)
            case CaseEnded():
                self.cases[event.case].ended = event
            case BatchPassed():
                self._add_passes(event)
            case SlotChanged():
                self.slot_changes.append(event)
            case CardQuarantined():
                self.quarantined.setdefault(event.card, event)
                for victim in event.victims:
                    self.cases[victim].blamed_cards |= {event.card}
            case CardUsed():
                self.card_uses.append(event)
            case Spilled():
                self.spills.append(event)
            case Notice():
                self.notices.append(event)
            case RunFailed():
                self._failure = self._failure or Stop(event.reason, 1)
            case RunResumed():
                self._interrupt_open_stages()
                self._open.clear()
                self.resumes.append(event)
                self.end = None
                for name in event.reopened:
                    self.cases[name].ended = None
            case EditsFound():
                self.edits.append(event)
            case BudgetSpent():
                self._leave_out_the_rest()
            case RunEnded():
                self._interrupt_open_stages()
                self.end = event
                if event.dirty:
                    self.start = replace(self.start, dirty=True)

    def _add_passes(self, batch: BatchPassed) -> None:
        sizes = batch.device_memory_bytes or [0] * len(batch.cases)
        passes = zip(batch.cases, batch.starts_s, batch.durations_s, sizes, strict=True)
        for name, start_s, duration_s, size in passes:
            case, end_s = self.cases[name], start_s + duration_s
            steps = (StepResult("run", "", 0, start_s, duration_s),)
            stage = StageRecord(
                Stage.RUN, 1, "", batch.card, batch.slot, start_s, end_s, Ending.PASSED, steps
            )
            stage.logged, stage.device_memory_bytes = False, size
            case.stages = [stage]
            case.ended = CaseEnded(at_s=end_s, case=case.case.id, outcome=Outcome.PASSED)

    def _replan(self, event: Replanned) -> None:
        """The plan of a resumed run lacks the cases that had ended, so those stay in front."""
        replanned = set(self._expanded(event.order))
        ended = tuple(case for case in self.start.order if case not in replanned)
        self.start = replace(
            self.start,
            order=ended + self._expanded(event.order),
            run_order=event.run_order and ended + self._expanded(event.run_order),
            verify_order=event.verify_order and ended + self._expanded(event.verify_order),
            batches=event.batches,
            predicted_s=event.predicted_s,
            is_draft=False,
            awaits_batches=False,
        )

    def _expanded(self, ids: tuple[str, ...]) -> tuple[str, ...]:
        """With each placeholder's cases in its place. One of them may have taken its id."""
        if not self.placeholders:
            return ids
        names = (each for name in ids for each in self.placeholders.get(name, (name,)))
        return tuple(dict.fromkeys(names))

    def _add_cases(self, event: CasesAdded) -> None:
        added = self.placeholders[event.placeholder] = tuple(case.id for case in event.cases)
        expanded = self._expanded
        start, cases = self.start, list[PlannedCase]()
        for case in start.cases:
            if case.id == event.placeholder:
                cases += event.cases
            elif event.placeholder in (*case.needs, *case.after):
                cases.append(replace(case, needs=expanded(case.needs), after=expanded(case.after)))
            else:
                cases.append(case)
        self.start = replace(
            start,
            cases=tuple(cases),
            order=expanded(start.order),
            run_order=start.run_order and expanded(start.run_order),
            verify_order=start.verify_order and expanded(start.verify_order),
        )
        self._discovered_by |= dict.fromkeys(added, event.placeholder)
        for stage in self.cases[event.placeholder].stages[-1:]:
            self._builds_s[event.placeholder] = stage.start_s
        self._open.pop(event.placeholder, None)
        self.cases = {case.id: self.cases.get(case.id) or CaseRecord(case) for case in cases}
        for case in cases:
            self.cases[case.id].case = case

    def _leave_out_the_rest(self) -> None:
        """A case that has ever failed stays, and without a result it keeps the run red."""
        kept = {
            name: case
            for name, case in self.cases.items()
            if case.ended or any(stage.ending is not Ending.PASSED for stage in case.stages)
        }
        self.left_out += len(self.cases) - len(kept)
        self.cases = kept

        def only_kept(ids: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(filter(kept.__contains__, ids))

        for own in kept.values():
            if (case := own.case).needs or case.after:
                own.case = replace(case, needs=only_kept(case.needs), after=only_kept(case.after))
        start = self.start
        batches = (replace(batch, cases=only_kept(batch.cases)) for batch in start.batches)
        self.start = replace(
            start,
            cases=tuple(own.case for own in kept.values()),
            order=only_kept(start.order),
            run_order=start.run_order and only_kept(start.run_order),
            verify_order=start.verify_order and only_kept(start.verify_order),
            batches=tuple(batch for batch in batches if batch.cases),
        )

    def cause_of(self, case: CaseRecord) -> CaseRecord:
        """The case whose own result blocked this one, however indirectly, or else this one."""
        while case.ended and case.ended.blocked_by in self.cases:
            case = self.cases[case.ended.blocked_by or ""]
        return case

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
        return (self.end.stop or self._failure) if self.end else KILLED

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
        if self.summary["FAIL"] or any(case.ended is None for case in self.cases.values()):
            return 1
        if self.start.changed_since and not self.planned_ids:
            return 0
        # A shard may hold no runnable case; the merge asks the same of the whole suite.
        return 0 if self._has_a_pass() or self.start.dry_run or self.start.shard else 1

    def _has_a_pass(self) -> bool:
        """The build that repeats share is only a part of their case, so its pass does not count."""
        builds = {case.original_id for case in self.start.cases if case.repeat_of}
        return any(
            (case.status == "PASS" or case.outcome is Outcome.XFAILED)
            and (case.case.repeat_of or name not in builds)
            for name, case in self.cases.items()
        )
