from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npuflow.scheduling.dispatcher import Dispatcher
from npuflow.scheduling.simulator import simulate
from npuflow.scheduling.workload import BUILD, NO_SLOT, RUN, VERIFY, Estimate, Plan, Pools, Workload
from npuflow.suites.case import Case, Step

STEP = (Step("step", "true"),)


def case(name, stages="brv", **keys):
    steps = {stage: STEP for stage in ("build", "run", "verify") if stage[0] in stages}
    return Case(name, Path(), **steps, **keys)


def timeline(cases, pools, seconds=None):
    """(start, end, slot) by case and stage. A stage takes 1 s unless `seconds` says otherwise."""
    estimates = {c.id: Estimate(*(seconds or {}).get(c.id, (1, 1, 1))) for c in cases}
    spans = simulate(Workload.of(cases, estimates), pools, Plan(range(len(cases)))).spans
    return {(cases[s.case].id, s.stage): (s.start_s, s.end_s, s.slot) for s in spans}


def test_a_case_that_waits_for_its_prerequisite_holds_no_worker():
    at = timeline([case("lib"), case("user", needs=("lib",)), case("other")], Pools(1, 1))
    assert at["other", BUILD][0] == 1
    assert at["user", BUILD][0] == 3


def test_after_holds_the_run_back_but_not_the_build():
    at = timeline([case("first"), case("second", after=("first",))], Pools(2, 2))
    assert (at["second", BUILD][0], at["second", RUN][0]) == (0, 3)


def test_a_free_card_takes_the_run_that_a_group_cannot():
    cases = [case("a", group="g"), case("b", group="g"), case("c")]
    at = timeline(cases, Pools(3, 2), {"a": (1, 5, 0)})
    assert (at["c", RUN][0], at["b", RUN][0]) == (1, 6)
    assert at["a", RUN][2] == at["b", RUN][2] != at["c", RUN][2]


def test_a_card_that_a_group_waits_for_is_the_last_to_take_other_runs():
    cases = [case("a", group="g"), case("x"), case("b", group="g")]
    at = timeline(cases, Pools(3, 2), {"a": (1, 1, 0), "x": (3, 9, 0), "b": (3, 1, 0)})
    assert at["b", RUN][0] == at["x", RUN][0] == 3


def test_a_build_larger_than_the_budget_runs_alone_and_is_not_overtaken():
    cases = [case(name, "b", memory_bytes=size) for name, size in (("a", 4), ("big", 20), ("c", 4))]
    at = timeline(cases, Pools(3, 0, memory_bytes=10))
    assert [at[name, BUILD][0] for name in ("a", "big", "c")] == [0, 1, 2]


def test_a_failure_skips_what_needs_it_and_releases_what_follows_it():
    cases = [
        case("a", "b"),
        case("b", needs=("a",)),
        case("c", needs=("b",)),
        case("d", "v", after=("c",)),
    ]
    dispatcher = Dispatcher(Workload.of(cases, {}), Pools(1, 1), Plan(range(4)))
    assert dispatcher.starts() == [(0, BUILD, NO_SLOT)]
    assert dispatcher.stage_ended(0, passed=False)
    assert dispatcher.starts() == []
    assert dispatcher.case_ended(0, passed=False) == [(1, 0), (2, 1)]
    assert dispatcher.starts() == [(3, VERIFY, NO_SLOT)]


@st.composite
def suites(draw):
    names = draw(st.permutations([f"c{n}" for n in range(draw(st.integers(1, 9)))]))
    cases = []
    for index, name in enumerate(names):
        earlier = st.lists(st.sampled_from(names[:index]), max_size=2) if index else st.just([])
        cases.append(
            case(
                name,
                draw(st.sampled_from(["brv", "brv", "brv", "b", "r", "v", "br", "bv", "rv"])),
                needs=tuple(draw(earlier)),
                after=tuple(draw(earlier)),
                group=draw(st.sampled_from([None, None, "g", "h"])),
                cards=draw(st.sampled_from([1, 1, 1, 0])),
                memory_bytes=draw(st.integers(0, 12)),
            )
        )
    small = st.integers(1, 3)
    pools = Pools(
        draw(small),
        draw(small),
        draw(st.integers(1, 2)),
        draw(small),
        draw(st.sampled_from([None, 10])),
    )
    order = st.permutations(range(len(cases)))
    plan = Plan(draw(order), draw(st.none() | order), draw(st.none() | order))
    return Workload.of(sorted(cases, key=lambda c: c.name), {}), pools, plan


@pytest.mark.slow
@settings(max_examples=400)
@given(suites(), st.randoms(use_true_random=True))
def test_any_suite_ends_within_the_rules_whatever_fails_in_whatever_order(suite, random):
    workload, pools, plan = suite
    dispatcher = Dispatcher(workload, pools, plan)
    closed = set(range(pools.cards * pools.slots))
    running, results, stages_run, group_cards = {}, {}, {}, {}
    retried = set()

    def give_result(number, passed):
        assert number not in results
        results[number] = passed

    while dispatcher.unfinished:
        for number, stage, slot in dispatcher.starts():
            assert number not in running and number not in results
            assert all(results.get(other) for other in workload.needs[number])
            assert stage == BUILD or all(other in results for other in workload.after[number])
            assert (slot != NO_SLOT) == (stage == RUN and workload.uses_card[number])
            assert slot not in closed
            if slot != NO_SLOT and (group := workload.groups[number]):
                assert group_cards.setdefault(group, slot // pools.slots) == slot // pools.slots
            running[number] = (stage, slot)
            stages_run.setdefault(number, []).append(stage)
        dispatcher.validate()
        for (stage, slot), count in Counter(running.values()).items():
            assert count <= (
                1 if slot != NO_SLOT else pools.cpu_slots if stage == RUN else pools.jobs
            )
        building = [workload.memory_bytes[n] for n, (stage, _) in running.items() if stage == BUILD]
        assert len(building) < 2 or sum(building) <= (pools.memory_bytes or sum(building))

        # Other flows take slots away, and we get them back only by asking.
        wanted = [slot for slot in sorted(closed) if dispatcher.cards.has_run_for(slot)]
        assert running or wanted, "deadlock"
        if wanted and (not running or random.random() < 0.5):
            closed.remove(slot := random.choice(wanted))
            dispatcher.cards.open(slot)
            continue
        number = random.choice(sorted(running))
        _, slot = running.pop(number)
        passed = random.random() < 0.85
        parked = dispatcher.stage_ended(number, passed)
        if slot != NO_SLOT and random.random() < 0.3:
            closed.add(slot)
            dispatcher.cards.close(slot)
        if parked and not passed and number not in retried and random.random() < 0.3:
            retried.add(number)
            del stages_run[number]
            dispatcher.restart(number, {random.randrange(pools.cards)})
        elif parked:
            give_result(number, passed)
            for skipped, prerequisite in dispatcher.case_ended(number, passed):
                assert prerequisite in workload.needs[skipped] and not results[prerequisite]
                give_result(skipped, False)

    assert not running
    assert sorted(results) == list(range(len(workload)))
    for number, passed in results.items():
        blocked = not all(results[other] for other in workload.needs[number])
        assert (number in stages_run) != blocked
        if passed:
            assert stages_run[number] == [s for s in range(3) if workload.has_stage[number][s]]
