"""Runs that wait for a named lock, for CPU slots, or for all other runs to end."""

from dispatching import case, opened, played, started

from npuflow.scheduling.workload import Pools


def test_a_run_that_waits_for_a_lock_holds_no_card():
    cases = [case("a", locks=("port",)), case("b", locks=("port",)), case("c")]
    runs = played(cases, Pools(1, 2), {"a": 5})
    assert (runs["c"].start, runs["b"].start) == (0, 5)


def test_a_lock_that_another_invocation_holds_is_waited_for_until_it_is_reopened():
    answers = [False, True]
    cases = [case("a", locks=("port",))]
    dispatcher = opened(cases, Pools(1, 1), take_locks=lambda _: answers.pop(0))
    assert started(dispatcher) == started(dispatcher) == []
    assert dispatcher.locks.refused == [("port",)] and not dispatcher.cards.has_run_for(0)
    dispatcher.locks.reopen(("port",))
    assert started(dispatcher) == [0]


def test_a_serial_run_overlaps_no_other_on_a_card_or_on_the_cpu():
    cases = [case("a", 0), case("serial", 0, serial=True), case("b"), case("c", 0)]
    runs = played(cases, Pools(1, 2, cpu_slots=3), {"b": 4})
    assert (runs["c"].start, runs["serial"].start) == (0, 4)


def test_a_run_takes_as_many_cpu_slots_as_it_asks_for_up_to_all():
    cases = [case("a", 0, cpu_slots=2), case("all", 0, cpu_slots=64), case("b", 0)]
    runs = played(cases, Pools(1, 0, cpu_slots=3))
    assert [run.start for run in runs.values()] == [0, 1, 2]
