"""Small schedules worked out on paper, then what holds for any plan."""

from dataclasses import replace
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from staged_runs import StagedRun, planned, random_cases

from npuflow.reports.observation import observe
from npuflow.scheduling.analysis.advice import Change, advise
from npuflow.scheduling.analysis.critical_path import Wait
from npuflow.scheduling.analysis.graph_shape import Fan, Shape, graph_shape
from npuflow.scheduling.analysis.health import assess
from npuflow.scheduling.analysis.memory_use import MemoryUse
from npuflow.scheduling.analysis.run_conditions import Cause, Circumstances, Loss, Stretch
from npuflow.scheduling.analysis.timeline_index import PoolKind
from npuflow.scheduling.simulator import makespan, simulate
from npuflow.scheduling.timeline import Span, Timeline
from npuflow.scheduling.workload import RUN, Batch, Estimate, Plan, Pools


def case(name, build_s=0, run_s=0, verify_s=0, memory=0, **fields):
    times = zip("brv", (build_s, run_s, verify_s), strict=True)
    stages = "".join(letter for letter, seconds in times if seconds)
    return planned(name, stages, estimate=Estimate(build_s, run_s, verify_s, memory), **fields)


def workload_of(cases):
    return observe(StagedRun(None, cases).record()).workload


def health_of(cases, pools):
    workload = workload_of(cases)
    return assess(workload, pools, simulate(workload, pools, Plan(range(len(cases)))))


def advice_for(cases, pools, **options):
    found = advise(health_of(cases, pools), pools, Plan(range(len(cases))), {}, **options)
    return {item.change: item for item in found}


def idle(health, slot):
    return [(cause, start_s, end_s) for _, cause, start_s, end_s in health.idle[slot]]


def path(health):
    spans = health.indexed.timeline.spans
    return [(spans[index].case, spans[index].stage, wait) for index, wait in health.critical_path]


def test_one_worker_and_one_card_give_the_figures_on_paper():
    # build  aa bbbb
    # card     aaa bb
    # verify      a  b
    health = health_of([case("a", 2, 3, 1), case("b", 4, 2, 2)], Pools(jobs=1, cards=1))
    assert health.makespan_s == 10
    assert (health.cards[0].busy_s, health.cards[0].utilization) == (5, 0.5)
    assert {pool: use.utilization for pool, use in health.pools.items()} == {
        PoolKind.CARDS: 0.5,
        PoolKind.BUILD: 0.6,
        PoolKind.VERIFY: 0.3,
    }
    assert idle(health, 0) == [
        (Cause.BUILD, 0, 2),
        (Cause.BUILD, 5, 6),
        (Cause.NOTHING_LEFT, 8, 10),
    ]
    assert (health.bound.seconds, health.bound.resource) == (10, "build")
    assert path(health) == [
        (0, 0, Wait.NOTHING),
        (1, 0, Wait.WORKER),
        (1, 1, Wait.OWN_STAGE),
        (1, 2, Wait.OWN_STAGE),
    ]


def test_a_card_waits_for_the_prerequisite_and_then_for_the_build():
    health = health_of([case("lib", 5), case("user", 2, 1, needs=("lib",))], Pools(2, 1))
    assert idle(health, 0) == [(Cause.PREREQUISITE, 0, 5), (Cause.BUILD, 5, 7)]
    assert (health.bound.seconds, health.bound.chain) == (8, (0, 1))
    assert path(health)[1] == (1, 0, Wait.PREREQUISITE)


def test_a_build_that_ends_before_its_after_edge_fires_is_not_blamed():
    health = health_of([case("slow", 6), case("next", 2, 1, after=("slow",))], Pools(2, 1))
    assert idle(health, 0) == [(Cause.PREREQUISITE, 0, 6)]


def test_the_builds_of_a_group_keep_only_its_own_card_waiting():
    cases = [case("a", 0, 1, group="g"), case("b", 5, 1, group="g")]
    health = health_of(cases, Pools(jobs=1, cards=2))
    assert idle(health, 0) == [(Cause.BUILD, 1, 5)]
    assert idle(health, 1) == [(Cause.NOTHING_LEFT, 0, 6)]


def test_the_time_of_a_card_with_slots_is_divided_by_their_number():
    health = health_of([case("a", 0, 4), case("b", 0, 2)], Pools(jobs=1, cards=1, slots=2))
    card = health.cards[0]
    assert (card.busy_s, card.utilization, card.idle_s[Cause.NOTHING_LEFT]) == (3, 0.75, 1)


