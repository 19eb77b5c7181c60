"""Each reason for which a failure is forgiven, and that there is no other."""

import pytest
from dispatching import STEP
from pretend_night import FAIL, HANG, PASS, SKIP, Night, case, ended, finds, suite

from npuflow.records.outcomes import Doubt, Outcome
from npuflow.runner.retries.policy import FailedAttempt
from npuflow.scheduling.workload import BUILD

NOISY = {"ending": FAIL, "doubt": Doubt.NOISY_METRIC}
EARLY = {"ending": FAIL, "doubt": Doubt.EARLY_START}
VICTIM = {"ending": FAIL, "doubt": Doubt.DAMAGED_PROCESS, "culprit": 0}
XFAIL = {"ending": SKIP, "outcome": Outcome.XFAILED}


def attempts(*scripts):
    """Each of the first cases goes through its script. All else passes."""

    def behave(number, stage, card, attempt):
        return scripts[number][attempt - 1] if number < len(scripts) else PASS

    return behave


@pytest.mark.parametrize(
    ("script", "retries", "outcome"),
    [
        ([FAIL], 0, "failed"),
        ([FAIL, PASS], 1, "passed"),
        ([FAIL, HANG], 1, "timed_out"),
        ([NOISY, PASS], 0, "passed"),
        ([NOISY, NOISY], 0, "failed"),
        ([NOISY, NOISY, PASS], 1, "passed"),
        ([EARLY, PASS], 0, "passed"),
        ([EARLY, FAIL], 0, "failed"),
        ([EARLY | {"ending": SKIP}, SKIP], 0, "skipped"),
        ([NOISY, SKIP], 0, "failed"),
        ([EARLY, SKIP], 0, "failed"),
        ([FAIL, SKIP], 1, "failed"),
        ([FAIL, XFAIL], 1, "failed"),
        ([FAIL, SKIP, PASS], 2, "passed"),
        ([{"ending": FAIL, "outcome": Outcome.FAILED}], 2, "failed"),
    ],
)
@pytest.mark.parametrize("probe", [None, finds()])
def test_the_attempts_of_one_case_add_up(script, retries, outcome, probe):
    night = Night(suite(1), attempts(script), cards=1, probe=probe, retries=retries)
    assert (night.outcomes[0], night.attempts[0]) == (outcome, len(script))


def test_only_an_accepted_doubt_is_journalled_as_inconclusive():
    night = Night(suite(1), attempts([NOISY, NOISY]), cards=1)
    assert [event.inconclusive for event in night.journal[0]] == [True, False]


@pytest.mark.parametrize("size", [1, 30])
@pytest.mark.parametrize("probe", [None, finds()])
def test_a_hang_that_passes_on_another_card_stays_a_failure(size, probe):
    night = Night(suite(size), attempts([HANG, PASS]), probe=probe)
    assert (night.outcomes[0], night.attempts[0], night.quarantined) == ("timed_out", 2, {})


def test_a_pass_that_does_not_count_lets_no_dependent_run():
    night = Night([case(0), case(1, needs=("0",))], attempts([HANG, PASS]))
    assert night.results == {0: FAIL, 1: "blocked"}


def test_a_pass_during_a_trial_that_acquits_the_card_forgives_nothing():
    night = Night(suite(12), lambda n, s, card, attempt: PASS if card or attempt > 1 else FAIL, 2)
    assert not night.quarantined and night.failed == set(night.failures)
    assert max(night.attempts.values()) == 2


