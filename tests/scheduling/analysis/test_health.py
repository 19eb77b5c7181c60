"""Small schedules worked out on paper, then what holds for any plan."""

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
from npuflow.scheduling.analysis.run_conditions import Cause
from npuflow.scheduling.analysis.timeline_index import Pool
from npuflow.scheduling.simulator import simulate
from npuflow.scheduling.workload import Batch, Estimate, Plan, Pools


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
    spans = health.course.timeline.spans
    return [(spans[index].case, spans[index].stage, wait) for index, wait in health.critical_path]


def test_one_worker_and_one_card_give_the_figures_on_paper():
    # build  aa bbbb
    # card     aaa bb
    # verify      a  b
    health = health_of([case("a", 2, 3, 1), case("b", 4, 2, 2)], Pools(jobs=1, cards=1))
    assert health.makespan_s == 10
    assert (health.cards[0].busy_s, health.cards[0].utilization) == (5, 0.5)
    assert {pool: use.utilization for pool, use in health.pools.items()} == {
        Pool.CARDS: 0.5,
        Pool.BUILD: 0.6,
        Pool.VERIFY: 0.3,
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
    assert health.memory[Pool.BUILD] == MemoryUse(150, 54, 100, 0)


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
        return simulate(workload, pools, plan)

    monkeypatch.setattr("npuflow.scheduling.analysis.advice.simulate", counting)
    monkeypatch.setattr("npuflow.scheduling.analysis.advice.WORK_LIMIT", 100)
    advice_for(random_cases(30, seed=1), Pools(2, 4))
    assert 30 < sum(sizes) <= 100


@given(st.integers(1, 25), st.integers(0, 10**6), st.tuples(*[st.integers(1, 3)] * 3))
def test_a_plan_accounts_for_all_its_time_and_has_no_hand_off(size, seed, widths):
    health = health_of(random_cases(size, seed), Pools(*widths))
    for card in health.cards:
        assert card.busy_s + sum(card.idle_s.values()) == pytest.approx(health.makespan_s)
        assert card.idle_s[Cause.HAND_OFF] == 0
    assert all(use.utilization <= 1 + 1e-9 for use in health.pools.values())
    assert health.bound.seconds <= health.makespan_s * (1 + 1e-9)
    spans = [health.course.timeline.spans[link.span] for link in health.critical_path]
    assert [0, *(span.end_s for span in spans)] == [
        *(span.start_s for span in spans),
        health.makespan_s,
    ]
