"""Whether a failure is the case's or the card's, on a pretend clock."""

import random

import pytest
from dispatching import STEP
from hypothesis import given, settings
from hypothesis import strategies as st
from pretend_night import FAIL, HANG, PASS, SECONDS, Night, case, finds, suite

from npuflow.records.outcomes import Outcome
from npuflow.runner.retries.triage import STREAK
from npuflow.scheduling.workload import BUILD, RUN, VERIFY


def sick(*cards, how=FAIL, broken=(), stage=RUN):
    """These cards fail every case, and the `broken` cases fail on every card."""

    def behave(number, at_stage, card, attempt):
        if at_stage != stage:
            return PASS
        return how if card in cards else FAIL if number in broken else PASS

    return behave


def uneven(rng):
    return lambda ending: SECONDS[ending] * rng.lognormvariate(0, 1)


@pytest.mark.parametrize("cards", [1, 2, 8])
def test_a_lone_failure_is_final_and_costs_no_second_run(cards):
    night = Night(suite(10), sick(broken={4}), cards)
    assert night.failed == {4} and len(night.results) == 10
    assert set(night.attempts.values()) == {1}


@pytest.mark.parametrize("retries", [0, 1, 3])
def test_a_card_that_fails_everything_is_quarantined_early_on_evidence_alone(retries):
    night = Night(suite(60, retries=retries), sick(1))
    assert list(night.quarantined) == [1] and not night.failed and len(night.results) == 60
    assert night.victims[1] == {number for number, runs in night.runs.items() if 1 in runs}
    assert len(night.victims[1]) == STREAK


def test_a_card_that_computes_wrong_results_is_found_through_the_verify_stage():
    night = Night(suite(30, build=STEP, verify=STEP), sick(0, stage=VERIFY))
    assert list(night.quarantined) == [0] and not night.failed


def test_a_card_that_hangs_is_quarantined_once_two_of_its_cases_pass_elsewhere():
    night = Night(suite(200), sick(2, how=HANG))
    assert list(night.quarantined) == [2] and not night.failed and len(night.victims[2]) <= 3


@pytest.mark.parametrize("cards", [(0, 1), (0, 1, 2)])
def test_sick_cards_do_not_clear_each_other(cards):
    for rng in map(random.Random, range(40)):
        broken = {number for number in range(30) if rng.random() < 0.2}
        night = Night(
            suite(30, build=STEP), sick(*cards, broken=broken), len(cards) + 1, seconds=uneven(rng)
        )
        assert set(night.quarantined) <= set(cards) and night.failed == broken


@pytest.mark.parametrize("broken", [{1}, {1, 3}, {3, 4}, {1, 3, 4}, {4, 5, 6}])
def test_broken_cases_among_the_suspects_do_not_cost_the_others_their_pass(broken):
    night = Night(suite(30), sick(1, broken=broken))
    assert list(night.quarantined) == [1] and night.failed == broken


def test_a_probe_quarantines_after_one_timeout():
    night = Night(suite(60), sick(2, how=HANG), probe=finds(2))
    assert night.quarantined == {2: "it is sick"} and night.victims[2] == {2} and not night.failed


def test_a_failure_that_no_later_pass_clears_has_its_card_probed_before_it_stands():
    night = Night(suite(3), sick(1), probe=finds(1))
    assert night.probes == [1] and not night.failed and night.runs[1] == [1, 0]


def test_a_hang_is_tried_on_another_card_once():
    night = Night(suite(9), lambda number, *_: HANG if number == 0 else PASS)
    assert night.failed == {0} and not night.quarantined
    assert len(night.runs[0]) == len(set(night.runs[0])) == 2


@pytest.mark.parametrize("share", [0.3, 0.5])
@pytest.mark.parametrize("fields", [{}, {"repeat_of": "race"}])
def test_cases_that_fail_by_chance_seldom_quarantine_a_card_and_repeats_never_do(share, fields):
    def night(rng):
        return Night(suite(60, **fields), lambda *_: FAIL if rng.random() < share else PASS, 2)

    unjust = sum(bool(night(random.Random(seed)).quarantined) for seed in range(40))
    assert unjust <= (0 if fields else 3)


@pytest.mark.slow
@pytest.mark.parametrize("probe", [None, finds()])
@pytest.mark.parametrize("cards", [1, 2, 8])
def test_a_commit_that_breaks_every_case_quarantines_no_card_and_adds_few_runs(cards, probe):
    night = Night(suite(1000), sick(broken=range(1000)), cards, probe=probe)
    assert len(night.failed) == 1000 and not night.quarantined
    assert night.attempts.total() <= 1000 + 40 * cards


def test_a_failed_build_says_nothing_of_any_card():
    night = Night(suite(9, build=STEP), sick(broken=range(9), stage=BUILD), probe=finds(0, 1, 2))
    assert len(night.failed) == 9 and not night.probes and night.attempts.total() == 9


