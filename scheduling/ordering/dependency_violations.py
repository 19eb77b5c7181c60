"""The step of `npu-idle-min` that moves dependents behind their prerequisite's build.

Each move touches only the builds that overlap that one and the dependents themselves, so on
ordinary suites the walk is linear.
"""

from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from heapq import heapreplace
from math import floor

from npuflow.scheduling.topological_order import Edges, required_order
from npuflow.scheduling.workload import Workload


def delay_dependents(
    order: Sequence[int], workload: Workload, build_us: Sequence[int], jobs: int
) -> list[int]:
    """`order` is in the required order, and so is the result."""
    ahead = _LinkedOrder(order)
    workers = [0] * min(jobs, len(order))
    walked = []

    def overlapping(end_us: int) -> Iterator[int]:
        """The next cases, for as long as their builds would start before `end_us`."""
        free_us = workers.copy()
        for other in ahead:
            if free_us[0] >= end_us:
                return
            yield other
            heapreplace(free_us, free_us[0] + build_us[other])

    for _ in order:
        walked.append(case := ahead.pop_first())
        end_us = workers[0] + build_us[case]
        heapreplace(workers, end_us)
        dependents = workload.dependents[case]
        if dependents and not set(dependents).isdisjoint(overlapping(end_us)):
            lifted = sorted(dependents, key=ahead.label.__getitem__)
            ahead.remove(lifted)
            window = list(overlapping(end_us))
            ahead.remove(window)
            _put_back(ahead, window, lifted, workload.prerequisites)
    return walked


def _put_back(
    ahead: "_LinkedOrder", window: list[int], lifted: list[int], prerequisites: Edges
) -> None:
    """Give the required order of `window`, `lifted` and then `ahead`, without walking `ahead`."""
    behind: dict[int, int] = {}
    followers: dict[int, list[int]] = {}
    for case in lifted:
        blockers = (behind.get(other, other) for other in prerequisites[case])
        if waits_for := [other for other in blockers if other in ahead.label]:
            behind[case] = last = max(waits_for, key=ahead.label.__getitem__)
            followers.setdefault(last, []).append(case)
    for last, cases in followers.items():
        ahead.insert_after(last, cases)
    ahead.prepend(required_order(window + [c for c in lifted if c not in behind], prerequisites))


class _LinkedOrder:
    """A ring of cases. Labels rise along it, to tell at once which of two comes first."""

    def __init__(self, order: Sequence[int]) -> None:
        self.label: dict[int, int | Fraction] = {}
        self._ends = len(order)
        self._next = [self._ends] * (len(order) + 1)
        self._previous = self._next.copy()
        self.prepend(order)

    def __iter__(self) -> Iterator[int]:
        case = self._ends
        while (case := self._next[case]) != self._ends:
            yield case

    def pop_first(self) -> int:
        self.remove([first := self._next[self._ends]])
        return first

    def remove(self, cases: Iterable[int]) -> None:
        for case in cases:
            before, after = self._previous[case], self._next[case]
            self._next[before], self._previous[after] = after, before
            del self.label[case]

    def prepend(self, cases: Sequence[int]) -> None:
        high = floor(self.label.get(self._next[self._ends], 0))
        self._link(self._ends, cases, range(high - len(cases), high))

    def insert_after(self, anchor: int, cases: Sequence[int]) -> None:
        low = self.label[anchor]
        step = Fraction(self.label.get(self._next[anchor], low + 1) - low, len(cases) + 1)
        self._link(anchor, cases, [low + step * (index + 1) for index in range(len(cases))])

    def _link(self, before: int, cases: Sequence[int], labels: Iterable[int | Fraction]) -> None:
        after = self._next[before]
        for case in cases:
            self._next[before], self._previous[case] = case, before
            before = case
        self._next[before], self._previous[after] = after, before
        self.label.update(zip(cases, labels, strict=True))
