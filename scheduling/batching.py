"""Decide which cases share a Prefect task.

A batch changes what Prefect is told, not what is dispatched, so it cannot starve a card. Its price
is a coarser picture: a task that is shown Running between its commands.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import inf

from npuflow.scheduling.packing import Packer, merged
from npuflow.scheduling.simulator import simulate
from npuflow.scheduling.task_costs import TASK_CPU_S, overhead_s, task_count, tasks_saved
from npuflow.scheduling.workload import Batch, Plan, Pools, Workload

__all__ = ["batched", "overhead_s", "task_count"]

NODE_CAP = 10_000
"""Prefect's UI draws no graph of this many tasks."""

_SHORT_STAGE_S = 4 * TASK_CPU_S
"""A case is short if its stages take less than this on average."""
_NEGLIGIBLE_CPU_S = 5.0
"""Short cases whose tasks cost less than this all together are left alone."""


def batched(workload: Workload, pools: Pools, plan: Plan, may_batch: Sequence[bool]) -> Plan:
    """The plan with batches, if any are worth making. It is never longer than `plan`."""
    short = [may and _is_short(workload, case) for case, may in enumerate(may_batch)]
    tasks = sum(sum(stages) for stages, is_ in zip(workload.has_stage, short, strict=True) if is_)
    if tasks * TASK_CPU_S > _NEGLIGIBLE_CPU_S:
        packer = Packer(workload, simulate(workload, pools, plan), short)
        plan = replace(plan, batches=_batches(workload, packer.pack(4.0, 1.0)))
    if task_count(workload, plan.batches) >= NODE_CAP:
        plan = replace(plan, batches=_under_cap(workload, pools, plan, may_batch))
    return plan


def _is_short(workload: Workload, case: int) -> bool:
    # A case that takes no time has no timings, and may well be long.
    return 0 < sum(workload.seconds[case]) < _SHORT_STAGE_S * sum(workload.has_stage[case])


def _under_cap(
    workload: Workload, pools: Pools, plan: Plan, may_batch: Sequence[bool]
) -> Sequence[Batch]:
    """Pack cases of any length, the lightest first, until the UI can draw the graph."""
    workload = _with_nominal_times(workload)
    packer = Packer(workload, simulate(workload, pools, plan), may_batch, plan.batches)
    excess = task_count(workload, plan.batches) - NODE_CAP + 1

    def saved(parts: Sequence[Batch]) -> int:
        before = sum(tasks_saved(workload, part) for part in parts if len(part.cases) > 1)
        return tasks_saved(workload, merged(workload, parts)) - before

    def weight_s(parts: Sequence[Batch]) -> float:
        return sum(sum(workload.seconds[case]) for part in parts for case in part.cases)

    if sum(map(saved, packer.pack(inf, across_edges=True))) < excess:
        return plan.batches
    limit_s = 3 * sum(map(sum, workload.seconds)) / NODE_CAP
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


def _with_nominal_times(workload: Workload) -> Workload:
    """Give a second per stage to the cases with no timings, so that they have a place in time."""
    seconds = [
        known if any(known) else (float(build), float(run), float(verify))
        for known, (build, run, verify) in zip(workload.seconds, workload.has_stage, strict=True)
    ]
    return replace(workload, seconds=seconds)


def _batches(workload: Workload, bins: Iterable[Sequence[Batch]]) -> tuple[Batch, ...]:
    batches = (merged(workload, parts) for parts in bins)
    return tuple(batch for batch in batches if len(batch.cases) > 1)
