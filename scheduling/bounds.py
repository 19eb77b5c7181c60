"""A time that no schedule can beat, and the resource that sets it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import inf
from typing import Literal

from npuflow.scheduling.graph import priorities, successors_by_priority
from npuflow.scheduling.paths import heads, remaining
from npuflow.scheduling.workload import BUILD, RUN, VERIFY, Pools, Workload
from npuflow.suites.frozen import frozen

Resource = Literal["cards", "build", "verify", "cpu", "group", "lock", "sequence", "chain"]

_Job = tuple[float, float, float, float]
"""The least time before it, its work, the least time after it, and what it takes of the pool."""
_Users = dict[int, float]


@frozen()
class Bound:
    seconds: float
    resource: Resource
    chain: tuple[int, ...] = ()
    """For "chain", its cases from first to last."""


def lower_bound(workload: Workload, pools: Pools) -> Bound:
    """A case with no stage counts as skipped, and one that only builds waits for no `after`."""
    before, paths = heads(workload), remaining(workload)

    def job(case: int, stage: int, takes: float) -> _Job:
        own_s = workload.seconds[case][stage]
        return before[case][stage], own_s * takes, paths[case][stage] - own_s, takes

    best = Bound(0.0, "cards")
    for resource, width, stage, users in _pools(workload, pools):
        # With room for all at once, the pool adds nothing to the longest chain.
        if sum(users.values()) > width > 0:
            seconds = _pool_bound([job(case, stage, takes) for case, takes in users.items()], width)
            if seconds > best.seconds * (1 + 1e-9):
                best = Bound(seconds, resource)
    chain_s = max((path[BUILD] for path in paths), default=0.0)
    if chain_s and chain_s * (1 + 1e-9) >= best.seconds:
        return Bound(chain_s, "chain", _longest_chain(workload))
    return best


def _pools(workload: Workload, pools: Pools) -> Iterator[tuple[Resource, int, int, _Users]]:
    """Each resource, with its width, the stage that uses it, and what each case takes of it."""
    builds, runs, verifies = (
        [case for case, has in enumerate(workload.has_stage) if has[stage]] for stage in range(3)
    )
    takes = {case: workload.slots_taken(case, pools) for case in runs}
    on_cards = {case: takes[case] for case in runs if workload.cards[case]}
    slots = pools.cards * pools.slots
    yield "cards", slots, RUN, on_cards
    for size in sorted(set(on_cards.values()) - {1}):
        # Only two runs of three cards fit on eight, and only two shares of 0.4 on one.
        at_once = slots // size if size > 1 else slots * int(1 / size + 1e-9)
        yield "cards", int(at_once), RUN, {case: 1 for case in on_cards if takes[case] >= size}
    yield "build", pools.jobs, BUILD, dict.fromkeys(builds, 1)
    yield "verify", pools.jobs, VERIFY, dict.fromkeys(verifies, 1)
    yield "cpu", pools.cpu_slots, RUN, {case: takes[case] for case in runs if case not in on_cards}

    shared: defaultdict[tuple[Resource, str, int], _Users] = defaultdict(dict)
    for case in runs:
        if (group := workload.groups[case]) and case in on_cards:
            shared["group", group, pools.slots][case] = min(takes[case], 1)
        for name in workload.locks.get(case, ()):
            shared["lock", name, 1][case] = 1
        if (sequence := workload.sequences.get(case)) and sequence not in workload.splittable:
            shared["sequence", sequence, 1][case] = 1
    for (resource, _, width), users in shared.items():
        yield resource, width, RUN, users


def _pool_bound(jobs: Sequence[_Job], width: int) -> float:
    """Each worker waits for its first job, and its last is followed by a tail (Carlier's bound)."""
    forward = sorted(jobs)
    mirrored = sorted([(after_s, work_s, before_s, n) for before_s, work_s, after_s, n in jobs])
    work_s = sum([job[1] for job in jobs])
    whole_s = sum(_first_waits(forward, width)) + work_s + sum(_first_waits(mirrored, width))
    return max(whole_s / width, _late_jobs_bound(forward, width), _late_jobs_bound(mirrored, width))


def _first_waits(jobs: Sequence[_Job], width: float) -> Iterator[float]:
    """The time that the pool loses until the earliest of the sorted `jobs` can fill it."""
    for before_s, _, _, takes in jobs:
        if width <= 0:
            return
        yield before_s * min(takes, width)
        width -= takes


def _late_jobs_bound(jobs: Sequence[_Job], width: int) -> float:
    """Those of the sorted `jobs` that cannot start before some time must all fit in after it."""
    best_s, work_s, tail_s = 0.0, 0.0, inf
    for before_s, own_s, after_s, _ in reversed(jobs):
        work_s += own_s
        if after_s < tail_s:
            tail_s = after_s
        if (end_s := before_s + work_s / width + tail_s) > best_s:
            best_s = end_s
    return best_s


def _longest_chain(workload: Workload) -> tuple[int, ...]:
    priority, successors = priorities(workload), successors_by_priority(workload)
    chain = [priority.index(max(priority))]
    while (held := successors[chain[-1]]) and any(workload.has_stage[held[0]]):
        chain.append(held[0])
    return tuple(chain)
