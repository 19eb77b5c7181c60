"""Record what the retry policy decides, and say when a run should stop early."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from npuflow.records.events import BatchPassed, CardQuarantined, CaseEnded, Stop
from npuflow.records.outcomes import Doubt, Outcome
from npuflow.records.record import CaseRecord
from npuflow.runner.options import RunOptions
from npuflow.runner.results.recorder import Recorder
from npuflow.runner.retries.policy import FailedAttempt, Final, RetryPolicy
from npuflow.runner.retries.triage import Probe, Quarantined
from npuflow.runner.setup import RunSetup
from npuflow.scheduling.dispatcher import Dispatcher
from npuflow.suites.case import Case
from npuflow.suites.errors import MachineError


class ResultTracker:
    def __init__(
        self,
        setup: RunSetup,
        cases: Sequence[Case],
        options: RunOptions,
        dispatcher: Dispatcher,
        recorder: Recorder,
        on_end: Callable[[Case, Outcome], None],
        rooted_groups: Iterable[str],
    ) -> None:
        """`cases` are numbered as in the dispatcher, and grow with it."""
        self._cases = cases
        self._card_ids = setup.card_ids
        self._options = options
        self._dispatcher = dispatcher
        self._recorder = recorder
        self._on_end = on_end
        earlier = [recorder.record.cases[case.id] for case in cases]
        self.policy = RetryPolicy(
            cases,
            dispatcher,
            retries=options.retries,
            can_probe=setup.device != "host" or setup.suite.probe is not None,
            rooted_groups=rooted_groups,
            earlier={n: self._failures_of(case) for n, case in enumerate(earlier) if case.stages},
        )
        self.failures = 0

    def cases_added(self, blocked: list[tuple[int, int]]) -> None:
        """Follow `Dispatcher.extend`, which returned `blocked`."""
        self._recorder.flush()
        record, how = self._recorder.record, {}
        for _, prerequisite in blocked:
            cause = record.cause_of(record.cases[self._cases[prerequisite].id])
            how[prerequisite] = "failed" if cause.status == "FAIL" else "skipped"
        self._block(blocked, how)

    def batch_passed(self, numbers: Sequence[int], event: BatchPassed) -> None:
        if event.card:
            self.policy.batch_passed(numbers[0])
        self._recorder.add(event)
        self._recorder.flush()

    def record_decisions(self, limit: int | None = None) -> list[int]:
        """Return the cards that the policy wants probed. `limit` is a tool's `max_failures`."""
        limits = [most for most in (self._options.max_failures or None, limit) if most is not None]
        if limits and self.failures + self.policy.held_failures >= min(limits):
            self.policy.hurry()
        decisions, self.policy.decisions = self.policy.decisions, []
        for decision in decisions:
            if isinstance(decision, Final):
                self._end(decision.case, decision.outcome, decision.reason)
            elif isinstance(decision, Quarantined):
                self._recorder.add(
                    CardQuarantined(
                        at_s=self._recorder.now_s(),
                        card=self._card_ids[decision.card],
                        reason=decision.reason,
                        victims=tuple(self._cases[case].id for case in decision.victims),
                    )
                )
        return [decision.card for decision in decisions if isinstance(decision, Probe)]

    def reason_to_stop(self) -> Stop | None:
        if not self._dispatcher.unfinished:
            return None
        most = self._options.max_failures
        if most and self.failures >= most:
            if self._options.until_fail:
                return Stop("--until-fail stopped at the first failure", 1)
            return Stop(f"--max-failures {most} was reached", 1)
        if (
            not self._dispatcher.cards.standing.healthy
            and self._card_ids
            and self._dispatcher.needs_a_card
        ):
            return Stop("no healthy card is left", MachineError.exit_code)
        return None

    def too_few_cards(self) -> Stop | None:
        """Ask when nothing else is under way, so that the cases that still fit run first."""
        if not (stranded := self._dispatcher.cards.stranded):
            return None
        case, healthy = self._cases[stranded[0]], len(self._dispatcher.cards.standing.healthy)
        left = "only one is" if healthy == 1 else f"only {healthy} are"
        cards = self._dispatcher.workload.cards[stranded[0]]
        reason = f'"{case.id}" needs {cards:g} cards, and {left} healthy'
        return Stop(reason, MachineError.exit_code)

    def close(self) -> None:
        self.policy.close()
        self.record_decisions()

    def _failures_of(self, case: CaseRecord) -> list[FailedAttempt]:
        """Those from before a resume."""

        def cards_of(attempt: int) -> list[int]:
            cards = (card for s in case.stages if s.attempt == attempt for card in s.cards)
            return list(map(self._card_ids.index, cards))

        # What was beside these is forgotten, so it can no longer explain them.
        unexplained = [
            replace(stage, inconclusive=False)
            for stage in case.stages
            if stage.doubt is Doubt.SHARED_CARD and not stage.out_of_memory
        ]
        failures = sorted([*case.own_failures, *unexplained], key=lambda stage: stage.attempt)
        return [FailedAttempt(stage, cards_of(stage.attempt)) for stage in failures]

    def _end(self, case: int, outcome: Outcome, reason: str) -> None:
        self.failures += outcome.status == "FAIL"
        self._record(case, outcome, reason)
        if blocked := self._dispatcher.case_ended(case, outcome.status == "PASS"):
            self._block(blocked, {case: "failed" if outcome.status == "FAIL" else "skipped"})

    def _block(self, blocked: list[tuple[int, int]], how: dict[int, str]) -> None:
        """`how` says of each first cause whether it "failed" or was "skipped"."""
        for dependent, prerequisite in blocked:
            how[dependent], cause = how[prerequisite], self._cases[prerequisite]
            reason = f"prerequisite {how[dependent]}: {cause.name}"
            self._record(dependent, Outcome.BLOCKED, reason, cause.id)

    def _record(self, number: int, outcome: Outcome, reason: str, cause: str | None = None) -> None:
        case, at_s = self._cases[number], self._recorder.now_s()
        self._recorder.add(
            CaseEnded(at_s=at_s, case=case.id, outcome=outcome, reason=reason, blocked_by=cause)
        )
        self._on_end(case, outcome)
