"""How far the multilevel driver shrinks a graph, what becomes of its critical path, and the cost.

    python benchmarks/coarsening.py               # generated graphs
    python benchmarks/coarsening.py GRAPH.hdag... # HyperdagDB files

Time is CPU time, also given as a multiple of one LINES pass over the same graph.
"""

import argparse
import random
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path

import networkx as nx

from npuflow.scheduling.coarsening import MultilevelParams, quotient, sarkar_multilevel, sarkar_pass

SETTINGS = {
    "defaults": MultilevelParams(),
    "one cost": MultilevelParams(comm_costs=[10]),
    "capped": MultilevelParams(comm_costs=[1, 2, 10], max_weight=100),
    "buffers": MultilevelParams(
        comm_costs=[1, 2, 10], max_weight=100, small_weight_threshold=10, buffer_mode="FULL"
    ),
}


def read_hdag(path: Path) -> nx.DiGraph:
    """A line of counts, then hyperedges, vertices and pins. A hyperedge leaves its first pin."""
    lines = (line.partition("%")[0] for line in path.read_text("utf-8-sig").splitlines())
    counts, *rows = ([int(word) for word in line.split()] for line in lines if line.strip())
    hyperedges, vertices, pins = counts
    if len(rows) != hyperedges + vertices + pins:
        raise ValueError(f"it announces {sum(counts)} rows and has {len(rows)}")
    graph = nx.DiGraph()
    for vertex, work, kind in rows[hyperedges : hyperedges + vertices]:
        graph.add_node(vertex, work=work, type=kind)
    sources: dict[int, int] = {}
    for hyperedge, vertex in rows[hyperedges + vertices :]:
        if (source := sources.setdefault(hyperedge, vertex)) != vertex:
            graph.add_edge(source, vertex)
    return graph


def generated() -> dict[str, nx.DiGraph]:
    rng = random.Random(0)
    width, depth = 100, 20
    graphs = {
        "in-tree": nx.balanced_tree(2, 10, nx.DiGraph).reverse(),
        "stencil": nx.DiGraph(
            ((step, cell), (step + 1, (cell + shift) % width))
            for step, cell, shift in product(range(depth - 1), range(width), (-1, 0, 1))
        ),
        "random layers": nx.DiGraph(
            ((step, parent), (step + 1, cell))
            for step, cell in product(range(depth - 1), range(width))
            for parent in rng.sample(range(width), rng.randint(1, 3))
        ),
    }
    for graph in graphs.values():
        nx.set_node_attributes(graph, {node: rng.randint(1, 4) for node in graph}, "work")
    return graphs


def critical_path(graph: nx.DiGraph, comm_cost: float) -> float:
    top: dict[object, float] = {}
    for node in nx.topological_sort(graph):
        before = max((top[parent] + comm_cost for parent in graph.pred[node]), default=0)
        top[node] = before + graph.nodes[node]["work"]
    return max(top.values(), default=0)


def timed(function: Callable[..., list], *args: object) -> tuple[list, float]:
    started_s = time.process_time()
    return function(*args), time.process_time() - started_s


def report(name: str, graph: nx.DiGraph) -> None:
    _, pass_s = timed(sarkar_pass, graph)
    for setting, params in SETTINGS.items():
        groups, cpu_s = timed(sarkar_multilevel, graph, params)
        before, after = (
            critical_path(dag, max(params.comm_costs)) for dag in (graph, quotient(graph, groups))
        )
        print(
            f"{name:30} {setting:9} vertices {len(graph):5} -> {len(groups):<5}"
            f" critical path {before:5} -> {after:<5} {cpu_s:5.1f} s {cpu_s / pass_s:4.0f} passes",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="*", type=Path)
    files = parser.parse_args().files
    for path in files:
        try:
            report(path.stem, read_hdag(path))
        except (OSError, ValueError) as error:
            parser.error(f"{path} is not a readable HyperdagDB file: {error}")
    if not files:
        for name, graph in generated().items():
            report(name, graph)


if __name__ == "__main__":
    main()
