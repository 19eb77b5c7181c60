from heapq import heappop, heappush

import networkx as nx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from planning_workloads import names, pools, workload_of, workloads

from npuflow.scheduling.dispatcher import Dispatcher
from npuflow.scheduling.graph import priorities, ready_first, reduced, successors_by_priority
from npuflow.scheduling.simulator import makespan, simulate
from npuflow.scheduling.workload import Plan

UNIT = dict.fromkeys("abcx", (1, 1, 1))


def play(workload, pools, failing):
    """The verdicts and timeline of a run in which the `failing` (case, stage) pairs fail."""
    order = range(len(workload))
    dispatcher = Dispatcher(workload, pools, Plan(order, order, order))
    for slot in range(pools.cards * pools.slots):
        dispatcher.cards.open(slot)
    verdicts, started, running, now = {}, [], [], 0
    while dispatcher.unfinished:
        for case, stage, slot in dispatcher.starts():
            started.append((case, stage, slot, now))
            heappush(running, (now + workload.seconds[case][stage], case, stage))
        now, case, stage = heappop(running)
        passed = (case, stage) not in failing
        if dispatcher.stage_ended(case, passed):
            verdicts[case] = ("pass" if passed else "fail", now)
            verdicts |= {other: ("skip", now) for other, _ in dispatcher.case_ended(case, passed)}
    return verdicts, started


@settings(max_examples=400)
@given(
    workloads(max_cases=9, max_edges=3),
    pools(),
    st.sets(st.tuples(st.integers(0, 8), st.integers(0, 2)), max_size=5),
)
def test_the_reduction_changes_no_verdict_and_no_timeline(workload, pools, failing):
    fewer = reduced(workload)
    assert play(fewer, pools, failing) == play(workload, pools, failing)
    plan = Plan(range(len(workload)))
    assert simulate(fewer, pools, plan) == simulate(workload, pools, plan)
    assert makespan(fewer, pools, plan) == simulate(workload, pools, plan).makespan_s


@given(workloads(max_cases=15, max_edges=4))
def test_needs_edges_are_reduced_as_far_as_they_can_be(workload):
    def graph(edges):
        return nx.DiGraph([(other, case) for case, others in enumerate(edges) for other in others])

    expected = nx.transitive_reduction(graph(workload.needs))
    assert set(graph(reduced(workload).needs).edges) == set(expected.edges)


@pytest.mark.parametrize(
    ("needs", "after", "kept"),
    [
        pytest.param({"b": "a", "c": "ab"}, {}, "b", id="needs implies needs"),
        pytest.param({"b": "a", "c": "b"}, {"c": "a"}, "b", id="needs implies after"),
        pytest.param({"c": "a"}, {"c": "a"}, "a", id="both edges to one case"),
        pytest.param({"c": "b"}, {"b": "a", "c": "a"}, "b", id="b passed, so it had waited"),
        pytest.param({"b": "a"}, {"c": "ab"}, "b", id="only a can skip b"),
        pytest.param({"b": "ax"}, {"c": "ab"}, "ab", id="x can skip b early"),
        pytest.param({}, {"b": "a", "c": "ab"}, "ab", id="b's build can fail early"),
        pytest.param({"c": "ab"}, {"b": "a"}, "ab", id="after does not skip"),
    ],
)
def test_an_edge_is_dropped_only_if_others_always_imply_it(needs, after, kept):
    fewer = reduced(workload_of(UNIT, needs, after))
    assert names(fewer, [*fewer.needs[2], *fewer.after[2]]) == list(kept)


def test_priority_is_the_longest_path_and_orders_the_successors():
    seconds = {"a": (1, 1, 1), "b": (50, 2, 0), "c": (4, 1, 1), "d": (1, 9, 1)}
    workload = workload_of(seconds, needs={"c": "a", "d": "a"}, after={"b": "a"})
    assert priorities(workload) == [14, 52, 6, 11]
    assert names(workload, successors_by_priority(workload)[0]) == ["d", "c", "b"]


def test_cases_that_wait_for_none_are_numbered_first():
    workload = workload_of(UNIT, needs={"a": "c"}, after={"x": "b"})
    assert names(workload, ready_first(workload, [3, 2, 0, 1])) == list("cbxa")
