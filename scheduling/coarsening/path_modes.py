"""The seven modes that merge neighbours so as to shorten the paths through them.

A mode only proposes groups, each within two adjacent levels, and has a guard. The frame in
`path_groups` does the rest.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import groupby
from math import floor, inf
from typing import NamedTuple

from npuflow.scheduling.coarsening.dag import Dag
from npuflow.scheduling.coarsening.params import Mode, SarkarParams
from npuflow.scheduling.topological_order import Edges

_Group = tuple[int, ...]
"""The order of the members breaks ties between equal savings."""


class _Side:
    """The graph as seen in one direction, which lets a fan in be a fan out, mirrored."""

    def __init__(self, edges: Edges, distance: Sequence[int], levels: Sequence[int], cost: int):
        self.edges = edges
        self.distance = distance
        """The longest path from each vertex onward."""
        self._levels = levels
        self._cost = cost
        # Sorted once, so that a hub is not scanned for each of its many candidates.
        self._farthest_first = cache(
            lambda vertex: sorted(edges[vertex], key=distance.__getitem__, reverse=True)
        )

    def adjacent(self, vertex: int) -> list[int]:
        """The neighbours that are one level away."""
        levels, level = self._levels, self._levels[vertex]
        return [other for other in self.edges[vertex] if abs(levels[other] - level) == 1]

    def longest_beyond(self, members: set[int]) -> int:
        longest = 0
        for member in members:
            for other in self._farthest_first(member):
                if other not in members:
                    longest = max(longest, self.distance[other] + self._cost)
                    break
        return longest


class _Pass:
    """What a pass measures of its input, once."""

    def __init__(self, dag: Dag, params: SarkarParams, from_top: bool) -> None:
        self.dag = dag
        self.cost = int(params.comm_cost)
        self.max_weight = inf if params.max_weight is None else params.max_weight
        self.levels = dag.top_levels if from_top else dag.bottom_levels
        top, bottom = dag.distances(self.cost)
        self.up = _Side(dag.parents, top, self.levels, self.cost)
        self.down = _Side(dag.children, bottom, self.levels, self.cost)

    def sides(self, out: bool) -> tuple[_Side, _Side]:
        """The side on which a hub's fan lies, and the other."""
        return (self.down, self.up) if out else (self.up, self.down)

    def rank(self, groups: Iterable[_Group], leniency: float) -> list[tuple[int, _Group]]:
        """The groups that are worth merging, each after its loss; the greatest saving first."""
        work, types = self.dag.work, self.dag.types
        top, bottom = self.up.distance, self.down.distance
        ranked = []
        for group in groups:
            weight = sum(map(work.__getitem__, group))
            if weight > self.max_weight or len(set(map(types.__getitem__, group))) > 1:
                continue
            members = set(group)
            old = max([top[vertex] + bottom[vertex] - work[vertex] for vertex in group])
            new = self.up.longest_beyond(members) + weight + self.down.longest_beyond(members)
            if new - old <= floor(leniency * old):
                ranked.append((new - old, group))
        return sorted(ranked)


def _lines(pass_: _Pass) -> Iterator[_Group]:
    """Edges that lie on the longest path through both of their ends."""
    work, levels, cost = pass_.dag.work, pass_.levels, pass_.cost
    top, bottom = pass_.up.distance, pass_.down.distance
    for upper, children in enumerate(pass_.dag.children):
        for lower in children:
            if (
                bottom[upper] == bottom[lower] + cost + work[upper]
                and top[lower] == top[upper] + cost + work[lower]
                and levels[lower] == levels[upper] + 1
            ):
                yield upper, lower


def _full_fans(pass_: _Pass, out: bool) -> Iterator[_Group]:
    ahead, _ = pass_.sides(out)
    for hub, fan in enumerate(ahead.edges):
        if len(fan) >= 2 and len(ahead.adjacent(hub)) == len(fan):
            yield hub, *fan