def test_a_retry_goes_to_another_card_and_its_pass_lets_dependents_run():
    cases = [case(0, retries=1), case(1, needs=("0",))]
    night = Night(cases, lambda number, _, card, attempt: PASS if number or attempt > 1 else FAIL)
    assert night.results == {0: PASS, 1: PASS} and len(set(night.runs[0])) == 2


def test_retries_run_out():
    night = Night([case(0, retries=2), case(1, needs=("0",))], sick(broken={0}), cards=1)
    assert night.results == {0: FAIL, 1: "blocked"} and night.attempts[0] == 3


def test_with_every_card_sick_the_cases_get_no_result():
    night = Night(suite(9), sick(0, 1), cards=2, probe=finds(0, 1))
    assert set(night.quarantined) == {0, 1} and not night.results


def after_two_passes(number, stage, card, attempt):
    return FAIL if card == 0 and number >= 2 else PASS


def test_a_group_leaves_a_quarantined_card_whole_and_repeats_no_pass():
    night = Night(suite(8, group="g"), after_two_passes, probe=finds(0))
    assert not night.failed and night.runs[0] == night.runs[1] == [0]
    assert len({night.runs[number][-1] for number in range(2, 8)}) == 1


def test_a_group_that_has_passed_nothing_moves_whole_on_evidence_alone():
    night = Night(suite(8, group="g"), sick(0))
    assert list(night.quarantined) == [0] and not night.failed
    assert len({runs[-1] for runs in night.runs.values()}) == 1


def test_a_group_with_a_pass_stays_on_a_card_that_is_not_quarantined():
    night = Night(suite(8, group="g"), sick(broken=range(2, 8)))
    assert {card for runs in night.runs.values() for card in runs} == {0}


def test_a_resumed_group_stays_with_its_earlier_passes():
    night = Night(suite(4, group="g"), lambda *_: HANG, rooted={"g": 1})
    assert {card for runs in night.runs.values() for card in runs} == {1}


def test_a_group_that_cannot_be_tried_elsewhere_waits_for_the_evidence_of_other_cases():
    cases = suite(6, group="g") + [case(number) for number in range(6, 40)]
    night = Night(cases, after_two_passes, cards=2)
    assert list(night.quarantined) == [0] and not night.failed


NO_EXPERIMENT = [{"cards": 2}, {"cards": 0.5}, {"sequence": "file"}]


@pytest.mark.parametrize("fields", NO_EXPERIMENT)
@pytest.mark.parametrize("probe", [None, finds()])
def test_wide_shared_and_sequenced_failures_condemn_no_card_without_a_probe(fields, probe):
    night = Night(suite(20, **fields), sick(0), cards=4, probe=probe)
    assert night.failed and not night.quarantined
    assert len(night.results) == night.attempts.total() == 20


@pytest.mark.parametrize("fields", NO_EXPERIMENT)
@pytest.mark.parametrize("how", [FAIL, HANG])
def test_a_probe_gives_wide_shared_and_sequenced_victims_another_run(fields, how):
    night = Night(suite(20, **fields), sick(0, how=how), cards=4, probe=finds(0))
    assert list(night.quarantined) == [0] and not night.failed and len(night.results) == 20


def test_a_neighbour_that_passed_before_the_failure_does_not_clear_a_shared_card():
    def behave(number, stage, card, attempt):
        return FAIL if (number, card) == (0, 0) else PASS

    slow_to_fail = {FAIL: 10, PASS: 1}.get
    night = Night(suite(8), behave, cards=2, slots=2, probe=finds(0), seconds=slow_to_fail)
    assert (list(night.quarantined), night.failed, night.runs[0]) == ([0], set(), [0, 1])


def test_a_shared_card_is_probed_before_its_last_failure_outweighs_a_pass_elsewhere():
    def behave(number, stage, card, attempt):
        return PASS if card else FAIL if number == 0 else expected

    expected = {"ending": HANG, "outcome": Outcome.XFAILED}
    night = Night(suite(3), behave, cards=2, slots=2, free_bytes=2**34, probe=finds(0))
    assert (list(night.quarantined), night.failed) == ([0], set())


def test_the_probe_of_a_wide_failure_finds_the_sick_one_of_its_cards():
    night = Night(suite(1, cards=2), sick(0), cards=2, probe=finds(1))
    assert (night.probes, list(night.quarantined)) == ([0, 1], [1])
    assert not night.results and night.dispatcher.cards.stranded == [0]


def test_the_victims_in_a_sequence_run_again_together_on_one_card():
    night = Night(suite(9, sequence="file"), sick(0), probe=finds(0))
    assert len({runs[-1] for runs in night.runs.values()}) == 1
    assert list(night.results) == list(range(9))


