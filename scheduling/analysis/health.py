"""Where a schedule's time and memory went. A plan and a run get the same figures."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain

from npuflow.scheduling.analysis.critical_path import PathStep, critical_path
from npuflow.scheduling.analysis.graph_shape import Shape, graph_shape
from npuflow.scheduling.analysis.idle import idle_stretches
from npuflow.scheduling.analysis.memory_use import MemoryUse, memory_use
from npuflow.scheduling.analysis.run_conditions import Cause, Circumstances, Loss, Stretch
from npuflow.scheduling.analysis.timeline_index import PoolKind, TimelineIndex, pool_of
from npuflow.scheduling.bounds import Bound, lower_bound
from npuflow.scheduling.timeline import Span, Timeline
from npuflow.scheduling.workload import BUILD, NO_SLOT, RUN, Batch, Pools, Workload
from npuflow.suites.frozen import frozen


@frozen()
class Use:
    """Times are per unit: with k workers or slots, their sum is divided by k."""

    width: int
    busy_s: float
    utilization: float
    lost_s: Mapping[Loss, float]
    """The part of `busy_s` that gave no result."""
    idle_s: Mapping[Cause, float]
    """Of cards only. With `busy_s`, it adds up to the makespan."""

    @property
    def useful_s(self) -> float:
        return max(0.0, self.busy_s - sum(self.lost_s.values()))


@frozen()
class ScheduleHealth:
    makespan_s: float
    bound: Bound
    """Of `work`."""
    work: Workload
    """The last attempt of each case, as long as it took."""
    indexed: TimelineIndex
    cards: Sequence[Use]
    pools: Mapping[PoolKind, Use]
    """Those that ran anything."""
    idle: Sequence[Sequence[Stretch]]
    """By card slot."""
    critical_path: Sequence[PathStep]
    memory: Mapping[PoolKind, MemoryUse]
    total_memory: MemoryUse
    shape: Shape


def assess(
    workload: Workload,
    pools: Pools,
    timeline: Timeline,
    circumstances: Circumstances | None = None,
    batches: Sequence[Batch] = (),
) -> ScheduleHealth:
    """Durations are taken from the timeline, not from the workload."""
    makespan_s = timeline.makespan_s
    circumstances = circumstances or Circumstances()
    indexed = TimelineIndex(workload, timeline, circumstances.ended_s)
    idle = idle_stretches(indexed, pools, circumstances.outages)
    by_pool: dict[PoolKind, list[Span]] = {pool: [] for pool in PoolKind}
    by_card: list[list[Span]] = [[] for _ in range(pools.cards)]
    for span in timeline.spans:
        by_pool[pool_of(span)].append(span)
    for span in by_pool[PoolKind.CARDS]:
        for slot in span.slots:
            by_card[slot // pools.slots].append(span)
    peaks = circumstances.peak_bytes
    if peaks is None:
        peaks = {span: workload.memory_bytes[span.case] for span in by_pool[PoolKind.BUILD]}

    def use(spans: Sequence[Span], width: int, slots: Sequence[Sequence[Stretch]]) -> Use:
        """A span is listed once for each card slot that it takes."""
        busy_s, lost_s, idle_s = 0.0, dict.fromkeys(Loss, 0.0), dict.fromkeys(Cause, 0.0)
        for span in spans:
            used_s = (span.end_s - span.start_s) * share(span) / width
            busy_s += used_s
            if loss := circumstances.losses.get(span):
                lost_s[loss] += used_s
        for _, cause, start_s, end_s in chain(*slots):
            idle_s[cause] += (end_s - start_s) / width
        if slots and any(share(span) < 1 for span in spans):
            idle_s[Cause.UNUSED_SHARE] = max(0.0, makespan_s - busy_s - sum(idle_s.values()))
        return Use(width, busy_s, busy_s / makespan_s if makespan_s else 0.0, lost_s, idle_s)

    def share(span: Span) -> float:
        if span.stage != RUN:
            return 1
        taken = workload.slots_taken(span.case, pools)
        return taken if span.slot == NO_SLOT else min(taken, 1)

    work = _work_done(indexed, pools)
    return ScheduleHealth(
        makespan_s=makespan_s,
        bound=lower_bound(work, pools),
        work=work,
        indexed=indexed,
        cards=[
            use(spans, pools.slots, idle[card * pools.slots : (card + 1) * pools.slots])
            for card, spans in enumerate(by_card)
        ],
        pools={
            pool: use(list(chain(*by_card)), pools.cards * pools.slots, idle)
            if pool is PoolKind.CARDS
            else use(spans, pools.cpu_slots if pool is PoolKind.CPU else pools.jobs, ())
            for pool, spans in by_pool.items()
            if spans
        },
        idle=idle,
        critical_path=critical_path(indexed),
        memory={
            pool: memory_use({span: peaks.get(span, 0) for span in spans}, makespan_s)
            for pool, spans in by_pool.items()
            if spans
        },
        total_memory=memory_use(peaks, makespan_s),
        shape=graph_shape(workload, batches),
    )


def _work_done(indexed: TimelineIndex, pools: Pools) -> Workload:
    """A workload of which the timeline is a valid schedule, so that its bound holds for it.

    A stage that never began is left out, and so is an edge that nothing waited for and a group
    that had to change cards. A test that was run again has left its sequence.
    """
    workload = indexed.workload
    attempts = [indexed.last_attempt(case) for case in range(len(workload))]
    seconds, has_stage = [], []
    homes: dict[str | None, set[int]] = {}
    for case, attempt in enumerate(attempts):
        took = {span.stage: span.end_s - span.start_s for span in attempt}
        seconds.append((took.get(0, 0.0), took.get(1, 0.0), took.get(2, 0.0)))
        has_stage.append((0 in took, 1 in took, 2 in took))
        for span in attempt:
            if pool_of(span) is PoolKind.CARDS:
                homes.setdefault(workload.groups[case], set()).add(span.slot // pools.slots)

    def kept(others: Sequence[int], gated: Sequence[Span]) -> tuple[int, ...]:
        return tuple(
            other
            for other in others
            if gated and attempts[other] and attempts[other][-1].end_s <= gated[0].start_s
        )

    return replace(
        workload,
        seconds=seconds,
        has_stage=has_stage,
        cards=[
            size if PoolKind.CARDS in map(pool_of, attempt) else 0
            for size, attempt in zip(workload.cards, attempts, strict=True)
        ],
        needs=[kept(*pair) for pair in zip(workload.needs, attempts, strict=True)],
        after=[
            kept(others, [span for span in attempt if span.stage != BUILD])
            for others, attempt in zip(workload.after, attempts, strict=True)
        ],
        sequences={
            case: name
            for case, name in workload.sequences.items()
            if len(indexed.attempts[case]) == 1 and has_stage[case][RUN]
        },
        groups=[group if len(homes.get(group, ())) == 1 else None for group in workload.groups],
    )
