"""Sort stages into one task for each card and stretch of time, with no knowledge of the suite.

A task costs as much as a hundred tiny tests, and Prefect's UI draws no more than 10,000 of them.
"""

from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from npuflow.records.events import BatchPassed, CaseEnded, Event, StageEnded, StageStarted
from npuflow.records.outcomes import FAILED_ENDINGS, Ending, Outcome
from npuflow.runner.flow.messages import Follow
from npuflow.scheduling.batching.task_costs import SHORTEST_WINDOW_S, WINDOW_SHARE
from npuflow.suites.case import Stage
from npuflow.suites.text import counted
from npuflow.tasks.stages import FailedStage, StageGroup

_MOST_NAMED = 5000
_NOT_BY_EXIT_CODE = (Outcome.XFAILED, Outcome.XPASSED, Outcome.SKIPPED)


class _Window(NamedTuple):
    group: StageGroup
    place: str
    closes_s: float
    running: set[str]


class WindowGrouper:
    def __init__(self, run: Follow, files: Path) -> None:
        """`files` is the results folder, or a copy of what the tasks read of it."""
        self._run = run
        self._files = files
        self._now_s = 0.0
        self._new: list[StageGroup] = []
        self._open: set[StageGroup] = set()
        self._ending: list[StageGroup] = []
        self._latest: dict[str, StageGroup] = {}
        self._logs: dict[str, str] = {}
        self._windows: dict[StageGroup, _Window] = {}
        self._current: dict[tuple[Stage, str | None], _Window] = {}

    def hear(self, event: Event) -> None:
        self._now_s = max(self._now_s, getattr(event, "at_s", 0.0))
        match event:
            case StageStarted():
                self.settle()
                self._logs[event.case] = event.log
                self._latest[event.case] = self._started(event)
            case StageEnded():
                self.settle()
                self._ended(event, self._latest[event.case])
            case BatchPassed():
                group = self._window(Stage.RUN, event.card, event.starts_s[0]).group
                group.unnamed += len(event.cases)
                group.ended_at = max(group.ended_at, self._time(event.at_s))
                self._passed(event, group)
            case CaseEnded():
                if event.outcome in _NOT_BY_EXIT_CODE and event.case in self._latest:
                    self._latest[event.case].results[event.case] = event
                self._forget(event.case)

    def take_new(self) -> list[StageGroup]:
        """Those whose first command has started since the last call."""
        for window in list(self._windows.values()):
            if not window.running and not self._has_room(window, self._now_s):
                self._finish(window.group)
        new, self._new = self._new, []
        return new

    def settle(self) -> None:
        """Let the tasks end whose stages have. They wait for this because a case's result comes
        just after its last stage, and can turn a failure into an expected one."""
        while self._ending:
            self._ending.pop().over.set()

    def close(self) -> None:
        """The run is over, whatever was still to come."""
        for group in list(self._open):
            if group not in self._windows or self._windows[group].running:
                group.interrupted = True
                group.ended_at = self._time(self._now_s)
            self._finish(group)
        self.settle()

    def _started(self, event: StageStarted) -> StageGroup:
        window = self._window(event.stage, event.card, event.at_s)
        window.running.add(event.case)
        window.group.cases.add(event.case)
        return window.group

    def _ended(self, event: StageEnded, group: StageGroup) -> None:
        group.ended_at = max(group.ended_at, self._time(event.at_s))
        group.interrupted |= event.ending is Ending.INTERRUPTED
        group.tests += event.tests
        log = self._logs.pop(event.case)
        if event.ending in FAILED_ENDINGS:
            paths = self._run.results / log, self._files / log
            group.failures.append(FailedStage(event, log, *paths, self._history(event.case)))
        if group in self._windows:
            self._windows[group].running.discard(event.case)

    def _passed(self, event: BatchPassed, group: StageGroup) -> None:
        pass

    def _history(self, case: str) -> str:
        return ""

    def _forget(self, case: str) -> None:
        self._latest.pop(case, None)

    def _window(self, stage: Stage, card: str | None, at_s: float) -> _Window:
        last = self._current.get((stage, card))
        if last and last.group in self._open and self._has_room(last, at_s):
            return last
        place, at = f" on card {card}" if card else "", self._time(at_s)
        key = f"window.{card}.{at_s}.{len(self._windows)}"
        group = self._begin(StageGroup(stage, f"{stage} cases{place}", key, at, at), card)
        group.tags.update(("batch", stage))
        closes_s = at_s + max(SHORTEST_WINDOW_S, WINDOW_SHARE * at_s)
        window = self._windows[group] = _Window(group, place, closes_s, set())
        self._current[stage, card] = window
        return window

    def _has_room(self, window: _Window, at_s: float) -> bool:
        return at_s <= window.closes_s and len(window.group.cases) < _MOST_NAMED

    def _begin(self, group: StageGroup, card: str | None) -> StageGroup:
        self._open.add(group)
        self._new.append(group)
        group.add_cards(card)
        return group

    def _finish(self, group: StageGroup) -> None:
        if window := self._windows.pop(group, None):
            group.name = f"{group.task} {counted(group.size, 'case')}{window.place}"
        self._open.remove(group)
        self._ending.append(group)

    def _time(self, at_s: float) -> datetime:
        return datetime.fromtimestamp(self._run.zero_s + at_s, UTC)
