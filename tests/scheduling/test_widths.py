"""Runs on several cards or a share of one, locks, sequences and cases that join a run."""

from collections import Counter, defaultdict
from heapq import heappop, heappush
from itertools import count, pairwise
from math import ceil
from pathlib import Path
from random import Random
from typing import NamedTuple

import pytest

from npuflow.scheduling.dispatcher import NO_SLOT, Dispatcher
from npuflow.scheduling.workload import BUILD, RUN, Estimate, Plan, Pools, Workload
from npuflow.suites.case import Case, MetricRule, Step

STEP = (Step("step", "true"),)
MEASURED = {"latency": MetricRule("lower", 0.05)}


class Run(NamedTuple):
    start: float
    end: float
    slots: tuple
    lane: int


def case(name, cards=1, **fields):
    return Case(name, Path(), cards=cards, **{"run": STEP} | fields)


def opened(cases, pools, estimates=None, run_order=None, **options):
    known = {name: Estimate(1, run_s, 1) for name, run_s in (estimates or {}).items()}
    order = range(len(cases))
    dispatcher = Dispatcher(Workload.of(cases, known), pools, Plan(order, run_order), **options)
    for slot in range(pools.cards * pools.slots):
        dispatcher.cards.open(slot)
    return dispatcher


def played(cases, pools, seconds=None, estimates=None, run_order=None):
    """Each case's run. A stage takes 1 s unless `seconds` says otherwise for the run."""
    seconds = {each.id: 1 for each in cases} | (seconds or {})
    dispatcher = opened(cases, pools, seconds if estimates is None else estimates, run_order)
    runs, events, now = {}, [], 0
    while dispatcher.unfinished:
        for number, stage, _ in dispatcher.starts(now):
            name, queue = cases[number].id, dispatcher.cards
            end = now + (seconds[name] if stage == RUN else 1)
            heappush(events, (end, number))
            if stage == RUN:
                runs[name] = Run(now, end, queue.slots_of(number), queue.lane_of(number))
        now = min(events[0][0], now + 1)  # The runner asks between events too.
        while events and events[0][0] == now:
            if dispatcher.stage_ended(number := heappop(events)[1], True):
                dispatcher.case_ended(number, True)
    return runs


def finish(dispatcher, number, passed=True):
    assert dispatcher.stage_ended(number, passed)
    return dispatcher.case_ended(number, passed)


def started(dispatcher):
    return [number for number, _, _ in dispatcher.starts()]


def file_of(name, size, **fields):
    return [case(f"{name}{n}", sequence=name, **fields) for n in range(size)]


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


def test_shares_fill_a_card_and_no_more_each_in_a_lane_of_its_own():
    runs = played([case(f"s{n}", 0.1) for n in range(11)], Pools(1, 1))
    assert sorted(run.lane for run in runs.values() if run.start == 0) == list(range(10))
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


def drawn_case(rng, name, earlier, pools):
    def sometimes(value, otherwise=None, share=0.15):
        return value if rng.random() < share else otherwise

    def edges():
        return sometimes(tuple(rng.sample(earlier, min(2, len(earlier)))), ())

    sequence = sometimes(rng.choice("fgs") + name[0], share=0.5)
    return case(
        name,
        rng.choice([0, 0.25, 0.4, 0.5, 1, 1, 1, 1, rng.randint(1, pools.cards), pools.cards]),
        build=sometimes(STEP, (), 0.4),
        verify=sometimes(STEP, ()),
        needs=edges(),
        after=edges(),
        group=sometimes(rng.choice("xy")),
        locks=sometimes(tuple(rng.sample("pq", rng.randint(1, 2))), ()),
        serial=sometimes(True, False, 0.05),
        cpu_slots=sometimes(3, 1),
        metrics=sometimes(MEASURED, {}, 0.05),
        sequence=sequence,
        splittable=bool(sequence) and sequence[0] == "s",
    )


