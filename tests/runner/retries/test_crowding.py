"""A failure beside other runs is forgiven only if they explain it."""

from dispatching import GIB
from pretend_night import FAIL, HANG, PASS, SKIP, Night, finds, suite

from npuflow.records.outcomes import Doubt, Outcome, Raised
from npuflow.runner.retries.crowding import FREE_CHECKS

NO_MEMORY = {"ending": FAIL, "out_of_memory": True}


def raised(kind, place="lib.py:1", gib=0):
    return {"ending": FAIL, "error": Raised(kind, place, ""), "device_memory_bytes": gib * GIB}


def took(gib=1, seconds=1):
    return {"ending": PASS, "device_memory_bytes": gib * GIB, "seconds": seconds}


def night(*attempts, others=None, size=12, cards=1, **options):
    """Case 1 has these attempts, on a card of 16 GiB with four slots."""

    def behave(number, stage, card, attempt):
        return attempts[attempt - 1] if number == 1 else others or took()

    return Night(suite(size), behave, cards, slots=4, free_bytes=16 * GIB, **options)


def test_a_test_that_ran_out_of_memory_beside_others_passes_alone_and_is_not_flaky():
    ran = night(NO_MEMORY, took(10))
    assert ran.outcomes[1] is Outcome.PASSED and 1 in ran.dispatcher.cards.memory.alone
    assert [(e.doubt, e.inconclusive) for e in ran.journal[1]] == [
        (Doubt.SHARED_CARD, True),
        (None, False),
    ]


def test_it_gets_the_empty_card_if_the_idle_workers_are_still_too_much():
    ran = night(NO_MEMORY, NO_MEMORY, took(15))
    assert ran.outcomes[1] is Outcome.PASSED and ran.dispatcher.cards.slots_of(1) == (0, 1, 2, 3)


def test_running_out_of_memory_on_the_empty_card_is_a_failure():
    assert night(NO_MEMORY, NO_MEMORY, NO_MEMORY).failed == {1}


def test_running_out_of_memory_on_a_card_that_is_not_shared_is_a_failure_at_once():
    ran = Night(suite(1), lambda *_: NO_MEMORY, cards=1, slots=4)
    assert ran.failed == {0} and ran.attempts[0] == 1


def test_a_skip_for_lack_of_free_memory_is_tried_alone():
    skip = {"ending": SKIP, "out_of_memory": True}
    assert night(skip, took(12)).outcomes[1] is Outcome.PASSED
    assert night(skip, skip, skip).outcomes[1] is Outcome.SKIPPED
    assert night(SKIP).outcomes[1] is Outcome.SKIPPED


def test_another_error_is_forgiven_if_the_peak_would_not_have_fitted():
    assert not night(raised("RuntimeError"), took(6), others=took(3)).failed
    assert not night(raised("RuntimeError"), raised("RuntimeError"), took(15)).failed


def test_a_racy_kernel_gets_no_free_retry():
    assert night(raised("AssertionError"), took(2), others=took(3)).failed == {1}
    assert night(raised("AssertionError", gib=6), took(6), others=took(3)).failed == {1}


def test_the_users_retry_still_makes_it_flaky():
    assert night(raised("AssertionError"), took(), retries=1).outcomes[1] is Outcome.FLAKY


def test_a_timeout_is_forgiven_only_if_its_time_alone_explains_it():
    assert not night(HANG, took(seconds=8), size=100).failed
    assert night(HANG, took(seconds=1), size=100).outcomes[1] is Outcome.TIMED_OUT


def test_thousands_of_real_failures_are_not_all_run_twice():
    def extra_runs(behave):
        ran = Night(suite(2000), behave, cards=1, slots=4, free_bytes=16 * GIB)
        assert len(ran.failed) == 2000
        return ran.attempts.total() - 2000

    assert extra_runs(lambda *_: raised("AssertionError")) <= 4
    assert extra_runs(lambda n, *_: raised("ValueError", f"f.py:{n}")) <= 2 * (FREE_CHECKS + 44)


def test_a_sick_card_is_still_found_when_it_is_shared():
    def behave(number, stage, card, attempt):
        return raised("RuntimeError") if card == 0 else took()

    ran = Night(suite(40), behave, cards=2, slots=4, free_bytes=16 * GIB, probe=finds(0))
    assert list(ran.quarantined) == [0] and set(ran.outcomes.values()) == {Outcome.PASSED}
