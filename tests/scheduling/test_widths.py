"""Runs on several cards, or on a share of one."""

from math import ceil

import pytest
from dispatching import MEASURED, case, finish, opened, played, started

from npuflow.scheduling.workload import Pools


def test_the_wait_for_a_wide_run_is_filled_only_by_runs_that_end_in_time():
    cases = [case("first"), case("wide", 2), case("long"), case("short")]
    runs = played(cases, Pools(1, 2), {"first": 10, "long": 11, "short": 9})
    assert [runs[name].start for name in ("short", "wide", "long")] == [0, 10, 11]
    assert runs["wide"].slots == (0, 1)


def test_a_card_that_the_wide_run_will_not_need_takes_any_run():
    cases = [case("pair", 2), case("wide", 2), case("long")]
    runs = played(cases, Pools(1, 3), {"pair": 5, "long": 50})
    assert (runs["long"].start, runs["wide"].start) == (0, 5)


@pytest.mark.parametrize("estimate", [0, 0.1, 2])
@pytest.mark.parametrize(("small", "large"), [(1, 4), (1, 2), (0.25, 1), (0.25, 0.75)])
def test_wrong_estimates_do_not_starve_a_large_run(small, large, estimate):
    cases = [case(f"s{n}", small) for n in range(300)]
    cases.insert(4 * ceil(1 / small), case("large", large))
    seconds = {each.id: 5 + n % 7 for n, each in enumerate(cases)}
    runs = played(cases, Pools(1, 4), seconds, dict.fromkeys(seconds, estimate))
    assert runs["large"].start <= 2 * max(seconds.values())


def test_cards_do_not_stand_idle_behind_a_run_that_hangs():
    cases = [case("hang"), case("wide", 2), *(case(f"s{n}") for n in range(20))]
    runs = played(cases, Pools(1, 2), {"hang": 100}, {each.id: 1 for each in cases})
    assert max(runs[f"s{n}"].end for n in range(20)) < runs["wide"].start == 100


def test_shares_fill_a_card_and_no_more():
    runs = played([case(f"s{n}", 0.1) for n in range(11)], Pools(1, 1))
    assert sum(run.start == 0 for run in runs.values()) == 10
    assert runs["s10"].start == 1


def test_the_shares_of_a_card_take_one_of_its_slots_together():
    cases = [case("a", 0.5), case("b", 0.5), case("c", 0.5), case("whole")]
    runs = played(cases, Pools(1, 1, slots=2))
    assert [(run.start, run.slots) for run in map(runs.get, ["a", "b", "whole", "c"])] == [
        (0, (0,)),
        (0, (0,)),
        (0, (1,)),
        (1, (0,)),
    ]


def test_a_case_with_metrics_has_its_card_to_itself():
    cases = [case("a"), case("measured", 0.5, metrics=MEASURED), case("b")]
    runs = played(cases, Pools(1, 1, slots=2), {"a": 2, "b": 3})
    assert (runs["measured"][:3], runs["b"].start) == ((2, 3, (0, 1)), 3)


def test_wide_runs_get_aligned_neighbours_and_narrow_ones_leave_them_whole():
    runs = played([case("a"), case("four", 4), case("two", 2), case("b")], Pools(1, 8))
    assert [runs[name].slots for name in ("a", "b", "two", "four")] == [
        (0,),
        (1,),
        (2, 3),
        (4, 5, 6, 7),
    ]


def test_alignment_goes_by_the_physical_numbers():
    assert played([case("two", 2)], Pools(1, 3, numbers=(1, 2, 3)))["two"].slots == (1, 2)


def test_a_wide_run_waits_for_both_chips_of_a_board():
    cases = [*map(case, "abcd"), case("two", 2)]
    runs = played(cases, Pools(1, 4, boards=(0, 0, 1, 1)), {"a": 3, "d": 9})
    assert runs["two"][::2] == (3, (0, 1))


def test_with_too_few_cards_open_a_wide_run_asks_for_more_and_holds_none_back():
    dispatcher = opened([case("wide", 2), case("narrow")], Pools(1, 2))
    queue = dispatcher.cards
    queue.close(1)
    assert started(dispatcher) == [1]
    assert (queue.gathering, queue.has_run_for(1), queue.has_run_for(1, alone=True)) == (2, 1, 0)


def test_a_run_left_with_too_few_cards_is_stranded_and_stalls_nothing():
    cases = [case("a", sequence="f"), case("wide", 2, sequence="f"), case("b", sequence="f")]
    dispatcher = opened(cases, Pools(1, 2))
    assert started(dispatcher) == [0] and not dispatcher.cards.stranded
    dispatcher.quarantine(1)
    finish(dispatcher, 0)
    assert started(dispatcher) == [2]
    assert (dispatcher.cards.stranded, dispatcher.cards.gathering) == ([1], 0)