def check_overlap(running, cases, queue, pools):
    load, lanes, names, cpu = Counter(), Counter(), Counter(), 0
    for number in running:
        each, slots = cases[number], queue.slots_of(number)
        size = ceil(each.cards) if each.metrics else each.cards
        assert len({slot // pools.slots for slot in slots}) == ceil(size)
        assert len(slots) == ceil(size) * (pools.slots if each.metrics else 1)
        assert not 0 < size < 1 or slots[0] % pools.slots == 0
        assert not each.serial or len(running) == 1
        load.update(dict.fromkeys(slots, min(size, 1)))
        lanes.update((slot, queue.lane_of(number)) for slot in slots)
        names.update(each.locks)
        cpu += 0 if size else min(each.cpu_slots, pools.cpu_slots)
    assert max([0, *load.values(), *lanes.values(), *names.values()]) < 1 + 1e-6
    assert cpu <= pools.cpu_slots


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [range(start, start + 150) for start in (0, 150, 300)])
def test_no_card_is_overbooked_and_no_case_is_left_waiting_whatever_happens(seeds):
    for seed in seeds:
        play_at_random(Random(seed))


def play_at_random(rng):
    """Estimates are wrong, stages fail, rivals take slots and locks, and a card may fall sick."""
    size = rng.randint(1, 6)
    boards = rng.choice([(), tuple(card // 2 for card in range(size))])
    pools = Pools(rng.randint(1, 3), size, rng.choice([1, 1, 2]), 2, boards=boards)
    cases = []
    for n in range(rng.randint(1, 30)):
        cases.append(drawn_case(rng, f"c{n}", [each.id for each in cases], pools))
    stub = rng.randrange(len(cases))
    estimates = {each.id: rng.choice([0, 1, 5, 30]) for each in cases}
    run_order = rng.choice([None, rng.sample(range(len(cases)), len(cases))])
    dispatcher = opened(
        cases, pools, estimates, run_order, held=[stub], take_locks=lambda _: rng.random() < 0.8
    )
    queue, closed, events, running, now = dispatcher.cards, set(), [], set(), 0.0
    results, retried, turns, ticks = {}, set(), defaultdict(list), count()

    def end(number, passed, skipped):
        for each, result in ((number, passed), *((other, False) for other, _ in skipped)):
            assert each not in results
            results[each] = result

    while dispatcher.unfinished:
        for number, stage, slot in dispatcher.starts(now):
            workload = dispatcher.workload
            assert all(results.get(other) for other in workload.needs[number])
            assert stage == BUILD or all(other in results for other in workload.after[number])
            heappush(events, (now + rng.choice([0, 1, 2, 9]), next(ticks), number))
            if stage == RUN:
                running.add(number)
                assert closed.isdisjoint(queue.slots_of(number))
                assert slot == NO_SLOT or set(queue.cards_of(number)) <= set(queue.healthy)
                if (
                    cases[number].sequence
                    and number not in retried
                    and not cases[number].splittable
                ):
                    turns[cases[number].sequence].append(number)
        dispatcher.validate()
        check_overlap(running, cases, queue, pools)
        wanted = [slot for slot in sorted(closed) if queue.has_run_for(slot)]
        act = not events or rng.random() < 0.3
        if wanted and act:
            closed.remove(slot := rng.choice(wanted))
            queue.open(slot)
        elif dispatcher.locks.refused and act:
            dispatcher.locks.reopen(dispatcher.locks.refused[0])
        elif stub not in results and act:
            added = [
                drawn_case(rng, f"d{n}", [c.id for c in cases[:stub]], pools) for n in range(3)
            ]
            added = [each for each in added if each.cards <= len(queue.healthy)]
            end(stub, True, dispatcher.extend(stub, added, {}))
            for number in range(len(cases), len(cases := cases + added)):
                dispatcher.release(number)
        elif not events:
            assert queue.stranded, "deadlock"
            assert all(cases[number].cards > len(queue.healthy) for number in queue.stranded)
            break
        else:
            now, _, number = heappop(events)
            running.discard(number)
            passed = rng.random() < 0.9
            if dispatcher.stage_ended(number, passed):
                if not passed and number not in retried and rng.random() < 0.5:
                    retried.add(number)
                    dispatcher.restart(number, {rng.randrange(pools.cards)})
                else:
                    end(number, passed, dispatcher.case_ended(number, passed))
            if rng.random() < 0.1:
                closed.add(slot := rng.randrange(pools.cards * pools.slots))
                queue.close(slot)
            if rng.random() < 0.005:
                dispatcher.quarantine(rng.randrange(pools.cards))
    assert queue.stranded or sorted(results) == list(range(len(cases)))
    assert all(own == sorted(own) for own in turns.values())
