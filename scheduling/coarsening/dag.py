"""A DAG on the vertices 0..n-1 with integer work, and their levels and path lengths."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from npuflow.scheduling.topological_order import Edges, required_order


class Distances(NamedTuple):
    """The longest path that ends, and that starts, at each vertex. Both include its own work."""

    top: list[int]
    bottom: list[int]


@dataclass(frozen=True)
class Dag:
    work: Sequence[int]
    types: Sequence[Hashable]
    children: Edges
    """With no repeats."""
    _distances: dict[int, Distances] = field(default_factory=dict, init=False, compare=False)

    def __len__(self) -> int:
        return len(self.work)

    @cached_property
    def parents(self) -> Edges:
        parents: list[list[int]] = [[] for _ in self.children]
        for vertex, children in enumerate(self.children):
            for child in children:
                parents[child].append(vertex)
        return parents

    @cached_property
    def order(self) -> Sequence[int]:
        """Of the vertices whose parents have all been taken, the least comes next."""
        return required_order(range(len(self)), self.parents)

    @cached_property
    def top_levels(self) -> list[int]:
        """Sources are at level 1."""
        return _longest([1] * len(self), self.parents, self.order, 0)

    @cached_property
    def bottom_levels(self) -> list[int]:
        """Sinks share the last level."""
        heights = _longest([1] * len(self), self.children, reversed(self.order), 0)
        last = max(heights, default=0)
        return [last + 1 - height for height in heights]

    def distances(self, comm_cost: int) -> Distances:
        if comm_cost not in self._distances:
            self._distances[comm_cost] = Distances(
                _longest(self.work, self.parents, self.order, comm_cost),
                _longest(self.work, self.children, reversed(self.order), comm_cost),
            )
        return self._distances[comm_cost]

    def critical_path(self, comm_cost: int) -> int:
        return max(self.distances(comm_cost).top, default=0)


def _longest(work: Sequence[int], before: Edges, order: Iterable[int], cost: int) -> list[int]:
    lengths = list(work)
    length_of = lengths.__getitem__
    for vertex in order:
        if others := before[vertex]:
            lengths[vertex] += cost + max(map(length_of, others))
    return lengths
