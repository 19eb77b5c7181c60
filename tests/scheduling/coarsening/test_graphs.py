from math import inf, nan

import networkx as nx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npuflow.scheduling.coarsening import (
    MultilevelParams,
    SarkarParams,
    quotient,
    sarkar_multilevel,
    sarkar_pass,
)
from npuflow.scheduling.coarsening.params import BufferMode, Mode


def graph_of(work, edges=(), types=None):
    graph = nx.DiGraph(list(edges))
    for node, weight in work.items() if isinstance(work, dict) else enumerate(work):
        graph.add_node(node, work=weight, type=(types or {}).get(node, 0))
    return graph


def merged(graph, **params):
    return sorted(group for group in sarkar_pass(graph, SarkarParams(**params)) if len(group) > 1)


@st.composite
def dags(draw):
    """Dense layers of few weights, where groups are most likely to close a cycle."""
    rng = draw(st.randoms(use_true_random=True))
    nodes = rng.sample(range(size := rng.randint(0, 30)), size)
    layer = {node: rng.randrange(4) for node in nodes}
    density, kinds, heaviest = rng.choice([0.1, 0.3, 0.6]), rng.randint(1, 2), rng.choice([1, 6])
    edges = [
        (parent, child)
        for parent in nodes
        for child in nodes
        if (rise := layer[child] - layer[parent]) > 0 and rng.random() < density / rise**2
    ]
    work = {node: rng.randint(0, heaviest) for node in nodes}
    return graph_of(work, edges, {node: rng.randrange(kinds) for node in nodes})


COMMON = {
    "geom_decay": st.sampled_from([0, 0.875, 1]),
    "leniency": st.sampled_from([0, 0.5, 10]),
    "max_weight": st.none() | st.integers(0, 12),
    "small_weight_threshold": st.integers(0, 8),
}


def assert_sound(graph, groups, max_weight):
    assert sorted(node for group in groups for node in group) == sorted(graph)
    number = {node: index for index, group in enumerate(groups) for node in group}
    assert all(number[parent] <= number[child] for parent, child in graph.edges)
    for group in groups:
        assert len({graph.nodes[node]["type"] for node in group}) == 1
        if len(group) > 1 and max_weight is not None:
            assert sum(graph.nodes[node]["work"] for node in group) <= max_weight


@settings(max_examples=200)
@given(dags(), st.fixed_dictionaries(COMMON), st.sampled_from([0, 2, 50]), st.booleans())
def test_every_pass_is_an_acyclic_partition_of_one_type_within_the_limit(graph, common, cost, top):
    for mode in Mode:
        params = SarkarParams(mode=mode, comm_cost=cost, use_top_poset=top, **common)
        assert_sound(graph, sarkar_pass(graph, params), params.max_weight)


@given(dags(), st.fixed_dictionaries(COMMON), st.sampled_from(BufferMode), st.integers(0, 2**40))
def test_so_is_the_drivers_result_and_a_second_call_repeats_it(graph, common, buffer_mode, seed):
    params = MultilevelParams(comm_costs=[9, 1], buffer_mode=buffer_mode, seed=seed, **common)
    groups = sarkar_multilevel(graph, params)
    assert_sound(graph, groups, params.max_weight)
    assert sarkar_multilevel(graph, params) == groups


FAN_OUT, FAN_IN, CHAIN = [(0, 1), (0, 2)], [(0, 2), (1, 2)], [(0, 1), (1, 2)]


@pytest.mark.parametrize(
    ("mode", "work", "edges", "expected"),
    [
        ("LINES", [1, 1, 1], CHAIN, [[0, 1]]),
        ("LEVEL_EVEN", [1, 1, 1], CHAIN, [[0, 1]]),
        ("LEVEL_ODD", [1, 1, 1], CHAIN, [[1, 2]]),
        ("FAN_OUT_FULL", [1, 1, 1], FAN_OUT, [[0, 1, 2]]),
        ("FAN_IN_FULL", [1, 1, 1], FAN_IN, [[0, 1, 2]]),
        ("FAN_OUT_PARTIAL", [1, 1, 50, 100], [(0, 1), (0, 2), (1, 3)], [[0, 1]]),
        ("FAN_IN_PARTIAL", [1, 1, 50, 100], [(1, 0), (2, 0), (3, 1)], [[0, 1]]),
        ("FAN_OUT_BUFFER", [1, 1, 1], FAN_OUT, [[1, 2]]),
        ("FAN_IN_BUFFER", [1, 1, 1], FAN_IN, [[0, 1]]),
        ("HOMOGENEOUS_BUFFER", [1, 1, 2], [], [[0, 1]]),
    ],
)
def test_each_mode_merges_its_own_shape(mode, work, edges, expected):
    found = merged(graph_of(work, edges), mode=mode, comm_cost=30, small_weight_threshold=2)
    assert found == expected


def test_a_line_that_would_close_a_cycle_is_refused():
    crossed = graph_of([0] * 4, [(0, 2), (0, 3), (1, 2), (1, 3)])
    assert merged(crossed, geom_decay=0) == [[0, 2]]


