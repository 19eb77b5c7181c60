"""Passes over the graph of `needs` and `after` edges. None changes a verdict or a classic order."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import replace
from functools import reduce
from operator import and_, or_
from typing import NamedTuple

from npuflow.scheduling.paths import remaining, waits_for_after
from npuflow.scheduling.topological_order import Edges
from npuflow.scheduling.workload import BUILD, RUN, Workload


def ready_first(workload: Workload, order: Iterable[int]) -> list[int]:
    """The cases that wait for none, then the rest, each in `order`. It is not topological."""
    return sorted(order, key=lambda case: bool(workload.needs[case] or workload.after[case]))


def priorities(workload: Workload) -> list[float]:
    """The seconds on the longest path from each case's start to the end of the suite."""
    return [path[BUILD] for path in remaining(workload)]


def successors_by_priority(workload: Workload) -> list[list[int]]:
    """The cases that each one holds back, the one with the longest path still to go first."""
    paths = remaining(workload)
    successors = []
    for dependents, followers in zip(workload.dependents, workload.followers, strict=True):
        # A follower has built by then, so only its path from the run counts.
        to_go = {case: paths[case][RUN] for case in followers if waits_for_after(workload, case)}
        to_go |= {case: paths[case][BUILD] for case in dependents}
        successors.append(sorted(sorted(to_go), key=to_go.__getitem__, reverse=True))
    return successors


def reduced(workload: Workload) -> Workload:
    """Drop the edges that others imply, whichever cases fail or are skipped.

    Only `needs` edges imply a `needs` edge, since no other path skips. And a case that fails or is
    skipped ends without waiting for all its edges, so not every path implies an `after` edge.
    """
    prerequisites = workload.prerequisites
    named = Counter(other for others in prerequisites for other in others)
    suspects = {o for others in prerequisites if len(others) > 1 for o in others if named[o] > 1}
    if not suspects:
        return workload
    needs, after = list(workload.needs), list(workload.after)
    for component in components(workload.topological_order, prerequisites):
        if not suspects.isdisjoint(component):
            for case, kept_needs, kept_after in _kept_edges(workload, component, suspects, named):
                needs[case], after[case] = kept_needs, kept_after
    return replace(workload, needs=needs, after=after)


def components(order: Sequence[int], edges: Edges) -> list[list[int]]:
    """The connected parts, each in `order`. Loading networkx would delay the first case."""
    leader = list(range(len(edges)))

    def find(case: int) -> int:
        while leader[case] != case:
            leader[case] = leader[leader[case]]
            case = leader[case]
        return case

    for case, others in enumerate(edges):
        for other in others:
            leader[find(case)] = find(other)
    parts: dict[int, list[int]] = {}
    for case in order:
        parts.setdefault(find(case), []).append(case)
    return list(parts.values())


class _Implied(NamedTuple):
    """What a case's result tells of the cases before it, as bit sets."""

    passed_if_passed: int
    ended_if_passed: int
    ended_if_ended: int


def _kept_edges(
    workload: Workload, component: Sequence[int], suspects: Set[int], named: Counter[int]
) -> Iterator[tuple[int, tuple[int, ...], tuple[int, ...]]]:
    index = {case: i for i, case in enumerate(c for c in component if c in suspects)}
    readers = {case: named[case] for case in component}
    implied: dict[int, _Implied] = {}

    def bit(case: int) -> int:
        return 1 << index[case] if case in index else 0

    for case in component:
        needs, after = workload.needs[case], workload.after[case]
        passed = reduce(or_, (implied[other].passed_if_passed for other in needs), 0)
        ended_at_build = reduce(or_, (implied[o].ended_if_passed | bit(o) for o in needs), 0)
        ended = reduce(or_, (implied[other].ended_if_ended for other in after), ended_at_build)
        yield (
            case,
            tuple(other for other in needs if not passed & bit(other)),
            tuple(other for other in after if not ended & bit(other)),
        )
        if readers[case]:
            waits = waits_for_after(workload, case)
            implied[case] = _Implied(
                reduce(or_, map(bit, needs), passed),
                reduce(or_, map(bit, after), ended) if waits else ended_at_build,
                # Any one prerequisite can skip it, so only what all of them imply is certain.
                reduce(and_, [implied[o].ended_if_ended | bit(o) for o in needs] or [0]),
            )
        for other in (*needs, *after):
            readers[other] -= 1
            if not readers[other]:
                del implied[other]