def _partial_fans(pass_: _Pass, out: bool) -> Iterator[_Group]:
    """A hub with the most urgent part of its fan. Equally urgent vertices go in together."""
    ahead, behind = pass_.sides(out)
    work, types = pass_.dag.work, pass_.dag.types

    def urgency(vertex: int) -> tuple[int, int]:
        return behind.distance[vertex], -ahead.distance[vertex]

    for hub, neighbours in enumerate(ahead.edges):
        if len(neighbours) < 2 or len(fan := ahead.adjacent(hub)) < 2:
            continue
        fan.sort(key=lambda vertex: (urgency(vertex), vertex))
        group: _Group = (hub,)
        for (kind, _), block in groupby(fan, lambda vertex: (types[vertex], urgency(vertex))):
            if kind == types[hub]:
                group = (*group, *block)
                if sum(map(work.__getitem__, group)) > pass_.max_weight:
                    break
                yield group


def _level_components(pass_: _Pass, upper_parity: int) -> Iterator[_Group]:
    """What is connected within a pair of levels."""
    types, levels = pass_.dag.types, pass_.levels
    seen: set[int] = set()
    for first, level in enumerate(levels):
        if level % 2 != upper_parity or first in seen:
            continue
        seen.add(first)
        component = [first]
        for vertex in component:
            for other in (pass_.down if levels[vertex] == level else pass_.up).adjacent(vertex):
                if other not in seen and types[other] == types[first]:
                    seen.add(other)
                    component.append(other)
        if len(component) >= 2:
            yield tuple(sorted(component))


class _PathMode(NamedTuple):
    propose: Callable[[_Pass], Iterable[_Group]]
    from_top: bool | None
    """Which levels it uses. None leaves that to `use_top_poset`."""
    guard: Callable[[bool, bool], bool]
    """Whether to refuse a group, given whether it feeds a chosen group and is fed by one.

    Edges only climb, so a cycle of groups would stay within one pair of levels, leaving each group
    from an upper member and entering the next at a lower one. Only such edges count here.
    """


_MODES = {
    Mode.LINES: _PathMode(_lines, None, lambda feeds, fed: feeds and fed),
    Mode.FAN_OUT_FULL: _PathMode(partial(_full_fans, out=True), True, lambda *_: False),
    Mode.FAN_IN_FULL: _PathMode(partial(_full_fans, out=False), False, lambda *_: False),
    Mode.FAN_OUT_PARTIAL: _PathMode(partial(_partial_fans, out=True), True, lambda feeds, _: feeds),
    Mode.FAN_IN_PARTIAL: _PathMode(partial(_partial_fans, out=False), False, lambda _, fed: fed),
    Mode.LEVEL_EVEN: _PathMode(
        partial(_level_components, upper_parity=1), None, lambda feeds, fed: feeds and fed
    ),
    Mode.LEVEL_ODD: _PathMode(
        partial(_level_components, upper_parity=0), None, lambda feeds, fed: feeds and fed
    ),
}


def path_groups(dag: Dag, params: SarkarParams) -> list[_Group]:
    """Choose disjoint groups greedily by saving, up to the quota and whatever ties with it."""
    mode = _MODES[params.mode]
    pass_ = _Pass(dag, params, params.use_top_poset if mode.from_top is None else mode.from_top)
    leniency = 0.0 if params.mode is Mode.LINES else params.leniency
    quota = len(dag) - floor(len(dag) * params.geom_decay)
    chosen: list[_Group] = []
    taken: set[int] = set()
    feeding: set[int] = set()
    fed: set[int] = set()
    bar = inf
    for loss, group in pass_.rank(mode.propose(pass_), leniency):
        if loss > bar:
            break
        if not taken.isdisjoint(group):
            continue
        level = min(map(pass_.levels.__getitem__, group))
        uppers = [vertex for vertex in group if pass_.levels[vertex] == level]
        lowers = [vertex for vertex in group if pass_.levels[vertex] != level]
        if mode.guard(not feeding.isdisjoint(uppers), not fed.isdisjoint(lowers)):
            continue
        chosen.append(group)
        taken.update(group)
        feeding.update(*map(pass_.up.adjacent, lowers))
        fed.update(*map(pass_.down.adjacent, uppers))
        if len(taken) - len(chosen) > quota:
            bar = loss
    return chosen
