"""Read a timeline back: each case's attempts, and each span's lane and earliest start."""

from collections import defaultdict
from collections.abc import Mapping
from enum import StrEnum
from functools import cached_property
from heapq import heappop, heappush

from npuflow.scheduling.timeline import Span, Timeline
from npuflow.scheduling.workload import BUILD, NO_SLOT, RUN, Workload


class PoolKind(StrEnum):
    CARDS = "cards"
    CPU = "cpu"
    BUILD = "build"
    VERIFY = "verify"


def pool_of(span: Span) -> PoolKind:
    if span.stage == RUN:
        return PoolKind.CPU if span.slot == NO_SLOT else PoolKind.CARDS
    return PoolKind.BUILD if span.stage == BUILD else PoolKind.VERIFY


def assign_lanes(timeline: Timeline) -> list[int]:
    """Each span's place in its pool: its card slot, or else the lowest worker that was free."""
    lanes = []
    free: dict[PoolKind, list[int]] = defaultdict(list)
    taken: dict[PoolKind, list[tuple[float, int]]] = defaultdict(list)
    for span in timeline.spans:
        pool = pool_of(span)
        if pool is PoolKind.CARDS:
            lanes.append(span.slot)
            continue
        while taken[pool] and taken[pool][0][0] <= span.start_s:
            heappush(free[pool], heappop(taken[pool])[1])
        lanes.append(heappop(free[pool]) if free[pool] else len(taken[pool]))
        heappush(taken[pool], (span.end_s, lanes[-1]))
    return lanes


class TimelineIndex:
    """Spans are named by their index in the timeline."""

    def __init__(self, workload: Workload, timeline: Timeline, ended_s: Mapping[int, float]):
        self.workload = workload
        self.timeline = timeline
        self.pools = [pool_of(span) for span in timeline.spans]
        self.lanes = assign_lanes(timeline)
        self.attempts: list[list[list[int]]] = [[] for _ in workload.ids]
        """By case. A stage that does not follow on from the one before begins a new attempt."""
        spans = timeline.spans
        for index, span in enumerate(spans):
            attempts = self.attempts[span.case]
            if not attempts or spans[attempts[-1][-1]].stage >= span.stage:
                attempts.append([])
            attempts[-1].append(index)
        self.ended_s = [
            ended_s.get(case, spans[attempts[-1][-1]].end_s if attempts else timeline.makespan_s)
            for case, attempts in enumerate(self.attempts)
        ]
        self.ready_s = [0.0] * len(spans)
        """When the span had all that it needs but a worker or a card."""
        self.readied_by: list[int | None] = [None] * len(spans)
        for case in range(len(workload)):
            self._trace_readiness(case)

    @cached_property
    def made_way(self) -> dict[int, int]:
        """For each run, the last run to end before it began.

        Empty for a plain workload, in which a run waits only for the one before it in its lane.
        """
        workload, found, last = self.workload, {}, None
        if {*workload.cards} - {0, 1} or workload.unshared or workload.locks or workload.cpu_slots:
            running: list[tuple[float, int]] = []
            for index, span in enumerate(self.timeline.spans):
                if span.stage == RUN:
                    while running and running[0][0] <= span.start_s:
                        last = heappop(running)[1]
                    if last is not None:
                        found[index] = last
                    heappush(running, (span.end_s, index))
        return found

    def last_attempt(self, case: int) -> list[Span]:
        attempts = self.attempts[case]
        return [self.timeline.spans[index] for index in attempts[-1]] if attempts else []

    def _trace_readiness(self, case: int) -> None:
        spans = self.timeline.spans
        previous: int | None = None
        for index in (index for attempt in self.attempts[case] for index in attempt):
            gates = list(self.workload.needs[case]) if previous is None else []
            if spans[index].stage != BUILD:
                gates += self.workload.after[case]
            ready_s, by = (0.0 if previous is None else spans[previous].end_s), previous
            for other in gates:
                if ready_s < self.ended_s[other] <= spans[index].start_s:
                    attempts = self.attempts[other]
                    ready_s, by = self.ended_s[other], attempts[-1][-1] if attempts else by
            self.ready_s[index], self.readied_by[index] = ready_s, by
            previous = index