def test_memory_is_weighted_by_time_up_to_the_end_of_the_schedule():
    cases = [case("a", 2, memory=100), case("b", 4, 6, memory=50), case("c", 2, memory=70)]
    health = health_of(cases, Pools(jobs=2, cards=1))
    # a and b hold 150 for 2 s, then b and c hold 120 for 2 s, of 10 s.
    assert health.memory[PoolKind.BUILD] == MemoryUse(150, 54, 100, 0)


def test_a_build_held_back_by_the_budget_waited_for_memory():
    cases = [case("a", 20, memory=80), case("b", 30, memory=80)]
    pools = Pools(jobs=2, cards=1, memory_bytes=100)
    assert path(health_of(cases, pools)) == [(0, 0, Wait.NOTHING), (1, 0, Wait.MEMORY)]
    assert advice_for(cases, pools)[Change.MEMORY].saves_s == 20


def test_the_shape_names_every_case_with_the_largest_fan():
    cases = [
        case("a", 1, 1),
        case("b", 1, 1, needs=("a",), after=("a",)),
        case("c", 1, 1, needs=("a",)),
        case("d", 1, 1, needs=("b",), after=("c",)),
        case("e", 1, 1, needs=("b", "c")),
    ]
    shape = graph_shape(workload_of(cases), [Batch((3, 4), True, "PACKING")])
    assert shape == Shape(5, 6, 8, 3, fan_in=Fan(2, (3, 4)), fan_out=Fan(2, (0, 1, 2)))


def test_a_suite_short_of_builders_is_advised_more_jobs_and_fewer_cards():
    advice = advice_for([case(f"c{n}", 10, 1) for n in range(12)], Pools(jobs=2, cards=4))
    jobs = advice[Change.JOBS]
    assert (jobs.old, jobs.new, jobs.saves_s) == (2, 3, 20)
    assert advice[Change.FEWER_CARDS].new == 2
    assert Change.CARDS not in advice


def test_a_suite_short_of_cards_is_advised_more_cards_and_no_more_jobs():
    advice = advice_for([case(f"c{n}", 1, 10) for n in range(8)], Pools(jobs=4, cards=1))
    assert (advice[Change.CARDS].new, advice[Change.CARDS].saves_s) == (2, 40)
    assert not advice.keys() & {Change.JOBS, Change.FEWER_CARDS}


def test_a_bad_order_is_pointed_out_unless_it_was_planned():
    cases = [case("slow build", 10, 1), case("slow run", 1, 10)]
    assert advice_for(cases, Pools(1, 1))[Change.ORDER].saves_s == 9
    assert Change.ORDER not in advice_for(cases, Pools(1, 1), may_reorder=False)


def test_a_group_that_leaves_a_card_idle_is_pointed_out():
    cases = [case(name, 0, 10, group="g") for name in "ab"]
    assert advice_for(cases, Pools(1, 2))[Change.GROUPS].saves_s == 10


def test_the_simulations_for_advice_are_bounded_by_work(monkeypatch):
    sizes = []

    def counting(workload, pools, plan):
        sizes.append(len(workload))
        return makespan(workload, pools, plan)

    monkeypatch.setattr("npuflow.scheduling.analysis.advice.makespan", counting)
    monkeypatch.setattr("npuflow.scheduling.analysis.advice.WORK_LIMIT", 100)
    advice_for(random_cases(30, seed=1), Pools(2, 4))
    assert 30 < sum(sizes) <= 100


def test_a_wide_run_counts_on_each_card_and_the_wait_for_them_is_gathering():
    health = health_of([case("a", 0, 4), case("wide", 0, 2, cards=2), case("b", 0, 5)], Pools(1, 2))
    assert [card.busy_s for card in health.cards] == [11, 2]
    assert idle(health, 1) == [(Cause.GATHERING, 0, 4), (Cause.NOTHING_LEFT, 6, 11)]
    assert path(health) == [(0, 1, Wait.NOTHING), (1, 1, Wait.CARD), (2, 1, Wait.CARD)]


def test_a_shared_card_is_busy_by_the_shares_in_use():
    health = health_of([case("a", 0, 4, cards=0.5), case("b", 0, 2, cards=0.25)], Pools(1, 1))
    assert (health.cards[0].busy_s, health.cards[0].idle_s[Cause.UNUSED_SHARE]) == (2.5, 1.5)


