"""The shape of a workload's graph of `needs` and `after` edges."""

from collections.abc import Sequence

from npuflow.scheduling.batching.task_costs import task_count
from npuflow.scheduling.workload import Batch, Workload
from npuflow.suites.frozen import frozen


@frozen()
class Fan:
    """The most neighbours that a case has on one side, and every case that has so many."""

    size: int
    cases: tuple[int, ...]


@frozen()
class Shape:
    cases: int
    edges: int
    tasks: int
    depth: int
    """The number of cases on the longest chain."""
    fan_in: Fan
    fan_out: Fan


def graph_shape(workload: Workload, batches: Sequence[Batch] = ()) -> Shape:
    cases = range(len(workload))
    before = list(map(set, workload.prerequisites))
    behind = [{*workload.dependents[case], *workload.followers[case]} for case in cases]
    depths: dict[int, int] = {}
    for case in workload.topological_order:
        depths[case] = 1 + max((depths[other] for other in before[case]), default=0)
    return Shape(
        cases=len(workload),
        edges=sum(map(len, before)),
        tasks=task_count(workload, batches),
        depth=max(depths.values(), default=0),
        fan_in=_widest(before),
        fan_out=_widest(behind),
    )


def _widest(neighbours: Sequence[set[int]]) -> Fan:
    size = max(map(len, neighbours), default=0)
    return Fan(size, tuple(case for case, own in enumerate(neighbours) if 0 < len(own) == size))
