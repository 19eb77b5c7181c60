"""Cases that join a run, and a new plan that replaces the first."""

import pytest
from dispatching import STEP, case, finish, opened, started

from npuflow.scheduling.workload import Plan, Pools


def with_built_stub(cases, **options):
    """The first case is a placeholder, whose build has ended."""
    dispatcher = opened([case("stub", build=STEP), *cases], Pools(1, 1), **options)
    assert 0 in started(dispatcher)
    return dispatcher


def test_added_cases_take_the_placeholders_rank_and_its_edges():
    cases = [case("other", after=("stub",)), case("user", needs=("stub",))]
    dispatcher = with_built_stub(cases, run_order=[2, 0, 1])
    assert dispatcher.extend(0, [case("a"), case("b", after=("stub",))], {}) == []
    order = []
    while dispatcher.unfinished:
        order += started(dispatcher)
        finish(dispatcher, order[-1])
    assert [dispatcher.workload.ids[number] for number in order] == ["a", "b", "user", "other"]


def test_an_added_case_is_skipped_if_what_it_needs_has_failed_already():
    dispatcher = with_built_stub([case("lib"), case("z", needs=("stub",))])
    finish(dispatcher, 1, passed=False)
    assert dispatcher.extend(0, [case("a", needs=("lib",))], {}) == [(3, 1), (2, 3)]
    assert not dispatcher.unfinished


def test_added_cases_that_would_close_a_cycle_are_refused():
    dispatcher = with_built_stub([case("z", needs=("stub",))])
    with pytest.raises(ValueError, match="cycle"):
        dispatcher.extend(0, [case("a", after=("z",))], {})
    assert dispatcher.extend(0, [], {}) == [] and started(dispatcher) == [1]


def test_added_cases_take_the_placeholders_turn_in_its_sequence():
    names = ("a", "stub", "z")
    cases = [case(name, sequence="s", build=STEP if name == "stub" else ()) for name in names]
    dispatcher = opened([*cases, case("p", sequence="t"), case("q", sequence="t")], Pools(2, 1))
    order = started(dispatcher)
    dispatcher.extend(1, [case("b", sequence="s"), case("c", sequence="s")], {})
    order.remove(1)
    for number in order:
        finish(dispatcher, number)
        order += started(dispatcher)
    assert [n for n in order if n not in (3, 4)] == [0, 5, 6, 2]
    assert not dispatcher.unfinished


def test_a_build_that_waits_for_the_others_comes_last_in_every_plan():
    cases = [case(name, build=STEP, builds_last=name == "a") for name in "abc"]
    dispatcher = opened(cases, Pools(1, 1))
    assert started(dispatcher) == [1]
    dispatcher.replan(Plan([0, 1, 2]))
    for ended, following in ((1, 2), (2, 0)):
        finish(dispatcher, ended, passed=False)
        assert started(dispatcher) == [following]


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
