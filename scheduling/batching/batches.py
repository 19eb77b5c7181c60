"""Decide which cases share a Prefect task.

A batch changes what Prefect is told, not what is dispatched, so it cannot starve a card. Its price
is a coarser picture: a task that is shown Running between its commands.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import compress
from math import inf

from npuflow.scheduling.batching.packing import Packer, merged
from npuflow.scheduling.batching.stage_alignment import lined_up
from npuflow.scheduling.batching.task_costs import (
    MOST_CASES,
    TASK_CPU_S,
    idle_share,
    overhead_s,
    task_count,
    tasks_saved,
)
from npuflow.scheduling.simulator import simulate
from npuflow.scheduling.timeline import Timeline
from npuflow.scheduling.workload import Batch, Estimate, Plan, Pools, Workload

NODE_CAP = 10_000
"""Prefect's UI draws no graph of this many tasks."""

_SHORT_STAGE_S = 4 * TASK_CPU_S
"""A case is short if its stages take less than this on average."""
_UNTIMED_TEST = Estimate(0.005, 0.005, 0.005)
_NEGLIGIBLE_CPU_S = 5.0
"""Short cases whose tasks cost less than this all together are left alone."""

_LIMITS_S = ((2.0, 0.25), (4.0, 0.5), (8.0, 1.0), (8.0, inf))
"""The most command time in a batch, and the longest pause between its members."""
_TIE = 1.01
"""Plans within this factor of the fastest are as good as it."""


def batched(workload: Workload, pools: Pools, plan: Plan, may_batch: Sequence[bool]) -> Plan:
    """The plan with batches, if any are worth making. It is never longer than `plan`."""
    if len(workload) > MOST_CASES:
        return plan
    workload = _with_quick_tests(workload)
    short = short_cases(workload, may_batch)
    if _are_costly(workload, short):
        lined, timeline = lined_up(workload, pools, plan, short)
        if batches := _best(workload, timeline, short):
            plan = replace(lined, batches=batches)
    if task_count(workload, plan.batches) >= NODE_CAP:
        plan = replace(plan, batches=_under_cap(workload, pools, plan, may_batch))
    return plan


def may_need_batches(workload: Workload, may_batch: Sequence[bool]) -> bool:
    """If not, `batched` changes nothing."""
    if len(workload) > MOST_CASES:
        return False
    short = short_cases(_with_quick_tests(workload), may_batch)
    return _are_costly(workload, short) or task_count(workload, ()) >= NODE_CAP


def _with_quick_tests(workload: Workload) -> Workload:
    """Most tests that share a process take milliseconds, so an untimed one counts as short."""
    seconds = list(workload.seconds)
    for case in workload.sequences:
        if not any(seconds[case]):
            seconds[case] = _UNTIMED_TEST.of_stages(workload.has_stage[case])
    return workload.with_seconds(seconds)


def _are_costly(workload: Workload, short: Sequence[bool]) -> bool:
    return sum(map(sum, compress(workload.has_stage, short))) * TASK_CPU_S > _NEGLIGIBLE_CPU_S


def short_cases(workload: Workload, may_batch: Sequence[bool]) -> list[bool]:
    """The cases too short to hide their tasks. One that takes no time is untimed, not short."""
    cases = zip(may_batch, workload.seconds, workload.has_stage, strict=True)
    return [may and 0 < sum(times) < _SHORT_STAGE_S * sum(has) for may, times, has in cases]


def candidates(
    workload: Workload, timeline: Timeline, short: Sequence[bool], *, coarsen: bool
) -> Iterator[tuple[Batch, ...]]:
    """The batches at each limit: by packing alone, or by packing what Sarkar leaves."""
    coarsened = []
    if coarsen:
        # Most suites never get here, and need not wait for the coarsener's import.
        from npuflow.scheduling.batching.sarkar import sarkar_batches

        coarsened = sarkar_batches(workload, timeline, short, min(_LIMITS_S)[0])
    packer = Packer(workload, timeline, short, coarsened)
    for limit_s, gap_s in _LIMITS_S:
        yield _batches(workload, packer.pack(limit_s, gap_s))


def _best(workload: Workload, timeline: Timeline, short: Sequence[bool]) -> tuple[Batch, ...]:
    """Of the fastest candidates, tasks counted, the one whose tasks are shown idle the least."""
    makespan_s = timeline.makespan_s
    scored = [
        (makespan_s + overhead_s(task_count(workload, batches), makespan_s), batches)
        for coarsen in (False, True)
        for batches in candidates(workload, timeline, short, coarsen=coarsen)
    ]
    fastest_s = min(end_s for end_s, _ in scored)
    tied = (batches for end_s, batches in scored if end_s <= fastest_s * _TIE)
    return min(tied, key=lambda batches: idle_share(timeline, batches))


def _under_cap(
    workload: Workload, pools: Pools, plan: Plan, may_batch: Sequence[bool]
) -> Sequence[Batch]:
    """Pack any cases, the lightest first, until the UI can draw the graph, if it ever can."""
    workload = workload.with_nominal_times()
    packer = Packer(workload, simulate(workload, pools, plan), may_batch, plan.batches)
    excess = task_count(workload, plan.batches) - NODE_CAP + 1

    def saved(parts: Sequence[Batch]) -> int:
        before = sum(tasks_saved(workload, part) for part in parts)
        return tasks_saved(workload, merged(workload, parts)) - before

    def weight_s(parts: Sequence[Batch]) -> float:
        return sum(sum(workload.seconds[case]) for part in parts for case in part.cases)

    if sum(map(saved, packer.pack(inf, across_edges=True))) < excess:
        return plan.batches
    limit_s = sum(map(sum, workload.seconds)) / NODE_CAP
    while sum(map(saved, bins := packer.pack(limit_s, across_edges=True))) < excess:
        limit_s *= 1.5
    kept: list[list[Batch]] = []
    for parts in sorted(bins, key=weight_s):
        if excess > 0:
            excess -= saved(parts)
            kept.append(parts)
        else:
            kept += ([part] for part in parts)
    return _batches(workload, kept)


def _batches(workload: Workload, bins: Iterable[Sequence[Batch]]) -> tuple[Batch, ...]:
    batches = (merged(workload, parts) for parts in bins)
    return tuple(batch for batch in batches if len(batch.cases) > 1)
