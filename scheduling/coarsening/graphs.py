"""The public functions. They check a networkx graph, number it and make its weights whole."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from fractions import Fraction
from math import floor, inf, log10
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeVar

from npuflow.scheduling.coarsening.dag import Dag
from npuflow.scheduling.coarsening.driver import chosen_groups, multilevel
from npuflow.scheduling.coarsening.maps import contract, contraction_map, expansion_map
from npuflow.scheduling.coarsening.params import CommonParams, MultilevelParams, SarkarParams

if TYPE_CHECKING:
    import networkx as nx

Node = TypeVar("Node", bound=Hashable)
Params = TypeVar("Params", bound=CommonParams)

_FOLDED = ("work", "comm", "mem", "weight")
_DIGITS = 9


def sarkar_pass(graph: nx.DiGraph[Node], params: SarkarParams | None = None) -> list[list[Node]]:
    """Partition a DAG by one pass of `params.mode`. The groups come in topological order."""
    nodes, dag, params = _numbered(graph, params or SarkarParams())
    coarse, _ = contract(dag, chosen_groups(dag, params))
    return _named(coarse, nodes)


def sarkar_multilevel(
    graph: nx.DiGraph[Node], params: MultilevelParams | None = None
) -> list[list[Node]]:
    """Partition a DAG by passes of every mode in turn. The groups come in topological order."""
    nodes, dag, params = _numbered(graph, params or MultilevelParams())
    coarse, _ = multilevel(dag, params)
    return _named(coarse, nodes)


def quotient(
    graph: nx.DiGraph[Node], groups: Sequence[Sequence[Node]], use_max: Collection[str] = ()
) -> nx.DiGraph[int]:
    """The DAG whose node `i` stands for `groups[i]`.

    The attributes `work`, `comm`, `mem` and `weight` of nodes and edges are summed, but for those
    named in `use_max`, of which the greatest is kept.
    """
    import networkx as nx  # Slow to import, and batching has no need of it.

    if unknown := set(use_max).difference(_FOLDED):
        raise ValueError(f"use_max names {min(unknown)!r}; it takes {', '.join(_FOLDED)}")
    nodes, dag, _ = _numbered(graph, CommonParams())
    number = {node: vertex for vertex, node in enumerate(nodes)}
    if strangers := [node for group in groups for node in group if node not in number]:
        raise ValueError(f"node {strangers[0]!r} is in a group but not in the graph")
    members = [[number[node] for node in group] for group in groups]
    coarse = dict(zip(nodes, contraction_map(members, len(dag)), strict=True))
    contract(dag, members)  # Refuses mixed types and cycles.

    def fold(into: dict[str, Any], attributes: Mapping[str, Any]) -> None:
        for name in filter(attributes.__contains__, _FOLDED):
            so_far, value = into.get(name, 0), attributes[name]
            into[name] = max(so_far, value) if name in use_max else so_far + value

    result: nx.DiGraph[int] = nx.DiGraph()
    for index, group in enumerate(groups):
        result.add_node(index, type=dag.types[number[group[0]]])
        for node in group:
            fold(result.nodes[index], graph.nodes[node])
    for parent, child, attributes in graph.edges(data=True):
        if coarse[parent] != coarse[child]:
            result.add_edge(coarse[parent], coarse[child])
            fold(result.edges[coarse[parent], coarse[child]], attributes)
    return result


def _numbered(graph: nx.DiGraph[Node], params: Params) -> tuple[list[Node], Dag, Params]:
    if not graph.is_directed():
        raise ValueError("the graph must be directed")
    nodes = _in_order(graph)
    number = {node: vertex for vertex, node in enumerate(nodes)}
    work, params = _in_ticks([_work(node, graph.nodes[node]) for node in nodes], params)
    dag = Dag(
        work,
        [graph.nodes[node].get("type", 0) for node in nodes],
        [[number[child] for child in graph.successors(node)] for node in nodes],
    )
    try:
        _ = dag.order
    except ValueError:
        import networkx as nx

        cycle = [repr(edge[0]) for edge in nx.find_cycle(graph)]
        raise ValueError(f"the graph has a cycle: {' -> '.join(cycle + cycle[:1])}") from None
    return nodes, dag, params


def _in_order(nodes: Iterable[Any]) -> list[Any]:
    """Sorted if they can be, so that ties do not depend on how the graph was built."""
    try:
        return sorted(nodes)
    except TypeError:
        return list(nodes)


def _work(node: Hashable, attributes: Mapping[str, Any]) -> float:
    work: Any = attributes.get("work")
    if not isinstance(work, Real) or not 0 <= float(work) < inf:
        raise ValueError(f"node {node!r} has work {work!r}; it needs a finite number, 0 or more")
    return int(whole) if (whole := floor(work)) == work else float(work)


def _in_ticks(work: Sequence[float], params: Params) -> tuple[list[int], Params]:
    """Modes test weights for equality, so fractions are rounded to a tick that is tiny for them."""
    weights = params.model_dump(
        include={"comm_cost", "max_weight", "small_weight_threshold"}, exclude_none=True
    )
    costs = params.comm_costs if isinstance(params, MultilevelParams) else ()
    scale = 1
    if any(value % 1 for value in (*work, *weights.values(), *costs)):
        scale = 10 ** (_DIGITS - min(0, floor(log10(max(work, default=0) or 1))))

    def ticks(value: float) -> int:
        return value * scale if isinstance(value, int) else round(Fraction(value) * scale)

    update: dict[str, Any] = {name: ticks(value) for name, value in weights.items()}
    if costs:
        update["comm_costs"] = tuple(map(ticks, costs))
    return list(map(ticks, work)), params.model_copy(update=update)


def _named(coarse: Sequence[int], nodes: Sequence[Node]) -> list[list[Node]]:
    return [[nodes[vertex] for vertex in group] for group in expansion_map(coarse, len(nodes))]
