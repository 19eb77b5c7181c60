"""The three modes that merge small look-alike vertices. These share a level, so no cycle forms."""

from collections import defaultdict
from collections.abc import Callable
from itertools import accumulate, pairwise
from math import isqrt

from npuflow.scheduling.coarsening.dag import Dag
from npuflow.scheduling.coarsening.params import Mode, SarkarParams
from npuflow.scheduling.topological_order import Edges

BUFFER_MODES: dict[Mode, Callable[[Dag], tuple[Edges, ...]]] = {
    Mode.FAN_OUT_BUFFER: lambda dag: (dag.parents,),
    Mode.FAN_IN_BUFFER: lambda dag: (dag.children,),
    Mode.HOMOGENEOUS_BUFFER: lambda dag: (dag.parents, dag.children),
}
"""The neighbours that look-alikes must have in common."""


def buffer_groups(dag: Dag, params: SarkarParams) -> list[tuple[int, ...]]:
    if params.small_weight_threshold is None:
        return []
    small = int(params.small_weight_threshold)
    limit = None if params.max_weight is None else int(params.max_weight)
    shared = BUFFER_MODES[params.mode](dag)
    top, bottom = dag.distances(int(params.comm_cost))
    looks = zip(dag.work, dag.types, dag.top_levels, dag.bottom_levels, top, bottom, strict=True)
    classes: dict[tuple[object, ...], list[int]] = defaultdict(list)
    for vertex, look in enumerate(looks):
        if dag.work[vertex] <= small:
            classes[look, *(frozenset(edges[vertex]) for edges in shared)].append(vertex)

    groups = []
    for members in classes.values():
        if len(members) >= 2:
            sizes = _sizes_within_limit(len(members), dag.work[members[0]], small, limit)
            cuts = pairwise(accumulate(sizes, initial=0))
            groups += [tuple(members[start:end]) for start, end in cuts if end - start >= 2]
    return groups


def _sizes_within_limit(count: int, work: int, small: int, limit: int | None) -> list[int]:
    if not work:
        return group_sizes(count, 2, 4)
    low = max(2, small // work)
    if limit is None:
        return group_sizes(count, low, 2 * low)
    most = max(1, limit // work)
    sizes = group_sizes(count, low, max(low, min(2 * low, most)))
    return sizes if max(sizes) <= most else _evenly(count, -(-count // most))


def group_sizes(count: int, low: int, high: int) -> list[int]:
    """Cut `count` into sizes from `low` to `high` where that can be done evenly.

    Equal sizes matter more than the range, since they leave look-alikes for the next pass.
    """
    divisors = _divisors(count)
    in_range = [size for size in divisors if low <= size <= high]
    below = [size for size in divisors if 2 <= size < low]
    if in_range or below:
        return _evenly(count, count // (min(in_range) if in_range else max(below)))

    def divisibility(groups: int) -> tuple[int, int]:
        size = count // groups
        return min(len(_divisors(size)), len(_divisors(size + 1))), groups

    choices = range(max(2, count // high), count // low + 1)
    return _evenly(count, max(choices, key=divisibility, default=1))


def _evenly(count: int, groups: int) -> list[int]:
    size, larger = divmod(count, groups)
    return [size + 1] * larger + [size] * (groups - larger)


def _divisors(number: int) -> set[int]:
    small = [size for size in range(1, isqrt(number) + 1) if number % size == 0]
    return {*small, *(number // size for size in small)}
