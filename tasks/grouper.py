"""Sort a run's events into Prefect tasks: one for each stage, or fewer for a batch."""

from pathlib import Path

from npuflow.records.events import (
    BatchPassed,
    CasesAdded,
    Event,
    Replanned,
    StageEnded,
    StageStarted,
)
from npuflow.records.outcomes import Ending
from npuflow.records.planned_workload import workload_of
from npuflow.records.record import Record
from npuflow.reports.results import history_text
from npuflow.runner.flow.messages import Follow
from npuflow.scheduling.graph import ready_first, reduced
from npuflow.suites.case import Stage
from npuflow.suites.text import one_line
from npuflow.tasks.stages import StageGroup
from npuflow.tasks.windows import WindowGrouper

_Key = tuple[int, str]  # a batch, and the name of one of its tasks


class StageGrouper(WindowGrouper):
    """A batch holds first attempts only: a retry is a task of its own, whenever it comes.

    It applies the events to the record. Only the passes that have no events of their own go into
    windows.
    """

    def __init__(self, run: Follow, files: Path, record: Record) -> None:
        super().__init__(run, files)
        self._record = record
        self._number: dict[str, int] = {}
        self._read_graph()
        self._batch_of: dict[str, int] = {}
        self._batch_groups: dict[_Key, StageGroup] = {}
        self._first_of: dict[StageGroup, str] = {}
        self._to_come: dict[_Key, set[str]] = {}
        self._read_batches()
        self._held: list[Event] | None = [] if record.start.awaits_batches else None

    def hear(self, event: Event) -> None:
        """The first events wait until the batches are known, so that no stage misses its batch."""
        if self._held is None or isinstance(event, Replanned):
            self._apply(event)
            self._release()
        else:
            self._held.append(event)

    def close(self) -> None:
        self._release()
        super().close()

    def _release(self) -> None:
        held, self._held = self._held or [], None
        for event in held:
            self._apply(event)

    def _apply(self, event: Event) -> None:
        self._record.apply(event)
        super().hear(event)
        if isinstance(event, Replanned):
            self._read_batches()
        elif isinstance(event, CasesAdded):
            self._added(event)

    def _passed(self, event: BatchPassed, group: StageGroup) -> None:
        for case in event.cases:
            self._latest[case] = group
            self._leave_batch(case)

    def _history(self, case: str) -> str:
        return history_text(self._record.start, self._record.cases[case].case)

    def _forget(self, case: str) -> None:
        """Its last task is still needed, for the edges."""
        self._leave_batch(case)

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

    def _started(self, event: StageStarted) -> StageGroup:
        batch = self._batch_of.get(event.case)
        group = None if batch is None else self._batch_groups.get(self._key(batch, event.stage))
        if group is None:
            group = self._begin(self._new_group(event, batch), event.card)
        group.cases.add(event.case)
        group.tags.add(event.stage)
        group.add_cards(event.card)
        upstream = (self._latest.get(case) for case in (event.case, *self._waited_for(event)))
        group.upstream.update(other.id for other in upstream if other and other is not group)
        return group

    def _new_group(self, event: StageStarted, batch: int | None) -> StageGroup:
        task, name, at = str(event.stage), one_line(event.case, 200), self._time(event.at_s)
        if batch is None:
            again = f" (attempt {event.attempt})" if event.attempt > 1 else ""
            key = f"{self._number[event.case]}.{event.attempt}"
            return StageGroup(task, f"{task} {name}{again}", key, at, at)
        _, task = of_batch = self._key(batch, event.stage)
        title = _batch_name(task, name, len(self._to_come[of_batch]))
        group = StageGroup(task, title, f"batch.{batch}", at, at, tags={"batch"})
        self._batch_groups[of_batch], self._first_of[group] = group, name
        return group

    def _waited_for(self, event: StageStarted) -> list[str]:
        index = self._index[event.case]
        stages = self._record.start.cases[index].stages
        after_build = next((stage for stage in stages if stage is not Stage.BUILD), None)
        needs = self._graph.needs[index] if event.stage is stages[0] else ()
        after = self._graph.after[index] if event.stage is after_build else ()
        return [self._graph.ids[other] for other in (*needs, *after)]

    def _ended(self, event: StageEnded, group: StageGroup) -> None:
        super()._ended(event, group)
        case = self._record.cases[event.case]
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
        """Fewer cases than planned may have been in a batch."""
        if first := self._first_of.pop(group, None):
            group.name = _batch_name(group.task, first, group.size)
        super()._finish(group)

    def _key(self, batch: int, stage: Stage) -> _Key:
        return batch, stage if self._record.start.batches[batch].by_stage else "batch"


def _batch_name(task: str, first: str, size: int) -> str:
    return f"{task} {first} and {size - 1} more" if size > 1 else f"{task} {first}"
