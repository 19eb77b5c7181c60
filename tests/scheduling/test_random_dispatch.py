"""Seeded random suites, with every kind of case and fault, through the dispatcher."""

from collections import Counter, defaultdict
from dataclasses import replace
from heapq import heappop, heappush
from itertools import count
from math import ceil
from random import Random

import pytest
from dispatching import GIB, MEASURED, STEP, case, opened

from npuflow.scheduling.workload import BUILD, NO_SLOT, RUN, Pools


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
    load, names, cpu, on_card = Counter(), Counter(), 0, defaultdict(list)
    for number in running:
        each, slots = cases[number], queue.slots_of(number)
        size = queue.memory.workload.cards[number]
        assert size == ceil(each.cards) or (size == each.cards and not each.metrics)
        assert len({slot // pools.slots for slot in slots}) == ceil(size)
        is_whole = size >= 1 and number in queue.demands.unshared
        assert len(slots) == ceil(size) * (pools.slots if is_whole else 1)
        assert is_whole or not (each.metrics and size and pools.slots > 1)
        assert not 0 < size < 1 or slots[0] % pools.slots == 0
        assert not each.serial or len(running) == 1
        load.update(dict.fromkeys(slots, min(size, 1)))
        names.update(each.locks)
        for card in {slot // pools.slots for slot in slots}:
            on_card[card].append(number)
        cpu += 0 if size else min(each.cpu_slots, pools.cpu_slots)
    assert max([0, *load.values(), *names.values()]) < 1 + 1e-6
    assert cpu <= pools.cpu_slots
    for card, numbers in on_card.items():
        if len(numbers) > 1:
            assert queue.memory.alone.isdisjoint(numbers)
            taken = sum(queue.memory.workload.device_bytes.get(number, 0) for number in numbers)
            assert not pools.card_free_bytes or taken <= queue.memory.room_bytes(card)


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [range(start, start + 150) for start in (0, 150, 300)])
def test_no_card_is_overbooked_and_no_case_is_left_waiting_whatever_happens(seeds):
    for seed in seeds:
        play_at_random(Random(seed))


def play_at_random(rng):
    """Estimates are wrong, stages fail, rivals take slots and locks, and a card may fall sick."""
    size = rng.randint(1, 6)
    boards = rng.choice([(), tuple(card // 2 for card in range(size))])
    pools = Pools(rng.randint(1, 3), size, rng.choice([1, 1, 2, 4]), 2, boards=boards)
    if rng.random() < 0.5:
        pools = replace(pools, card_free_bytes=tuple(rng.choices([16 * GIB, 9 * GIB], k=size)))
    cases = []
    for n in range(rng.randint(1, 30)):
        cases.append(drawn_case(rng, f"c{n}", [each.id for each in cases], pools))
    stub = rng.randrange(len(cases))
    cases[stub] = replace(cases[stub], build=STEP)
    estimates = {each.id: rng.choice([0, 1, 5, 30]) for each in cases}
    run_order = rng.choice([None, rng.sample(range(len(cases)), len(cases))])
    needs = {each.id: rng.choice([0, 1, 1, 4, 8, 15.5]) for each in cases}
    dispatcher = opened(
        cases,
        pools,
        estimates,
        run_order,
        needs,
        take_locks=lambda _: rng.random() < 0.8,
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
                assert slot == NO_SLOT or set(queue.cards_of(number)) <= set(queue.standing.healthy)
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
        elif events and events[0][2] == stub:
            now = heappop(events)[0]
            added = [
                drawn_case(rng, f"d{n}", [c.id for c in cases[:stub]], pools) for n in range(3)
            ]
            added = [each for each in added if each.cards <= len(queue.standing.healthy)]
            end(stub, True, dispatcher.extend(stub, added, {}))
            cases += added
        elif not events:
            assert queue.stranded, "deadlock"
            assert all(
                cases[number].cards > len(queue.standing.healthy) for number in queue.stranded
            )
            break
        else:
            now, _, number = heappop(events)
            running.discard(number)
            passed = rng.random() < 0.9
            if dispatcher.stage_ended(number, passed):
                if not passed and number not in retried and rng.random() < 0.5:
                    retried.add(number)
                    avoid, how = {rng.randrange(pools.cards)}, rng.random()
                    if how < 0.5 or not cases[number].cards:
                        dispatcher.restart(number, avoid)
                    elif how < 0.75:
                        dispatcher.restart_alone(number, avoid)
                    else:
                        dispatcher.restart_on_empty_cards(number)
                else:
                    end(number, passed, dispatcher.case_ended(number, passed))
            if rng.random() < 0.1:
                closed.add(slot := rng.randrange(pools.cards * pools.slots))
                queue.close(slot)
            if rng.random() < 0.005:
                dispatcher.quarantine(rng.randrange(pools.cards))
    assert queue.stranded or sorted(results) == list(range(len(cases)))
    assert all(own == sorted(own) for own in turns.values())
