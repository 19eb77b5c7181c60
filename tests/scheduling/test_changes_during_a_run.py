"""Cases that join a run, and a new plan that replaces the first."""

import pytest
from dispatching import case, finish, opened, started

from npuflow.scheduling.workload import Plan, Pools


def test_added_cases_take_the_placeholders_rank_and_its_edges():
    cases = [case("stub"), case("other"), case("user", needs=("stub",))]
    dispatcher = opened(cases, Pools(1, 1), run_order=[2, 0, 1], held=[0])
    assert dispatcher.extend(0, [case("a"), case("b", after=("stub",))], {}) == []
    dispatcher.release(3)
    dispatcher.release(4)
    order = []
    while dispatcher.unfinished:
        order += started(dispatcher)
        finish(dispatcher, order[-1])
    assert [dispatcher.workload.ids[number] for number in order] == ["a", "b", "user", "other"]


def test_an_added_case_is_skipped_if_what_it_needs_has_failed_already():
    dispatcher = opened(
        [case("lib"), case("stub"), case("z", needs=("stub",))], Pools(1, 1), held=[1]
    )
    started(dispatcher)
    finish(dispatcher, 0, passed=False)
    assert dispatcher.extend(1, [case("a", needs=("lib",))], {}) == [(3, 0), (2, 3)]
    assert not dispatcher.unfinished


def test_added_cases_that_would_close_a_cycle_are_refused():
    dispatcher = opened([case("stub"), case("z", needs=("stub",))], Pools(1, 1), held=[0])
    with pytest.raises(ValueError, match="cycle"):
        dispatcher.extend(0, [case("a", after=("z",))], {})
    assert dispatcher.extend(0, [], {}) == [] and started(dispatcher) == [1]


def test_a_new_plan_reorders_what_has_not_started():
    dispatcher = opened([*map(case, "abc")], Pools(1, 1), run_order=[0, 1, 2])
    assert started(dispatcher) == [0]
    dispatcher.replan(Plan([2, 1, 0], [2, 1, 0]))
    finish(dispatcher, 0)
    assert started(dispatcher) == [2]


def test_a_new_plan_without_an_order_of_runs_serves_them_as_they_get_ready():
    cases = [case("a"), case("b", needs=("a",)), case("c"), case("d")]
    dispatcher = opened(cases, Pools(1, 1), run_order=[0, 1, 3, 2])
    assert started(dispatcher) == [0]
    dispatcher.replan(Plan([0, 1, 2, 3]))
    for ended, following in ((0, 3), (3, 2), (2, 1)):
        finish(dispatcher, ended)
        assert started(dispatcher) == [following]
