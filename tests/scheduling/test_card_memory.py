"""Several runs on one card, packed by their memory."""

from itertools import combinations

from dispatching import GIB, case, finish, opened, played, started

from npuflow.scheduling.simulator import simulate
from npuflow.scheduling.worker_count import Load, better_count
from npuflow.scheduling.workload import Estimate, Plan, Pools, Workload

CARD = Pools(1, 1, slots=4, card_free_bytes=(16 * GIB,))  # the workers leave 14 GiB


def cases(gibs, **fields):
    return [case(name, **fields) for name in gibs]


def overlap(first, second):
    return first.start < second.end and second.start < first.end


def test_runs_share_a_card_only_as_far_as_their_memory_fits():
    gibs = {"a": 8, "b": 8, "c": 2, "d": 2}
    runs = played(cases(gibs), CARD, gibs=gibs)
    assert [runs[name].start for name in gibs] == [0, 1, 0, 0]


def test_small_runs_do_not_starve_a_large_one():
    gibs = {f"s{n}": 4 for n in range(3)} | {"large": 12} | {f"t{n}": 4 for n in range(20)}
    runs = played(cases(gibs), CARD, {"s0": 1, "s1": 2, "s2": 3}, gibs=gibs)
    assert runs["large"].start == 3


def test_a_card_is_packed_by_what_is_free_and_not_by_its_size():
    pools = Pools(1, 2, slots=2, card_free_bytes=(9 * GIB, 16 * GIB))
    gibs = dict.fromkeys("abc", 12) | dict.fromkeys("de", 1)
    runs = played(cases(gibs), pools, gibs=gibs)
    assert {slot // 2 for name in "abc" for slot in runs[name].slots} == {1}


def test_tests_that_need_the_whole_card_take_every_slot_before_other_workers_start():
    gibs = {f"t{n}": 15.5 if n in (1, 9) else 1 for n in range(20)}
    runs = played(cases(gibs, sequence="file", splittable=True), CARD, gibs=gibs)
    assert runs["t1"].slots == runs["t9"].slots == (0, 1, 2, 3)
    assert sorted(runs, key=lambda name: runs[name].start)[:2] == ["t1", "t9"]


def test_a_file_that_may_not_be_split_keeps_its_order_and_its_worker_around_such_a_test():
    gibs = {"other": 1, "a": 1, "whole": 15.5, "b": 1}
    suite = [case(name, sequence=None if name == "other" else "file") for name in gibs]
    dispatcher, workers = opened(suite, CARD, dict.fromkeys(gibs, 1), gibs=gibs), {}
    while dispatcher.unfinished:
        for number in started(dispatcher):
            workers[suite[number].name] = dispatcher.cards.worker_slots_of(number)
            finish(dispatcher, number)
    assert workers == {"other": (0,), "a": (1,), "whole": (1,), "b": (1,)}
    assert list(workers) == list(gibs)


def test_declared_shares_are_packed_by_memory_too():
    gibs = {"a": 10, "b": 10}
    runs = played(cases(gibs, cards=0.25), Pools(1, 1, card_free_bytes=(16 * GIB,)), gibs=gibs)
    assert not overlap(runs["a"], runs["b"])


def test_three_workers_on_two_cards_run_three_at_once():
    runs = played(cases("abcdef"), Pools(1, 2, slots=2, workers=3))
    assert sorted(run.start for run in runs.values()) == [0, 0, 0, 1, 1, 1]


def test_idle_workers_never_get_more_than_half_of_a_card():
    runs = played(cases("abcdefgh"), Pools(1, 1, slots=8, card_free_bytes=(2 * GIB,)))
    assert {slot for run in runs.values() for slot in run.slots} == {0, 1}


def test_the_plan_predicts_the_packing():
    suite = cases("abcd")
    known = {each.id: Estimate(run_s=1, device_memory_bytes=6 * GIB) for each in suite}
    known["d"] = Estimate(run_s=1, runs_alone=True)
    timeline = simulate(Workload.of(suite, known), CARD, Plan(range(4)))
    pairs = [(a.case, b.case) for a, b in combinations(timeline.spans, 2) if a.start_s == b.start_s]
    assert (timeline.makespan_s, pairs) == (3, [(0, 1)])


def test_auto_adds_workers_while_the_host_and_the_device_have_room():
    def count(is_wanted=True, **changes):
        idle = {"cpu_busy": 0.2, "cpu_queue": 0, "memory_free": 0.9, "memory_taken": 0.01}
        return better_count(8, Load(**idle | changes), is_wanted=is_wanted)

    assert (count(), count(cpu_busy=0.6), count(cpu_busy=0.95)) == (16, 11, 8)
    assert (count(is_wanted=False), count(device_busy=0.95), count(device_busy=0.5)) == (8, 8, 16)
    assert (count(memory_free=0.3, memory_taken=0.4), count(memory_free=0.05)) == (10, 7)
    assert count(cpu_busy=1, cpu_queue=4) == 7