def test_hundreds_of_failed_assertions_cost_no_run_and_few_probes():
    cases = [case(number, sequence=str(number // 10)) for number in range(2000)]
    broken = {number for number in range(2000) if number % 10 > 3}
    night = Night(cases, sick(broken=broken), cards=2, probe=finds())
    assert night.failed == broken and night.attempts.total() == 2000
    assert len(night.probes) <= 8
    assert all(night.runs[number] == night.runs[number - number % 10] for number in range(2000))


@st.composite
def suites(draw):
    cases = []
    for number in range(draw(st.integers(1, 24))):
        edges = st.lists(st.integers(0, number - 1).map(str), max_size=1) if number else st.just([])
        fields = {
            "build": draw(st.sampled_from([(), STEP])),
            "verify": draw(st.sampled_from([(), STEP])),
            "needs": tuple(draw(edges)),
            "after": tuple(draw(edges)),
            "group": draw(st.sampled_from([None, None, None, "g", "h"])),
            "cards": int(draw(st.integers(0, 9)) < 9),
            "retries": draw(st.sampled_from([0, 0, 0, 1, 2])),
        }
        cases.append(case(number, **fields))
    return cases


@pytest.mark.slow
@settings(max_examples=150)
@given(
    cases=suites(),
    cards=st.integers(1, 4),
    slots=st.integers(1, 2),
    probe=st.sampled_from(["none", "blind", "sharp", "erratic"]),
    flaky=st.booleans(),
    impatient=st.booleans(),
    seed=st.integers(),
)
def test_any_night_ends_with_one_true_result_a_case(
    cases, cards, slots, probe, flaky, impatient, seed
):
    rng = random.Random(seed)
    share = rng.choice([0, 0.2, 0.6, 1])
    broken = {
        number: (rng.choice([RUN, VERIFY if each.verify else RUN]), rng.choice([FAIL, FAIL, HANG]))
        for number, each in enumerate(cases)
        if rng.random() < share
    }
    runs_until_sick = {c: rng.choice([0, 0, 3]) for c in range(cards) if rng.random() < 0.3}
    sickness = {card: rng.choice([FAIL, HANG]) for card in runs_until_sick}

    def behave(number, stage, card, attempt):
        if stage == RUN and card in sickness:
            runs_until_sick[card] -= 1
            if runs_until_sick[card] < 0:
                return sickness[card]
        if number in broken and broken[number][0] == stage:
            return broken[number][1]
        return rng.choice([FAIL, HANG]) if flaky and rng.random() < 0.25 else PASS

    answers = {
        "none": None,
        "blind": finds(),
        "sharp": lambda card: "sick" if runs_until_sick.get(card, 0) < 0 else None,
        "erratic": lambda card: "sick" if rng.random() < 0.3 else None,
    }
    night = Night(
        cases,
        behave,
        cards,
        slots,
        answers[probe],
        impatient=impatient,
        seconds=uneven(rng),
    )

    assert len(night.results) == len(cases) or len(night.quarantined) == cards
    assert all(night.results.get(number) != PASS for number in broken)
    for number, failed_on in night.failures.items():
        own = [card for card in failed_on if number not in night.victims.get(card, ())]
        assert night.results.get(number) != PASS or len(own) <= cases[number].retries
    for number, attempts in night.attempts.items():
        assert attempts <= 1 + cases[number].retries + 3 * (cards - 1) + 1
    if not flaky and probe != "erratic":
        assert set(night.quarantined) <= set(sickness)
        if not sickness or (probe == "sharp" and slots == 1):
            assert night.failed <= set(broken)
    for group in ("g", "h"):
        passes = [n for n, c in enumerate(cases) if c.group == group and c.uses_card]
        homes = {night.runs[n][-1] for n in passes if night.results.get(n) == PASS}
        assert len(homes - set(night.quarantined)) <= 1


@pytest.mark.parametrize("probe", ["none", "sharp", "erratic"])
def test_any_night_of_wide_shared_and_sequenced_cases_ends_with_true_results(probe):
    for rng in map(random.Random, range(100)):
        cases = [
            case(
                number,
                cards=rng.choice([0.25, 0.5, 1, 1, 1, 2, 3]),
                sequence=rng.choice([None, None, "f", "g"]),
                build=rng.choice([(), (), STEP]),
                verify=rng.choice([(), (), STEP]),
                after=(str(rng.randrange(number)),) if number and rng.random() < 0.2 else (),
                retries=rng.choice([0, 0, 1]),
            )
            for number in range(rng.randint(1, 30))
        ]
        broken = {number for number in range(len(cases)) if rng.random() < 0.3}
        bad = rng.sample(range(4), rng.choice([0, 1, 2]))
        erratic = lambda _, rng=rng: "sick" if rng.random() < 0.2 else None  # noqa: E731
        night = Night(
            cases,
            sick(*bad, how=rng.choice([FAIL, HANG]), broken=broken),
            cards=4,
            probe={"none": None, "sharp": finds(*bad), "erratic": erratic}[probe],
            impatient=rng.random() < 0.3,
            seconds=uneven(rng),
        )
        assert len(night.results) == len(cases) or len(night.quarantined) > 1
        assert all(night.results.get(number) != PASS for number in broken)
        assert probe == "erratic" or set(night.quarantined) <= set(bad)
        assert probe != "sharp" or night.failed <= broken
