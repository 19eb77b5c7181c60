import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from planning_workloads import names, timings_of, workload_of, workloads

from npuflow.scheduling.ordering.classic import ClassicOrders
from npuflow.scheduling.ordering.dependency_violations import delay_dependents
from npuflow.scheduling.ordering.strategies import STRATEGIES, make_plan
from npuflow.scheduling.topological_order import required_order
from npuflow.scheduling.workload import Estimate, Pools

CLASSIC = [strategy for strategy in STRATEGIES if strategy != "auto"]
FOUR = {"a": (1, 1, 1), "b": (5, 1, 1), "c": (9, 1, 1), "d": (5, 1, 1)}


def order_of(strategy, workload, jobs=2, timings=None, **options):
    timings = timings_of(workload) if timings is None else timings
    plan = make_plan(strategy, workload, Pools(jobs, 1), timings=timings, **options)
    assert plan.run_order is None
    return names(workload, plan.order)


def test_orders_are_those_that_presmoke_recorded(shared_data):
    recorded = json.loads((shared_data / "presmoke/expected/orders.json").read_text())
    matched = 0
    for row in recorded:
        workload = workload_of(dict.fromkeys(row["cases"], (0, 0, 0)), row["needs"])
        timings = {name: Estimate(*times) for name, times in row["timings"].items()}
        options = {"listed": row["schedule_file"], "frontload_count": row["frontload_count"]}
        for strategy, expected in row["orders"].items():
            assert order_of(strategy, workload, row["jobs"], timings, **options) == expected
            matched += 1
    assert matched == 200


@pytest.mark.parametrize(
    ("strategy", "options", "expected"),
    [
        ("default", {}, "abcd"),
        ("fixed", {"listed": ["d", "gone", "b", "d"]}, "dbac"),
        ("build-desc", {}, "cbda"),
        ("build-desc", {"timings": {"d": Estimate(1)}}, "dabc"),
        ("frontload-build-desc", {}, "cabd"),
        ("frontload-build-desc", {"frontload_count": 0}, "abcd"),
        ("frontload-build-desc", {"frontload_count": 9}, "cbda"),
    ],
)
def test_a_simple_strategy_sorts_stably(strategy, options, expected):
    assert order_of(strategy, workload_of(FOUR), **options) == list(expected)


@pytest.mark.parametrize("strategy", CLASSIC)
def test_with_no_timings_only_edges_change_the_suites_order(strategy):
    workload = workload_of(FOUR, needs={"a": "c"}, after={"b": "ad"})
    assert order_of(strategy, workload, timings={}) == list("cadb")


def test_a_cycle_is_refused():
    with pytest.raises(ValueError, match="cycle"):
        order_of("default", workload_of(FOUR, needs={"a": "b"}, after={"b": "a"}))


def test_an_unknown_case_takes_the_median_of_all_positive_timings():
    timings = {"x": Estimate(2, 0, 0), "y": Estimate(4, 7, 0), "z": Estimate(0, 0, 0)}
    score = ClassicOrders(workload_of({"new": (0, 0, 0)}), 1, timings).score([0])
    assert score == (0, 3_000_000, 10_000_000)


def test_violation_adds_up_over_needs_edges_only():
    workload = workload_of(FOUR, needs={"d": "bc"}, after={"a": "c"})
    score = ClassicOrders(workload, 3, timings_of(workload)).score([2, 1, 0, 3])
    assert score.violation_us == (5 - 1 + 9 - 1) * 1_000_000


def plain_required_order(order, prerequisites):
    placed, left = [], list(order)
    while left:
        placed.append(next(case for case in left if set(prerequisites[case]) <= set(placed)))
        left.remove(placed[-1])
    return placed


def plain_delay(order, workload, build, jobs):
    def starts(cases):
        """One more than there are cases: when a further build would start."""
        free, found = [0] * jobs, []
        for case in cases:
            found.append(min(free))
            free[free.index(min(free))] += build[case]
        return [*found, min(free)]

    for index in range(len(order)):
        case, start = order[index], starts(order)
        end = start[index] + build[case]
        lifted = [other for other in order if case in workload.needs[other]]
        if any(start[order.index(other)] < end for other in lifted):
            rest = [other for other in order if other not in lifted]
            late = (at for at, s in enumerate(starts(rest)) if at > index and s >= end)
            at = next(late, len(rest))
            order = plain_required_order(rest[:at] + lifted + rest[at:], workload.prerequisites)
    return order


@settings(max_examples=300)
@given(workloads(max_cases=25, max_edges=3), st.integers(1, 5))
def test_the_linked_walk_agrees_with_the_rule_as_it_is_worded(workload, jobs):
    prerequisites = workload.prerequisites
    order = required_order(range(len(workload)), prerequisites)
    assert order == plain_required_order(range(len(workload)), prerequisites)
    build = [int(times[0]) for times in workload.seconds]
    delayed = delay_dependents(order, workload, build, jobs)
    assert delayed == plain_delay(order, workload, build, jobs)
