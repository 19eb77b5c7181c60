"""Results recorded from OneStopParallel."""

import json
import runpy
from pathlib import Path

import networkx as nx
import pytest

from npuflow.scheduling.coarsening import (
    MultilevelParams,
    SarkarParams,
    quotient,
    sarkar_multilevel,
    sarkar_pass,
)
from npuflow.scheduling.coarsening.buffer_modes import group_sizes
from npuflow.scheduling.coarsening.params import Mode


@pytest.fixture(scope="module")
def vectors(shared_data):
    vectors = json.loads((shared_data / "sarkar" / "sarkar_vectors.json").read_text())
    graphs = {}
    for spec in vectors["graphs"]:
        graph = graphs[spec["name"]] = nx.DiGraph(map(tuple, spec["edges"]))
        for node, (work, kind) in enumerate(zip(spec["work"], spec["type"], strict=True)):
            graph.add_node(node, work=work, type=kind)
    return vectors | {"graphs": graphs}


def as_map(groups):
    number = {node: index for index, group in enumerate(groups) for node in group}
    return [number[node] for node in sorted(number)]


def heaviest_merged(graph, groups):
    merged = (group for group in groups if len(group) > 1)
    return max((sum(graph.nodes[node]["work"] for node in group) for group in merged), default=0)


@pytest.mark.slow
@pytest.mark.parametrize("mode", Mode)
def test_a_pass_matches_the_reference_unless_that_breaks_the_weight_limit(vectors, mode):
    for name, results in vectors["results"].items():
        graph = vectors["graphs"][name]
        for key, by_mode in results.items():
            params = SarkarParams(mode=mode.name, **vectors["params"][key])
            groups = sarkar_pass(graph, params)
            if [name, key, mode] in vectors["over_max_weight"]:
                assert heaviest_merged(graph, groups) <= params.max_weight
            else:
                assert sorted(g for g in groups if len(g) > 1) == by_mode[mode], (name, key)


def test_a_step_gives_the_reference_map_and_quotient(vectors):
    for step in vectors["steps"]:
        graph = vectors["graphs"][step["graph"]]
        params = SarkarParams(mode=step["mode"], **vectors["params"][step["params"]])
        groups = sarkar_pass(graph, params)
        coarse = quotient(graph, groups)
        assert as_map(groups) == step["map"]
        assert [work for _, work in coarse.nodes(data="work")] == step["work"]
        assert [kind for _, kind in coarse.nodes(data="type")] == step["type"]
        assert sorted(map(list, coarse.edges)) == step["edges"]


def test_group_sizes_match_the_reference(vectors):
    for count, low, high, runs in vectors["group_sizes"]:
        assert group_sizes(count, low, high) == [size for size, n in runs for _ in range(n)]


@pytest.mark.slow
def test_the_driver_matches_the_reference_vertex_for_vertex(vectors):
    for name, results in vectors["multilevel"].items():
        for key, expected in results.items():
            params = MultilevelParams(**vectors["mul_params"][key])
            assert as_map(sarkar_multilevel(vectors["graphs"][name], params)) == expected, (
                name,
                key,
            )


@pytest.mark.slow
def test_the_driver_matches_the_reference_on_a_large_graph(shared_data):
    benchmark = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "coarsening.py"))
    large = json.loads((shared_data / "sarkar" / "large_results.json").read_text())
    row = min(large["results"], key=lambda row: row["seconds"])
    graph = benchmark["read_hdag"](shared_data / "sarkar" / f"instance_{row['graph']}.hdag")
    groups = sarkar_multilevel(graph, MultilevelParams(**large["params"][row["params"]]))
    coarse = quotient(graph, groups)
    assert (len(coarse), len(coarse.edges)) == (row["vertices_after"], row["edges_after"])
    assert benchmark["critical_path"](coarse, row["comm_cost"]) == row["critical_path_after"]
