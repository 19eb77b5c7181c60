"""Runs that keep their order and their slot, as the tests of one file do."""

from itertools import pairwise

import pytest
from dispatching import STEP, case, finish, opened, played, started

from npuflow.scheduling.workload import RUN, Pools


def file_of(name, size, **fields):
    return [case(f"{name}{n}", sequence=name, **fields) for n in range(size)]


def test_a_sequence_keeps_its_order_and_its_slot_whatever_the_ranks():
    runs = played(file_of("f", 3) + file_of("g", 2), Pools(1, 1), run_order=[2, 0, 4, 3, 1])
    assert list(runs) == ["f0", "f1", "f2", "g0", "g1"]


def test_a_sequence_keeps_its_slot_while_its_next_test_builds():
    cases = [case("f0", sequence="f"), case("other"), case("f1", sequence="f", build=STEP)]
    assert list(played(cases, Pools(1, 1), {"f0": 0.5})) == ["f0", "f1", "other"]


def test_a_sequence_returns_to_its_card_after_a_wider_test():
    cases = [case("x"), case("f0", sequence="f"), case("f1", 2, sequence="f")]
    runs = played([*cases, case("f2", sequence="f")], Pools(1, 2))
    assert runs["f0"].slots == runs["f2"].slots == (1,)
    assert runs["f2"].start == runs["f1"].end


def test_a_retry_waits_for_the_rest_of_its_sequence():
    dispatcher = opened(file_of("f", 3), Pools(1, 1))
    order = started(dispatcher)
    dispatcher.stage_ended(0, passed=False)
    dispatcher.restart(0)
    for _ in range(3):
        order += started(dispatcher)
        finish(dispatcher, order[-1])
    assert order == [0, 1, 2, 0]


def test_a_sequence_moves_on_when_its_slot_is_closed():
    dispatcher = opened(file_of("f", 2), Pools(1, 2))
    assert dispatcher.starts() == [(0, RUN, 0)] and dispatcher.cards.in_sequence(0)
    dispatcher.cards.close(0)
    finish(dispatcher, 0)
    assert dispatcher.starts() == [(1, RUN, 1)]


@pytest.mark.parametrize(("cards", "pools"), [(1, Pools(1, 4)), (0, Pools(1, 0, cpu_slots=4))])
def test_idle_slots_share_out_a_splittable_sequence_with_no_timings(cards, pools):
    cases = file_of("f", 400, cards=cards, splittable=True)
    seconds = {f"f{n}": 10 for n in range(100)}
    runs = played(cases, pools, seconds, estimates={})
    assert max(run.end for run in runs.values()) <= 1300 / 4 + 10
    assert sum(runs[a.id].end != runs[b.id].start for a, b in pairwise(cases)) < 30
