"""A time that no schedule can beat, and the resource that sets it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from heapq import nsmallest
from math import inf
from typing import Literal

from npuflow.scheduling.graph import priorities, successors_by_priority
from npuflow.scheduling.paths import heads, remaining
from npuflow.scheduling.workload import BUILD, RUN, VERIFY, Pools, Workload

Resource = Literal["cards", "build", "verify", "cpu", "group", "chain"]

_Job = tuple[float, float, float]  # the least time before it, its own, the least time after it


@dataclass(frozen=True, slots=True)
class Bound:
    seconds: float
    resource: Resource
    chain: tuple[int, ...] = ()
    """For "chain", its cases from first to last."""


def lower_bound(workload: Workload, pools: Pools) -> Bound:
    """A case with no stage counts as skipped, and one that only builds waits for no `after`."""
    before, paths = heads(workload), remaining(workload)

    def job(case: int, stage: int) -> _Job:
        own_s = workload.seconds[case][stage]
        return before[case][stage], own_s, paths[case][stage] - own_s

    best = Bound(0.0, "cards")
    for resource, width, stage, cases in _pools(workload, pools):
        # With a worker for each, the pool adds nothing to the longest chain.
        if len(cases) > width > 0:
            seconds = _pool_bound([job(case, stage) for case in cases], width)
            if seconds > best.seconds * (1 + 1e-9):
                best = Bound(seconds, resource)
    chain_s = max((path[BUILD] for path in paths), default=0.0)
    if chain_s and chain_s * (1 + 1e-9) >= best.seconds:
        return Bound(chain_s, "chain", _longest_chain(workload))
    return best


def _pools(workload: Workload, pools: Pools) -> Iterator[tuple[Resource, int, int, list[int]]]:
    """Each resource, with its width, and the stage and the cases that use it."""
    builds, runs, verifies = (
        [case for case, has in enumerate(workload.has_stage) if has[stage]] for stage in range(3)
    )
    on_cards = [case for case in runs if workload.uses_card[case]]
    yield "cards", pools.cards * pools.slots, RUN, on_cards
    yield "build", pools.jobs, BUILD, builds
    yield "verify", pools.jobs, VERIFY, verifies
    yield "cpu", pools.cpu_slots, RUN, [case for case in runs if not workload.uses_card[case]]
    groups: dict[str, list[int]] = {}
    for case in on_cards:
        if group := workload.groups[case]:
            groups.setdefault(group, []).append(case)
    for members in groups.values():
        yield "group", pools.slots, RUN, members


def _pool_bound(jobs: Sequence[_Job], width: int) -> float:
    """Each worker waits for its first job, and its last is followed by a tail (Carlier's bound)."""
    before, own, after = zip(*jobs, strict=True)
    whole_s: float = sum(nsmallest(width, before)) + sum(own) + sum(nsmallest(width, after))
    mirrored = zip(after, own, before, strict=True)
    return max(whole_s / width, _late_jobs_bound(jobs, width), _late_jobs_bound(mirrored, width))


def _late_jobs_bound(jobs: Iterable[_Job], width: int) -> float:
    """The jobs that cannot start before some time must all fit in after it."""
    best_s, work_s, tail_s = 0.0, 0.0, inf
    for before_s, own_s, after_s in sorted(jobs, reverse=True):
        work_s += own_s
        tail_s = min(tail_s, after_s)
        best_s = max(best_s, before_s + work_s / width + tail_s)
    return best_s


def _longest_chain(workload: Workload) -> tuple[int, ...]:
    priority, successors = priorities(workload), successors_by_priority(workload)
    chain = [priority.index(max(priority))]
    while (held := successors[chain[-1]]) and any(workload.has_stage[held[0]]):
        chain.append(held[0])
    return tuple(chain)