@pytest.mark.parametrize(
    ("fields", "cause"), [({"locks": ("port",)}, Cause.LOCK), ({"sequence": "f"}, Cause.SEQUENCE)]
)
def test_runs_that_take_turns_set_the_bound_and_are_blamed_for_an_idle_card(fields, cause):
    health = health_of([case(name, 0, 3, **fields) for name in "ab"], Pools(1, 2))
    assert (health.bound.resource, health.bound.seconds) == (cause.value, 6)
    assert health.pools[PoolKind.CARDS].idle_s[cause] == 1.5


@pytest.mark.parametrize("work_limit", [50_000, 1])
def test_a_long_file_is_advised_to_be_split(monkeypatch, work_limit):
    monkeypatch.setattr("npuflow.scheduling.analysis.advice.WORK_LIMIT", work_limit)
    cases = [case(f"t{n}", 0, 1, sequence="f") for n in range(20)]
    assert advice_for(cases, Pools(1, 2))[Change.SPLIT_FILES].saves_s == 10
    assert Change.SPLIT_FILES not in advice_for(cases, Pools(1, 1))


def test_fewer_cards_than_the_widest_case_needs_are_never_advised():
    assert Change.FEWER_CARDS not in advice_for([case("a", 0, 60, cards=7)], Pools(1, 8))


def advice_after(spans, losses=None, outages=(), **options):
    """For a run of 1 s cases on two cards that went as `spans` say."""
    workload, pools = workload_of([case(f"c{n}", 0, 1) for n in range(len(spans))]), Pools(1, 2)
    timeline = Timeline(spans, max(span.end_s for span in spans))
    health = assess(workload, pools, timeline, Circumstances(outages, losses or {}))
    return advise(health, pools, Plan(range(len(spans))), losses or {}, **options)


@pytest.mark.parametrize("work_limit", [50_000, 1])
def test_one_hang_is_the_first_advice_however_large_the_suite(monkeypatch, work_limit):
    monkeypatch.setattr("npuflow.scheduling.analysis.advice.WORK_LIMIT", work_limit)
    hang = Span(0, RUN, 0, 0, 120)
    advice = advice_after(
        [hang, *(Span(n, RUN, 1, n - 1, n) for n in range(1, 9))], {hang: Loss.TIMEOUT}
    )
    assert (advice[0].change, advice[0].spans) == (Change.TIMEOUTS, [hang])
    assert advice[0].saves_s >= 112 and all(item.saves_s > 0 for item in advice)


@pytest.mark.parametrize("cause", [Cause.STARTING, Cause.OTHER_FLOW])
def test_a_long_wait_for_the_cards_is_the_first_advice(cause):
    spans = [Span(n, RUN, n % 2, 30 + n // 2, 31 + n // 2) for n in range(8)]
    first = advice_after(spans, outages=[Stretch(slot, cause, 0, 30) for slot in (0, 1)])[0]
    assert (first.change.value, first.saves_s) == (cause.value, 30)


def test_a_long_set_up_is_named_and_a_short_one_is_not():
    spans = [Span(n, RUN, n % 2, n // 2, 1 + n // 2) for n in range(8)]
    advice = advice_after(spans, setup_s=50, prepare_s=20)
    assert [(a.change, a.saves_s) for a in advice[:2]] == [(Change.SETUP, 30), (Change.PREPARE, 20)]
    assert Change.SETUP not in {item.change for item in advice_after(spans, setup_s=1)}


@given(
    st.integers(1, 25), st.integers(0, 10**6), st.tuples(*[st.integers(1, 3)] * 3), st.booleans()
)
def test_a_plan_accounts_for_all_its_time_and_has_no_hand_off(size, seed, widths, mixed):
    cases, rng = random_cases(size, seed), Random(seed)
    if mixed:
        sizes, locks = [0, 0.25, 0.5, 1, 1, widths[1]], [(), (), (), ("port",)]
        cases = [replace(c, cards=rng.choice(sizes), locks=rng.choice(locks)) for c in cases]
    health = health_of(cases, Pools(*widths))
    for card in health.cards:
        assert card.busy_s + sum(card.idle_s.values()) == pytest.approx(health.makespan_s)
        assert card.idle_s[Cause.HAND_OFF] == 0
    assert all(use.utilization <= 1 + 1e-9 for use in health.pools.values())
    assert health.bound.seconds <= health.makespan_s * (1 + 1e-9)
    spans = [health.indexed.timeline.spans[link.span] for link in health.critical_path]
    assert [0, *(span.end_s for span in spans)] == [
        *(span.start_s for span in spans),
        health.makespan_s,
    ]