@pytest.mark.parametrize(
    ("culprit", "victim", "retries", "outcome"),
    [
        ([FAIL], [VICTIM, PASS], 0, "passed"),
        ([FAIL], [VICTIM, FAIL], 0, "failed"),
        ([FAIL], [VICTIM, VICTIM], 0, "failed"),
        ([FAIL], [VICTIM, SKIP], 0, "failed"),
        ([XFAIL], [VICTIM], 0, "failed"),
        ([NOISY, PASS], [VICTIM], 0, "failed"),
        ([EARLY, PASS], [VICTIM, PASS], 0, "failed"),
        ([EARLY, PASS], [VICTIM, PASS], 1, "flaky"),
        ([EARLY, FAIL], [VICTIM, PASS], 0, "passed"),
    ],
)
@pytest.mark.parametrize("probe", [None, finds()])
def test_a_victim_is_forgiven_only_if_its_culprit_fails(culprit, victim, retries, outcome, probe):
    cases = [case(0, sequence="file"), case(1, sequence="file", retries=retries)]
    if culprit[0] is NOISY:
        cases[1] = case(1, after=("0",))
    cards = 1
    if culprit[0] is EARLY:  # its second attempt ends only after the victim's first
        cases, cards = [case(0), case(1, retries=retries)], 2
    night = Night(cases, attempts(culprit, victim), cards=cards, probe=probe)
    assert (night.outcomes[1], night.attempts[1]) == (outcome, len(victim))


@pytest.mark.parametrize("script", [[VICTIM, PASS], [FAIL, PASS]])
def test_a_second_attempt_in_a_sequence_comes_next_on_the_same_card(script):
    cases = [case(0, sequence="file"), *(case(n, sequence="file", retries=1) for n in (1, 2))]
    night = Night(cases, attempts([FAIL], script))
    assert list(night.results) == [0, 1, 2] and night.runs[1] == night.runs[2] * 2


def test_two_cases_that_blame_each_other_do_not_both_pass():
    night = Night(suite(2), attempts([VICTIM | {"culprit": 1}, PASS], [VICTIM, PASS]))
    assert len(night.results) == 2 and night.failed


def test_skips_on_a_dead_card_run_again_on_a_healthy_one():
    night = Night(suite(20), lambda n, s, card, a: SKIP if card == 1 else PASS, probe=finds(1))
    assert set(night.results.values()) == {PASS} and list(night.quarantined) == [1]


def test_hundreds_of_true_skips_cost_no_run_and_few_probes():
    night = Night(suite(500, retries=1), lambda *_: SKIP, cards=2, probe=finds())
    assert set(night.results.values()) == {SKIP} and night.attempts.total() == 500
    assert len(night.probes) <= 18


@pytest.mark.parametrize(("cards", "result", "runs"), [(3, FAIL, 2), (1, SKIP, 1)])
def test_a_skip_for_want_of_cards_is_final_only_if_the_run_lacks_them(cards, result, runs):
    narrow = {"ending": SKIP, "doubt": Doubt.TOO_FEW_CARDS, "cards_wanted": 2}
    night = Night(suite(9, sequence="file"), attempts([narrow, FAIL]), cards)
    assert (night.results[0], night.attempts[0]) == (result, runs)
    assert len(night.dispatcher.cards.cards_of(0)) == runs


def test_a_widened_case_makes_do_with_the_cards_that_stay_healthy():
    def behave(number, stage, card, attempt):
        if (number, attempt) == (0, 1):
            return {"ending": SKIP, "doubt": Doubt.TOO_FEW_CARDS, "cards_wanted": 3}
        return FAIL if card == 2 else PASS

    night = Night(suite(9), behave, probe=finds(2))
    assert night.results[0] == PASS and night.dispatcher.cards.cards_of(0) == (0, 1)


@pytest.mark.parametrize(("retries", "result"), [(0, FAIL), (1, PASS)])
def test_a_resume_forgets_no_failure(retries, result):
    earlier = {0: [FailedAttempt(ended(FAIL))]}
    assert Night(suite(1), attempts([PASS]), earlier=earlier, retries=retries).results[0] == result


@pytest.mark.parametrize(("probe", "result"), [(finds(1), PASS), (finds(), FAIL)])
def test_a_resume_probes_the_card_of_an_open_failure(probe, result):
    earlier = {0: [FailedAttempt(ended(FAIL), cards=[1])]}
    assert Night(suite(1), attempts([PASS]), earlier=earlier, probe=probe).results[0] == result


@pytest.mark.parametrize(("run", "outcome"), [(STEP, "failed"), ((), "xfailed")])
def test_xfail_covers_a_build_only_in_a_case_that_does_nothing_else(run, outcome):
    cases = [case(0, build=STEP, run=run, xfail="known")]
    night = Night(cases, lambda number, stage, *_: FAIL if stage == BUILD else PASS)
    assert night.outcomes[0] == outcome
