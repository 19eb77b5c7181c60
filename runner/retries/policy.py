"""The one place that decides whether a case runs again, and what its attempts add up to.

A failure stands, whatever later attempts do, unless one of these forgives it:

- The user asked for retries. The case is then flaky.
- Its card has been quarantined.
- Its source or its metrics gave a `Doubt`. Each kind is accepted once for a case.
- It shared a card, passed alone, and its neighbours explain the failure.

A case may also run again only to gather evidence on a card. If it passes then, it waits for the
verdict on that card.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from npuflow.records.events import StageEnded
from npuflow.records.outcomes import FAILED_ENDINGS, Doubt, Ending, Outcome
from npuflow.records.record import StageRecord
from npuflow.runner.retries.crowding import Crowd, Crowding, Solitude
from npuflow.runner.retries.triage import Cleared, Probe, Quarantined, Retest, Triage
from npuflow.scheduling.dispatcher import Dispatcher
from npuflow.suites.case import Case, Stage
from npuflow.suites.frozen import frozen

_NO_RESULT = (Outcome.SKIPPED, Outcome.XFAILED)


@frozen()
class Final:
    case: int
    outcome: Outcome
    reason: str = ""


Decision = Final | Probe | Quarantined


@frozen()
class FailedAttempt:
    stage: StageEnded | StageRecord
    cards: Sequence[int] = ()
    culprit: int | None = None
    """The case that may have damaged its process."""
    crowd: Crowd | None = None
    """What was on its card, until that has been found to explain the failure."""


@dataclass(slots=True)
class _OpenCase:
    """Of a case that has no final result, and has not simply passed."""

    failures: list[FailedAttempt] = field(default_factory=list)
    doubts: set[Doubt] = field(default_factory=set)
    sick_cards: set[int] = field(default_factory=set)
    skip: Final | None = None
    """What the last attempt gave, if it skipped. A dead card can cause that too."""
    solitude: Solitude | None = None
    """What its next attempt needs, if its neighbours may have failed the last."""


class RetryPolicy:
    """It restarts cases on the dispatcher itself. The rest goes to `decisions`."""

    def __init__(
        self,
        cases: Sequence[Case],
        dispatcher: Dispatcher,
        *,
        retries: int = 0,
        can_probe: bool = False,
        rooted_groups: Iterable[str] = (),
        earlier: Mapping[int, Sequence[FailedAttempt]] | None = None,
    ) -> None:
        """`cases` are numbered as in the dispatcher, and grow with it. `retries` is for those that
        name none. `earlier` has their failures from before the run was resumed."""
        self.decisions: list[Decision] = []
        self._cases = cases
        self._dispatcher = dispatcher
        self._retries = retries
        self._triage = Triage(cases, dispatcher, self._has_retry, can_probe, rooted_groups)
        self._crowding = Crowding(cases, dispatcher)
        self._crowded_out: set[int] = set()
        """The cases that have failed beside others, and have been tried alone."""
        self._attempts = defaultdict[int, _OpenCase](_OpenCase)
        self._waiting: dict[int, Final] = {}
        """The passes that count only if an earlier failure is forgiven."""
        self._has_failed: dict[int, bool] = {}
        """For each case that has its final result, unless it passed in a batch."""
        for case, failures in (earlier or {}).items():
            self._attempts[case].failures += failures
            self._triage.reopen(case, {card for failure in failures for card in failure.cards})
        self._follow_triage()

    @property
    def held_failures(self) -> int:
        """How many failures wait for a verdict on their card."""
        return sum(not self._attempts[case].skip for case in self._triage.held)

    def retries_left(self, case: int) -> int:
        """How many of the user's retries a failure of the next attempt could still use."""
        failures = self._standing(case, is_final=False) if case in self._attempts else ()
        return max(0, self._retries_of(case) - len(failures))

    def run_started(self, case: int) -> None:
        self._triage.run_started(case)
        self._crowding.run_started(case)

    def stage_ended(
        self,
        case: int,
        event: StageEnded,
        outcome: Outcome | None = None,
        culprit: int | None = None,
    ) -> StageEnded:
        """Return the event as the journal must have it.

        `outcome` is the final one, where the case's own tool has decided it.
        """
        passed = event.ending is Ending.PASSED
        crowd = self._crowding.run_ended(case, event)
        if passed and crowd and case in self._attempts:
            self._judge_crowds(case, event)
        if not self._dispatcher.stage_ended(case, passed and not outcome, keeps_turn=not passed):
            return event
        if passed:
            self._passed(case, outcome or Outcome.PASSED, event.reason)
        elif event.ending is Ending.INTERRUPTED:
            self._triage.withdrawn(case)
        elif self._accepts_doubt(case, event, culprit):
            event = replace(event, inconclusive=True)
            self._try_without_doubt(case, event, culprit)
        elif crowd and (solitude := self._solitude_for(case, event, outcome, crowd)):
            event = replace(event, doubt=Doubt.SHARED_CARD, inconclusive=True)
            self._try_alone(case, event, crowd, solitude)
        else:
            event = self._did_not_pass(case, event, outcome)
        self._follow_triage()
        self._dispatcher.end_turn(case)
        return event

    def batch_passed(self, running: int) -> None:
        """Some cases have passed in a batch, which shows that the card of this one works."""
        self._triage.run_started(running)
        self._triage.passed(running)
        self._follow_triage()

    def probed(self, card: int, fault: str | None) -> None:
        self._triage.probed(card, fault)
        self._follow_triage()

    def quarantine(self, card: int, reason: str) -> None:
        self._triage.quarantine(card, reason)
        self._follow_triage()

    def hurry(self) -> None:
        """Decide the held failures on the evidence that there is, or that a probe can give."""
        self._triage.settle()
        self._follow_triage()

    def settle(self) -> bool:
        """Nothing is under way, so no evidence will come. Return whether anything was open."""
        if self._triage.held:
            self.hurry()
            return True
        if self._triage.probe_for(self._waiting):
            self._follow_triage()
            return True
        waiting = list(self._waiting)
        # A pass that waits for another case goes last, since that case may now fail.
        for case in sorted(waiting, key=lambda case: bool(self._culprits(case))):
            if case in self._waiting:
                self._decide_pass(case)
                self._follow_triage()
        return bool(waiting)

    def close(self) -> None:
        """In a stopped run, a case whose card is still in question is left for --resume."""
        for case in self._triage.standing():
            self._end(self._attempts[case].skip or self._failure_of(case))
        self._follow_triage()

    def _passed(self, case: int, outcome: Outcome, reason: str) -> None:
        self._triage.passed(case)
        if (xfail := self._cases[case].xfail) and outcome.status == "PASS":
            outcome, reason = Outcome.XPASSED, f"passed, but was expected to fail: {xfail}"
        if case in self._attempts and outcome.status == "PASS":
            self._waiting[case] = Final(case, outcome, reason)
        else:
            self._end(Final(case, outcome, reason))

    def _accepts_doubt(self, case: int, event: StageEnded, culprit: int | None) -> bool:
        if event.doubt is Doubt.TOO_FEW_CARDS:
            return self._width_for(event) > self._dispatcher.workload.cards[case]
        if event.doubt is Doubt.DAMAGED_PROCESS and (
            culprit is None or culprit == case or self._verdict(culprit) is False
        ):
            return False
        return event.doubt is not None and event.doubt not in self._attempts[case].doubts

    def _width_for(self, event: StageEnded) -> int:
        return min(event.cards_wanted, len(self._dispatcher.cards.standing.healthy))

    def _try_without_doubt(self, case: int, event: StageEnded, culprit: int | None) -> None:
        assert event.doubt
        attempts = self._attempts[case]
        attempts.doubts.add(event.doubt)
        if event.ending is not Ending.SKIPPED:
            attempts.failures.append(FailedAttempt(event, self._triage.cards_of(case), culprit))
        self._triage.withdrawn(case)
        if event.doubt is Doubt.TOO_FEW_CARDS:
            self._dispatcher.widen(case, self._width_for(event))
            return
        self._dispatcher.restart(case)

    def _solitude_for(
        self, case: int, event: StageEnded, outcome: Outcome | None, crowd: Crowd
    ) -> Solitude | None:
        is_settled = outcome or self._is_expected(case, event)
        if is_settled and not event.out_of_memory:
            return None
        return self._crowding.solitude_for(case, event, crowd)

    def _try_alone(self, case: int, event: StageEnded, crowd: Crowd, solitude: Solitude) -> None:
        self._crowded_out.add(case)
        attempts = self._attempts[case]
        attempts.solitude = solitude
        if event.out_of_memory:
            self._triage.withdrawn(case)
            self._restart(case)
        else:  # the card may still be the one to blame
            attempts.failures.append(FailedAttempt(event, self._triage.cards_of(case), crowd=crowd))
            self._triage.failed(case, event.ending is Ending.TIMED_OUT)

    def _restart(self, case: int, avoid: Set[int] = frozenset()) -> None:
        attempts = self._attempts[case]
        solitude, attempts.solitude = attempts.solitude, None
        if solitude is Solitude.EMPTY_CARD:
            self._dispatcher.restart_on_empty_cards(case)
        elif solitude is Solitude.NO_OTHER_RUN:
            self._dispatcher.restart_alone(case, avoid)
        else:
            self._dispatcher.restart(case, avoid)

    def _judge_crowds(self, case: int, alone: StageEnded) -> None:
        failures = self._attempts[case].failures
        for index, failure in enumerate(failures):
            if failure.crowd and isinstance(failure.stage, StageEnded):
                if failure.crowd.explains(failure.stage, alone):
                    failures[index] = replace(failure, crowd=None)
                else:
                    self._crowding.found_nothing()

    def _did_not_pass(self, case: int, event: StageEnded, outcome: Outcome | None) -> StageEnded:
        attempts = self._attempts[case]
        attempts.skip = None
        if outcome in _NO_RESULT or (event.ending is Ending.SKIPPED and not outcome):
            is_known = event.ending in FAILED_ENDINGS and self._has_retry(case)
            if is_known or not attempts.failures:
                self._skipped(Final(case, outcome or Outcome.SKIPPED, event.reason))
                return event
            event, outcome = _as_failure(event, attempts.failures[-1]), None
        if outcome:
            self._triage.withdrawn(case)
            self._end(Final(case, outcome, event.reason))
        elif self._is_expected(case, event):
            self._triage.withdrawn(case)
            self._end(Final(case, Outcome.XFAILED, f"expected failure: {self._cases[case].xfail}"))
        else:
            attempts.failures.append(FailedAttempt(event, self._triage.cards_of(case)))
            self._triage.failed(case, event.ending is Ending.TIMED_OUT)
        return event

    def _skipped(self, final: Final) -> None:
        if final.outcome is Outcome.SKIPPED:
            self._attempts[final.case].skip = final
            self._triage.skipped(final.case)
        else:
            self._triage.withdrawn(final.case)
            self._end(final)

    def _is_expected(self, number: int, event: StageEnded) -> bool:
        """xfail covers a build only where the case has nothing else that could fail."""
        case = self._cases[number]
        return bool(case.xfail) and (event.stage is not Stage.BUILD or len(case.stages) == 1)

    def _follow_triage(self) -> None:
        findings, self._triage.findings = self._triage.findings, []
        for finding in findings:
            match finding:
                case Cleared(case):
                    self._not_the_cards_fault(case)
                case Retest(case, avoid):
                    self._restart(case, avoid)
                case Quarantined(card, _, victims):
                    for case in self._attempts.keys() & victims:
                        self._attempts[case].sick_cards.add(card)
                    self.decisions.append(finding)
                case Probe():
                    self.decisions.append(finding)
        while ready := [case for case in self._waiting if not self._may_be_forgiven(case)]:
            for case in ready:
                self._decide_pass(case)

    def _not_the_cards_fault(self, case: int) -> None:
        attempts = self._attempts[case]
        if attempts.skip:
            self._end(attempts.skip)
        elif self._has_retry(case):
            used = {card for failure in attempts.failures for card in failure.cards}
            self._restart(case, set() if attempts.solitude else used)
        else:
            self._end(self._failure_of(case))

    def _may_be_forgiven(self, case: int) -> bool:
        """Whether a verdict is still to come on a failure of a case that has passed since."""
        if any(self._verdict(culprit) is None for culprit in self._culprits(case)):
            return True
        return not self._has_retry(case) and self._triage.is_in_question(case)

    def _decide_pass(self, case: int) -> None:
        final = self._waiting.pop(case)
        standing = self._standing(case, is_final=True)
        if len(standing) > self._retries_of(case):
            final = self._failure_of(case)
        elif any(failure.stage.inconclusive for failure in standing):
            final = replace(final, outcome=Outcome.FLAKY)  # the record sees only the others
        self._end(final)

    def _verdict(self, case: int) -> bool | None:
        """Whether it has failed. None if it has no final result."""
        return False if self._dispatcher.has_passed(case) else self._has_failed.get(case)

    def _culprits(self, case: int) -> list[int]:
        failures = self._attempts[case].failures
        return [failure.culprit for failure in failures if failure.culprit is not None]

    def _standing(self, case: int, *, is_final: bool) -> list[FailedAttempt]:
        """Until the result is final, a culprit that has no result yet is expected to fail."""
        attempts = self._attempts[case]

        def is_forgiven(failure: FailedAttempt) -> bool:
            if not attempts.sick_cards.isdisjoint(failure.cards):
                return True
            if failure.culprit is None or failure.culprit in self._crowded_out:
                return failure.stage.inconclusive and not failure.crowd
            is_on_sick_card = any(
                map(self._dispatcher.cards.standing.is_quarantined, failure.cards)
            )
            has_failed = self._verdict(failure.culprit)
            return is_on_sick_card or (not is_final if has_failed is None else has_failed)

        return [failure for failure in attempts.failures if not is_forgiven(failure)]

    def _retries_of(self, case: int) -> int:
        own = self._cases[case].retries
        return self._retries if own is None else own

    def _has_retry(self, case: int) -> bool:
        if self._attempts[case].solitude:
            return True
        return len(self._standing(case, is_final=False)) <= self._retries_of(case)

    def _failure_of(self, case: int) -> Final:
        """The reason is that of the last failure, whose log the reports show."""
        stage = self._attempts[case].failures[-1].stage
        timed_out = stage.ending is Ending.TIMED_OUT
        return Final(case, Outcome.TIMED_OUT if timed_out else Outcome.FAILED, stage.reason)

    def _end(self, final: Final) -> None:
        self._attempts.pop(final.case, None)
        self._has_failed[final.case] = final.outcome.status == "FAIL"
        self.decisions.append(final)


def _as_failure(skip: StageEnded, earlier: FailedAttempt) -> StageEnded:
    """A skip never replaces a failure. The failed attempt may have left it no working card."""
    failure = earlier.stage
    detail = f"skipped ({skip.reason}) after attempt {failure.attempt} failed: {failure.reason}"
    return replace(skip, ending=Ending.FAILED, reason="skipped after a failure", detail=detail)