def test_the_quota_stops_a_pass_but_never_splits_a_tie():
    pairs = [(2 * pair, 2 * pair + 1) for pair in range(8)]
    assert len(merged(graph_of([1] * 16, pairs), comm_cost=5, geom_decay=1)) == 8
    lopsided = graph_of([1, 1, 1, 4, 0], [(0, 1), (2, 3), (2, 4)])
    assert merged(lopsided, comm_cost=5, geom_decay=0) == [[0, 1], [2, 3]]
    assert merged(lopsided, comm_cost=5, geom_decay=1) == [[0, 1]]


@pytest.mark.parametrize(("work", "limit", "sizes"), [([6, 6], 6, []), ([2, 2, 2], 4, [2])])
def test_buffers_keep_to_the_weight_limit(work, limit, sizes):
    groups = merged(
        graph_of(work), mode="HOMOGENEOUS_BUFFER", small_weight_threshold=work[0], max_weight=limit
    )
    assert list(map(len, groups)) == sizes


def test_a_merge_that_loses_time_is_refused_however_small_the_loss():
    assert merged(graph_of([10, 10, 1], FAN_IN), mode="FAN_IN_FULL") == []
    for unit in (1, 1e-3, 1e-15):
        fan = graph_of([100 * unit, 400 * unit, 400 * unit], FAN_OUT)
        assert merged(fan, mode="FAN_OUT_FULL", comm_cost=399 * unit) == []
        assert merged(fan, mode="FAN_OUT_FULL", comm_cost=400 * unit) == [[0, 1, 2]]


def test_fractions_that_differ_only_by_rounding_look_alike():
    graph = graph_of([0.1 + 0.2, 0.3])
    params = MultilevelParams(small_weight_threshold=0.3, max_weight=0.6, buffer_mode="FULL")
    assert sarkar_multilevel(graph, params) == [[0, 1]]


def test_nodes_may_be_anything_hashable_and_need_no_type():
    graph = nx.DiGraph([("compile", 7), (7, ("link", 1))])
    nx.set_node_attributes(graph, 1, "work")
    assert sarkar_multilevel(graph) == [["compile", 7, ("link", 1)]]


def test_none_stands_for_every_default():
    for model in (SarkarParams, MultilevelParams):
        assert model(**dict.fromkeys(model.model_fields)) == model()


@pytest.mark.parametrize(
    ("model", "name", "value"),
    [
        (SarkarParams, "mode", "SIDEWAYS"),
        (SarkarParams, "geom_decay", 1.5),
        (SarkarParams, "leniency", -0.1),
        (SarkarParams, "leniency", nan),
        (SarkarParams, "comm_cost", -1),
        (SarkarParams, "comm_cost", inf),
        (SarkarParams, "max_weight", nan),
        (SarkarParams, "max_wieght", None),
        (MultilevelParams, "patience", 0),
        (MultilevelParams, "comm_costs", [1, -1]),
    ],
)
def test_a_bad_parameter_is_named(model, name, value):
    with pytest.raises(ValueError, match=name):
        model(**{name: value})


@pytest.mark.parametrize("work", [-1, nan, inf, None, "3"])
def test_a_node_with_bad_work_is_named(work):
    with pytest.raises(ValueError, match="node 'b' has work"):
        sarkar_pass(graph_of({"a": 1, "b": work}))


def test_a_graph_that_is_not_a_dag_is_refused():
    with pytest.raises(ValueError, match="cycle: 0 -> 1 -> 0"):
        sarkar_pass(graph_of([1, 1], [(0, 1), (1, 0)]))
    with pytest.raises(ValueError, match="directed"):
        sarkar_pass(nx.Graph())


def test_the_quotient_folds_each_attribute_by_sum_or_max():
    graph = graph_of([1, 2, 4])
    nx.set_node_attributes(graph, {0: 10, 1: 30, 2: 5}, "mem")
    graph.add_weighted_edges_from([(0, 1, 100), (0, 2, 3), (1, 2, 4)])
    coarse = quotient(graph, [[2], [0, 1]], use_max=["mem"])
    assert dict(coarse.nodes(data=True)) == {
        0: {"type": 0, "work": 4, "mem": 5},
        1: {"type": 0, "work": 3, "mem": 30},
    }
    assert list(coarse.edges(data="weight")) == [(1, 0, 7)]


@pytest.mark.parametrize(
    ("groups", "complaint"),
    [
        ([[0, 2], [1], [3]], "would make a cycle"),
        ([[0], [1], [2, 3]], "mixes types"),
        ([[0], [1], [2]], "exactly once"),
        ([[0, 1], [1], [2], [3]], "exactly once"),
        ([[0], [1], [2], [3], []], "empty"),
        ([[0], [1], [2], [3], [9]], "node 9"),
    ],
)
def test_the_quotient_refuses_unsound_groups(groups, complaint):
    with pytest.raises(ValueError, match=complaint):
        quotient(graph_of([1] * 4, CHAIN, {3: "other"}), groups)
