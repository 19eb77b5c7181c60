"""Sort a run's events into Prefect tasks: one for each stage, or fewer for a batch."""

from datetime import datetime, timedelta
from pathlib import Path

from npuflow.records.events import (
    FAILED_ENDINGS,
    CaseEnded,
    CasesAdded,
    Ending,
    Event,
    Outcome,
    Replanned,
    RunResumed,
    StageEnded,
    StageStarted,
)
from npuflow.records.planned_workload import workload_of
from npuflow.records.record import Record
from npuflow.reports.results import history_text
from npuflow.scheduling.graph import ready_first, reduced
from npuflow.suites.case import Stage
from npuflow.suites.text import one_line
from npuflow.tasks.stages import FailedStage, StageGroup

_Key = tuple[int, str]  # a batch, and the name of one of its tasks
_NOT_BY_EXIT_CODE = (Outcome.XFAILED, Outcome.XPASSED, Outcome.SKIPPED)


class StageGrouper:
    """A batch holds first attempts only: a retry is a task of its own, whenever it comes."""

    def __init__(self, record: Record, files: Path) -> None:
        """`files` is the results folder, or a copy of what the tasks read of it."""
        self._record = record
        self._files = files
        self._zero = record.start.started_at
        self._number: dict[str, int] = {}
        self._read_graph()
        self._latest: dict[str, StageGroup] = {}
        self._new: list[StageGroup] = []
        self._open: set[StageGroup] = set()
        self._ending: list[StageGroup] = []
        self._batch_of: dict[str, int] = {}
        self._batch_groups: dict[_Key, StageGroup] = {}
        self._to_come: dict[_Key, set[str]] = {}
        self._read_batches()

    def hear(self, event: Event) -> None:
        """Call it after the record has applied the event."""
        match event:
            case RunResumed():
                self._zero = event.resumed_at - timedelta(seconds=event.at_s)
            case StageStarted():
                self.settle()
                self._started(event)
            case StageEnded():
                self.settle()
                self._ended(event)
            case CaseEnded():
                if event.outcome in _NOT_BY_EXIT_CODE and event.case in self._latest:
                    self._latest[event.case].results[event.case] = event
                self._leave_batch(event.case)
            case Replanned():
                self._read_batches()
            case CasesAdded():
                self._added(event)

    def take_new(self) -> list[StageGroup]:
        """Those whose first command has started since the last call."""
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
            group.interrupted = True
            group.ended_at = self._time(self._record.now_s)
            self._finish(group)
        self.settle()

    def _read_graph(self) -> None:
        cases = self._record.start.cases
        self._graph = reduced(workload_of(cases))
        self._index = {case.id: index for index, case in enumerate(cases)}
        for index in ready_first(self._graph, range(len(cases))):
            self._number.setdefault(cases[index].id, len(self._number))

    def _read_batches(self) -> None:
        for number, batch in enumerate(self._record.start.batches):
            for case in filter(None, map(self._record.cases.get, batch.cases)):
                if not case.stages and not case.ended:
                    self._batch_of[case.case.id] = number
                    for stage in case.case.stages:
                        self._to_come.setdefault(self._key(number, stage), set()).add(case.case.id)

    def _added(self, event: CasesAdded) -> None:
        self._read_graph()
        stood_for = self._latest.get(event.placeholder)
        if event.placeholder in self._batch_of:
            self._leave_batch(event.placeholder)
        elif stood_for in self._open:
            stood_for.ended_at = self._time(event.at_s)
            self._finish(stood_for)

    def _started(self, event: StageStarted) -> None:
        batch = self._batch_of.get(event.case)
        group = None if batch is None else self._batch_groups.get(self._key(batch, event.stage))
        if group is None:
            group = self._new_group(event, batch)
            self._open.add(group)
            self._new.append(group)
        group.cases.add(event.case)
        group.tags.add(event.stage)
        if event.card:
            group.tags.update(f"card {card}" for card in event.card.split(","))
        upstream = (self._latest.get(case) for case in (event.case, *self._waited_for(event)))
        group.upstream.update(other.id for other in upstream if other and other is not group)
        self._latest[event.case] = group

    def _new_group(self, event: StageStarted, batch: int | None) -> StageGroup:
        task, name, at = str(event.stage), one_line(event.case, 200), self._time(event.at_s)
        if batch is None:
            again = f" (attempt {event.attempt})" if event.attempt > 1 else ""
            key = f"{self._number[event.case]}.{event.attempt}"
            return StageGroup(task, f"{task} {name}{again}", key, at, at)
        _, task = of_batch = self._key(batch, event.stage)
        others = len(self._to_come[of_batch]) - 1
        name = f"{task} {name}" + (f" and {others} more" if others else "")
        group = StageGroup(task, name, f"batch.{batch}", at, at, tags={"batch"})
        self._batch_groups[of_batch] = group
        return group

    def _waited_for(self, event: StageStarted) -> list[str]:
        index = self._index[event.case]
        stages = self._record.start.cases[index].stages
        after_build = next((stage for stage in stages if stage is not Stage.BUILD), None)
        needs = self._graph.needs[index] if event.stage is stages[0] else ()
        after = self._graph.after[index] if event.stage is after_build else ()
        return [self._graph.ids[other] for other in (*needs, *after)]

    def _ended(self, event: StageEnded) -> None:
        group, case = self._latest[event.case], self._record.cases[event.case]
        group.ended_at = max(group.ended_at, self._time(event.at_s))
        group.interrupted |= event.ending is Ending.INTERRUPTED
        group.tests += event.tests
        if event.ending in FAILED_ENDINGS:
            log, history = case.stages[-1].log, history_text(self._record.start, case.case)
            failure = FailedStage(event, self._record.folder / log, self._files / log, history)
            group.failures.append(failure)
        batch = self._batch_of.get(event.case)
        if batch is None:
            self._finish(group)
        elif event.ending is not Ending.PASSED or event.stage is case.case.stages[-1]:
            self._leave_batch(event.case)
        elif self._record.start.batches[batch].by_stage:
            self._leave(self._key(batch, event.stage), event.case)

    def _leave_batch(self, case: str) -> None:
        if (batch := self._batch_of.pop(case, None)) is not None:
            for stage in Stage:
                self._leave(self._key(batch, stage), case)

    def _leave(self, task: _Key, case: str) -> None:
        to_come = self._to_come.get(task, set())
        to_come.discard(case)
        if not to_come and (group := self._batch_groups.pop(task, None)):
            self._finish(group)

    def _finish(self, group: StageGroup) -> None:
        self._open.remove(group)
        self._ending.append(group)

    def _key(self, batch: int, stage: Stage) -> _Key:
        return batch, stage if self._record.start.batches[batch].by_stage else "batch"

    def _time(self, at_s: float) -> datetime:
        return self._zero + timedelta(seconds=at_s)
