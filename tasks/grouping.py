"""Sort a run's events into the work of Prefect tasks: one for each stage, or fewer for a batch."""

from collections.abc import Callable
from datetime import datetime, timedelta

from npuflow.records.events import (
    CaseEnded,
    Ending,
    Event,
    RunResumed,
    StageEnded,
    StageStarted,
)
from npuflow.records.planned_workload import workload_of
from npuflow.records.record import Record
from npuflow.reports.text import one_line
from npuflow.scheduling.graph import ready_first, reduced
from npuflow.suites.case import Stage
from npuflow.tasks.stages import Work

_Key = tuple[int, str]  # a batch, and the kind of one of its tasks


class Grouping:
    """Calls `opened` with each piece of work as its first command starts.

    A batch holds first attempts only: a retry is a task of its own, whenever it comes.
    """

    def __init__(self, record: Record, opened: Callable[[Work], None]) -> None:
        self._record = record
        self._opened = opened
        self._zero = record.start.started_at
        cases = record.start.cases
        self._graph = reduced(workload_of(cases))
        self._index = {case.id: index for index, case in enumerate(cases)}
        numbered = ready_first(self._graph, range(len(cases)))
        self._number = {cases[index].id: number for number, index in enumerate(numbered)}
        self._latest: dict[str, Work] = {}
        self._open: set[Work] = set()
        self._batch_of: dict[str, int] = {}
        self._batch_work: dict[_Key, Work] = {}
        self._to_come: dict[_Key, set[str]] = {}
        for number, batch in enumerate(record.start.batches):
            for case in (record.cases[name] for name in batch.cases):
                if not case.stages and not case.ended:
                    self._batch_of[case.case.id] = number
                    for stage in case.case.stages:
                        self._to_come.setdefault(self._key(number, stage), set()).add(case.case.id)

    def hear(self, event: Event) -> None:
        """Call it after the record has applied the event."""
        match event:
            case RunResumed():
                self._zero = event.resumed_at - timedelta(seconds=event.at_s)
            case StageStarted():
                self._started(event)
            case StageEnded():
                self._ended(event)
            case CaseEnded():
                self._leave_batch(event.case)

    def close(self) -> None:
        """The run is over, whatever was still to come."""
        for work in self._open:
            work.interrupted = True
            work.ended_at = self._time(self._record.now_s)
            work.over.set()
        self._open.clear()

    def _started(self, event: StageStarted) -> None:
        batch = self._batch_of.get(event.case)
        work = None if batch is None else self._batch_work.get(self._key(batch, event.stage))
        is_new = work is None
        work = work or self._new_work(event, batch)
        work.tags.add(event.stage)
        if event.card:
            work.tags.add(f"card {event.card}")
        upstream = (self._latest.get(case) for case in (event.case, *self._waited_for(event)))
        work.upstream.update(other.id for other in upstream if other and other is not work)
        self._latest[event.case] = work
        if is_new:
            self._open.add(work)
            self._opened(work)

    def _new_work(self, event: StageStarted, batch: int | None) -> Work:
        kind, name, at = str(event.stage), one_line(event.case, 200), self._time(event.at_s)
        if batch is None:
            again = f" (attempt {event.attempt})" if event.attempt > 1 else ""
            key = f"{self._number[event.case]}.{event.attempt}"
            return Work(kind, f"{kind} {name}{again}", key, at, at)
        task = self._key(batch, event.stage)
        others = len(self._to_come[task]) - 1
        name = f"{task[1]} {name}" + (f" and {others} more" if others else "")
        work = self._batch_work[task] = Work(
            task[1], name, f"batch.{batch}", at, at, tags={"batch"}
        )
        return work

    def _waited_for(self, event: StageStarted) -> list[str]:
        index = self._index[event.case]
        stages = self._record.start.cases[index].stages
        after_build = next((stage for stage in stages if stage is not Stage.BUILD), None)
        needs = self._graph.needs[index] if event.stage is stages[0] else ()
        after = self._graph.after[index] if event.stage is after_build else ()
        return [self._graph.ids[other] for other in (*needs, *after)]

    def _ended(self, event: StageEnded) -> None:
        work, case = self._latest[event.case], self._record.cases[event.case]
        work.ended_at = max(work.ended_at, self._time(event.at_s))
        work.interrupted |= event.ending is Ending.INTERRUPTED
        if event.ending in (Ending.FAILED, Ending.TIMED_OUT):
            log = next(stage.log for stage in reversed(case.stages) if stage.stage is event.stage)
            work.failures.append((event, self._record.folder / log))
        batch = self._batch_of.get(event.case)
        if batch is None:
            self._finish(work)
        elif event.ending is not Ending.PASSED or event.stage is case.case.stages[-1]:
            self._leave_batch(event.case)
        elif self._record.start.batches[batch].by_stage:
            self._leave(self._key(batch, event.stage), event.case)

    def _leave_batch(self, case: str) -> None:
        if (batch := self._batch_of.pop(case, None)) is not None:
            for stage in self._record.cases[case].case.stages:
                self._leave(self._key(batch, stage), case)

    def _leave(self, task: _Key, case: str) -> None:
        self._to_come[task].discard(case)
        if not self._to_come[task] and (work := self._batch_work.pop(task, None)):
            self._finish(work)

    def _finish(self, work: Work) -> None:
        self._open.remove(work)
        work.over.set()

    def _key(self, batch: int, stage: Stage) -> _Key:
        return batch, stage if self._record.start.batches[batch].by_stage else "chain"

    def _time(self, at_s: float) -> datetime:
        return self._zero + timedelta(seconds=at_s)
