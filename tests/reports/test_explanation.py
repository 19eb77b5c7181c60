"""The figures of real runs, with their hand-offs, failures, outages and kills."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from staged_runs import STARTED_AT, StagedRun, bad_night, planned, play, random_cases, tiny_tests

from npuflow.records import events as ev
from npuflow.records.events import SlotState
from npuflow.records.outcomes import Ending, Outcome, StepResult
from npuflow.reports.explanation import explain, summary_lines
from npuflow.reports.plan_comparison import planned_health
from npuflow.reports.writer import write_reports
from npuflow.scheduling.analysis.run_conditions import Cause, Loss
from npuflow.scheduling.workload import Estimate


def slot(at_s, state, card="0"):
    return ev.SlotChanged(at_s=at_s, card=card, slot=0, state=state)


def idle(explanation, slot):
    return [stretch[1:] for stretch in explanation.health.idle[slot]]


def test_waiting_for_another_flow_is_told_apart_from_builds_and_hand_offs(tmp_path):
    run = StagedRun(tmp_path, [planned("a")])
    run.stage("a", "build", 0, 2).stage("a", "run", 8, 9, card="0").stage("a", "verify", 9, 10)
    run.add(slot(2, SlotState.QUEUED), slot(7, SlotState.STARTING), slot(7.5, SlotState.HELD))
    explanation = explain(run.ended("a", 10).finish(at_s=12).record())
    assert idle(explanation, 0) == [
        (Cause.BUILD, 0, 2),
        (Cause.OTHER_FLOW, 2, 7),
        (Cause.STARTING, 7, 7.5),
        (Cause.HAND_OFF, 7.5, 8),
        (Cause.NOTHING_LEFT, 9, 10),
    ]
    assert summary_lines(explanation)[:2] == [
        "Took 12.0 s: 10.0 s for the cases, 2.0 s to finish. "
        "The minimum for this work is 4.0 s, set by the longest case, a.",
        "Busy: cards 10%, build workers 20%, verify workers 10%. Cards idle: 50% held by another "
        "flow, 20% waiting for a build, 10% nothing left, 5% waiting for Prefect or a health "
        "query, 5% hand-off.",
    ]


def test_a_sick_card_shows_its_timeout_its_probe_and_its_time_in_quarantine(tmp_path):
    run = StagedRun(tmp_path, [planned("a", "r")], cards=("4", "5"))
    run.stage("a", "run", 0, 5, Ending.TIMED_OUT, card="4")
    run.stage("a", "run", 6, 10, card="5", attempt=2).ended("a", 10)
    run.add(slot(5, SlotState.SUSPENDED, "4"), slot(8, SlotState.FREE, "4"))
    run.add(ev.CardQuarantined(at_s=7, card="4", reason="its probe failed", victims=("a",)))
    explanation = explain(run.finish().record())
    sick, healthy = explanation.health.cards
    assert idle(explanation, 0) == [(Cause.SUSPENDED, 5, 7), (Cause.QUARANTINED, 7, 10)]
    assert (sick.busy_s, sick.useful_s, sick.lost_s[Loss.TIMEOUT]) == (5, 0, 5)
    assert healthy.useful_s == 4
    assert "The cards lost 5.0 s to timeouts." in summary_lines(explanation)


def test_a_card_is_busy_only_while_a_command_runs(tmp_path):
    steps = (StepResult("run", "./run", 0, start_s=1, duration_s=2),)
    run = StagedRun(tmp_path, [planned("a", "r")]).stage("a", "run", 0, 3, card="0", steps=steps)
    explanation = explain(run.ended("a", 3).finish().record())
    assert explanation.health.cards[0].busy_s == 2
    assert idle(explanation, 0) == [(Cause.HAND_OFF, 0, 1)]


def test_a_resumed_run_forgets_slot_states_and_may_have_other_cards_and_more_jobs(tmp_path):
    run = StagedRun(tmp_path, [planned("a", "br"), planned("b", "b")])
    run.stage("a", "build", 0, None).add(slot(1, SlotState.QUEUED))
    run.add(ev.RunResumed(at_s=2, resumed_at=STARTED_AT))
    run.stage("a", "build", 2, 6, attempt=2).stage("b", "build", 2, 8).ended("b", 8)
    run.stage("a", "run", 6, 8, attempt=2, card="7").ended("a", 8)
    explanation = explain(run.finish().record())
    assert explanation.run.cards == ["0", "7"]
    assert explanation.health.cards[0].idle_s[Cause.OTHER_FLOW] == 1
    builds = explanation.health.pools["build"]
    assert (builds.width, builds.lost_s[Loss.INTERRUPTED]) == (2, 1)


def test_a_hang_is_priced_by_the_simulator(tmp_path):
    run = StagedRun(tmp_path, [planned("hangs", "r"), planned("b", "r")])
    run.stage("hangs", "run", 0, 120, Ending.TIMED_OUT, card="0")
    run.ended("hangs", 120, Outcome.TIMED_OUT).stage("b", "run", 120, 123, card="0").ended("b", 123)
    lines = summary_lines(explain(run.finish().record()))
    assert "Advice: Fixing the hang in hangs would save 2 min." in lines


@pytest.mark.parametrize(
    ("ending", "advice"),
    [
        (Ending.TIMED_OUT, "Advice: Fixing the hang in a would save 20.0 s."),
        (Ending.PASSED, "Advice: Not having to repeat a would save 10.0 s."),
    ],
)
def test_advice_counts_every_attempt(tmp_path, ending, advice):
    run = StagedRun(tmp_path, [planned("a", "r")])
    run.stage("a", "run", 0, 10, Ending.TIMED_OUT, card="0")
    run.stage("a", "run", 10, 20, ending, card="0", attempt=2).ended("a", 20, Outcome(ending))
    assert advice in summary_lines(explain(run.finish().record()))


def test_a_long_wait_for_prefect_or_prepare_is_the_first_advice(tmp_path):
    run = StagedRun(tmp_path, [planned(name, "r") for name in "ab"], setup_s=20.0, prepare_s=20.0)
    run.add(slot(0, SlotState.STARTING), slot(60, SlotState.HELD)).ran("a", 60, 64).ran("b", 64, 68)
    lines = summary_lines(explain(run.finish().record()))
    assert lines[0].startswith("Took 1 min 28 s: 20.0 s for prepare, 1 min 8 s for the cases.")
    assert [line for line in lines if line.startswith("Advice")] == [
        "Advice: Not having to wait for Prefect or the cards' health queries would save 1 min.",
        "Advice: Not having to wait for the `prepare` commands would save 20.0 s.",
    ]


def test_spare_cards_are_a_figure_and_not_advice(tmp_path):
    run = StagedRun(tmp_path, [planned("a", "r")], cards=tuple("0123")).ran("a", 0, 100)
    explanation = explain(run.finish().record())
    assert "With 2 cards instead of 4, it would take about as long." in summary_lines(explanation)
    assert all(advice.saves_s > 0 for advice in explanation.advice)


def test_wide_and_shared_runs_keep_their_cards_as_busy_as_the_timeline_shows(tmp_path):
    explanation = explain(bad_night(tmp_path).record())
    busy_s = [card.busy_s for card in explanation.health.cards]
    assert busy_s == [lane.busy_s for lane in explanation.lanes[:4]] == [16, 10, 6, 5]


def test_history_shows_new_failures_fixes_and_only_clear_slowdowns(tmp_path):
    usual = Estimate(run_s=2)
    cases = [
        planned("broke", "r", last_status="PASS", usual=usual),
        planned("fixed", "r", last_status="FAIL", usual=usual),
        planned("slow", "r", last_status="PASS", usual=usual),
        planned("tiny", "r", last_status="PASS", usual=Estimate(run_s=0.1)),
    ]
    run = StagedRun(tmp_path, cases)
    run.stage("broke", "run", 0, 9, Ending.FAILED, card="0").ended("broke", 9, Outcome.FAILED)
    for name, start_s, end_s in [("fixed", 9, 11.5), ("slow", 12, 17), ("tiny", 17, 17.5)]:
        run.stage(name, "run", start_s, end_s, card="0").ended(name, end_s)
    assert summary_lines(explain(run.finish().record()))[-3:] == [
        "Newly failing: broke.",
        "Passing again: fixed.",
        "Slower: slow (run 5.0 s, usually 2.0 s).",
    ]


def test_a_run_that_follows_its_plan_gets_the_figures_of_the_plan(tmp_path):
    cases = random_cases(30, seed=3)
    run = StagedRun(tmp_path, cases, cards=("0", "1"), jobs=3, predicted_s=1.0)
    plan = planned_health(explain(run.record()))
    for case, stage, card, start_s, end_s, *_ in plan.indexed.timeline.spans:
        name, on = cases[case].name, None if card < 0 else str(card)
        run.stage(name, ("build", "run", "verify")[stage], start_s, end_s, card=on)
    for case, ended_s in zip(cases, plan.indexed.ended_s, strict=True):
        run.ended(case.name, ended_s)
    actual = explain(run.finish().record()).health
    assert actual.bound.seconds == pytest.approx(plan.bound.seconds)
    for ours, planned_card in zip(actual.cards, plan.cards, strict=True):
        assert ours.idle_s == pytest.approx(planned_card.idle_s)


@pytest.mark.slow
@given(
    size=st.integers(1, 20),
    seed=st.integers(0, 10**6),
    widths=st.tuples(*[st.integers(1, 3)] * 3),
    killed_at_s=st.none() | st.floats(0, 60),
    states=st.lists(st.tuples(st.floats(0, 60), st.sampled_from(SlotState)), max_size=4),
)
def test_every_run_adds_up(size, seed, widths, killed_at_s, states):
    jobs, cards, slots = widths
    run = StagedRun(None, random_cases(size, seed), cards="012"[:cards], jobs=jobs, slots=slots)
    play(run, seed, failing=0.2).add(*(slot(at_s, state) for at_s, state in states))
    explanation = explain(run.record() if killed_at_s is None else run.record(killed_at_s))
    health = explanation.health
    assert explanation.run.pools == run.start.pools
    for card in health.cards:
        assert card.busy_s + sum(card.idle_s.values()) == pytest.approx(health.makespan_s)
    for use in health.pools.values():
        assert sum(use.lost_s.values()) <= use.busy_s + 1e-9 <= health.makespan_s + 2e-9
    assert health.bound.seconds <= health.makespan_s + 1e-9
    assert all(advice.saves_s < health.makespan_s for advice in explanation.advice)


def test_a_run_without_cards_is_explained_by_its_cpu_pools(tmp_path):
    cases = [replace(case, cards=0) for case in random_cases(12, seed=1)]
    explanation = explain(play(StagedRun(tmp_path, cases, cards=()), seed=1).record())
    assert "CPU run slots" in summary_lines(explanation)[1]
    assert "card" not in " ".join(summary_lines(explanation)).lower()


def test_starting_a_worker_and_checking_a_failure_are_not_hand_offs(tmp_path):
    def facts(start_s, worker_start_s):
        step = StepResult("pytest", "a", 1, start_s, duration_s=1)
        return {"card": "0", "steps": (step,), "worker_start_s": worker_start_s}

    run = StagedRun(tmp_path, [planned("a", "r"), planned("b", "r")]).ran("b", 10, 11)
    run.stage("a", "run", 0, 5, Ending.FAILED, inconclusive=True, **facts(3, 2))
    run.stage("a", "run", 6, 9, attempt=2, **facts(8, 2)).ended("a", 9)
    assert idle(explain(run.finish().record()), 0) == [
        (Cause.HAND_OFF, 0, 1),
        (Cause.WORKER_START, 1, 3),
        (Cause.CHECKING, 4, 5),
        (Cause.HAND_OFF, 5, 6),
        (Cause.CHECKING, 6, 8),
        (Cause.CHECKING, 9, 10),
    ]


def test_the_total_of_a_run_that_has_just_ended_runs_until_its_reports(tmp_path, monkeypatch):
    record = StagedRun(tmp_path, [planned("a", "r")], setup_s=1.0).ran("a", 0, 4).finish().record()
    monkeypatch.setattr("time.time", lambda: STARTED_AT.timestamp() + 7)
    assert write_reports(record).total_s == 5
    took = "Took 8.0 s: 1.0 s to start, 4.0 s for the cases, 3.0 s to finish."
    assert summary_lines(write_reports(record, has_just_ended=True))[0].startswith(took)
    assert took in (tmp_path / "summary.md").read_text()


@pytest.mark.parametrize("cards", [("0", "1"), ()])
def test_bundles_of_short_runs_keep_every_sum_and_every_failure_in_sight(monkeypatch, cards):
    record = tiny_tests(None, 2000, failing_every=701, cards=cards, slots=2)
    apart = explain(record)
    monkeypatch.setattr("npuflow.reports.observation.MOST_APART", 100)
    monkeypatch.setattr("npuflow.reports.bundles._LEAST_IN_A_LANE", 1)
    monkeypatch.setattr("npuflow.reports.bundles._BUNDLES", 40)
    joined = explain(record)
    run, (use,), (whole,) = joined.run, joined.health.pools.values(), apart.health.pools.values()
    assert len(run.cases) < 100 and sum(map(run.size, range(len(run.cases)))) == 2000
    assert (use.width, use.busy_s) == (whole.width, pytest.approx(whole.busy_s))
    assert use.idle_s == pytest.approx(whole.idle_s, abs=1e-4)
    failed = [bar.case for lane in joined.lanes for bar in lane.bars if bar.look == "failed"]
    assert sorted(run.names(failed)) == sorted(case.case.id for case in record.failures)
