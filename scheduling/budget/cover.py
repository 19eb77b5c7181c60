"""Cover the values of test functions, or their pairs, in little time. It is a greedy set cover."""

from collections.abc import Callable, Container, Iterable, Iterator
from heapq import heapify, heappop, heappush
from itertools import combinations
from math import comb
from random import Random

from npuflow.suites.coverage import Function, covered_by

_SAMPLE = 1000
"""About how many cases of a large function are looked at. More make no better a cover."""


def cover(
    functions: Iterable[Function],
    size: int,
    candidates: Container[int],
    chosen: Container[int],
    cost: Callable[[int], float],
) -> list[int]:
    """The candidates that complete the cover by `chosen`, the best value for its cost first."""
    priced = (
        pick
        for function in functions
        for pick in _cover_of_one(function, size, candidates, chosen, cost)
    )
    return [case for _, case in sorted(priced)]


def _cover_of_one(
    function: Function,
    size: int,
    candidates: Container[int],
    chosen: Container[int],
    cost: Callable[[int], float],
) -> Iterator[tuple[float, int]]:
    """Each with its price: what it costs for each thing that it is the first to cover.

    A price can only rise. So an old one is a bound, and only the lowest needs to be checked.
    """
    own = [case for case, values in function.items() if case in candidates and len(values) >= size]
    if not own:
        return
    covered = covered_by((values for case, values in function.items() if case in chosen), size)
    seen = set(covered)
    if len(own) > _SAMPLE:
        Random(0).shuffle(own)  # neighbours in a grid differ in one value only
    own.sort(key=cost)
    shortlist = set(own[:: 1 + len(own) // _SAMPLE])
    for case in own:  # The cheapest case that has each thing is on the shortlist too.
        if not seen.issuperset(combinations(function[case], size)):
            seen.update(combinations(function[case], size))
            shortlist.add(case)
    missing = seen - covered
    heap = [(cost(case) / comb(len(function[case]), size), case) for case in shortlist]
    heapify(heap)
    while missing:
        _, case = heappop(heap)
        if new := missing.intersection(combinations(function[case], size)):
            price = cost(case) / len(new)
            if heap and price > heap[0][0]:
                heappush(heap, (price, case))
            else:
                missing -= new
                yield price, case
