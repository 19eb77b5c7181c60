"""Turn ended stages into the final results of cases, and say when a run should stop early."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from npuflow.records.events import (
    FAILED_ENDINGS,
    CardQuarantined,
    CaseEnded,
    Ending,
    Outcome,
    StageEnded,
    Stop,
)
from npuflow.runner.options import RunOptions
from npuflow.runner.results.recorder import Recorder
from npuflow.runner.setup import RunSetup
from npuflow.scheduling.dispatcher import Dispatcher
from npuflow.scheduling.triage import Failed, Probe, Quarantined, Triage
from npuflow.suites.case import Case, Stage
from npuflow.suites.errors import MachineError

MAX_INCONCLUSIVE = 3
"""How many failures of one case may be put down to an outside cause. Any further one counts."""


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
        self._xfail_covers_builds = not setup.suite.strict
        can_probe = setup.device != "host" or setup.suite.probe is not None
        retries = self._retries(cases)
        self.triage = Triage(dispatcher.workload, dispatcher, retries, can_probe, rooted_groups)
        self._last_failure: dict[int, StageEnded] = {}
        self._inconclusive: Counter[int] = Counter()
        self._failures = 0
        self._need_a_card = self._on_cards(range(len(cases)))

    def cases_added(self, placeholder: int, added: range, blocked: list[tuple[int, int]]) -> None:
        """Follow `Dispatcher.extend`, which returned `blocked`."""
        self.triage.extend(self._retries(self._cases[added.start :]))
        self._need_a_card = (self._need_a_card - {placeholder}) | self._on_cards(added)
        self._recorder.flush()
        record, how = self._recorder.record, {}
        for _, prerequisite in blocked:
            cause = record.cause_of(record.cases[self._cases[prerequisite].id])
            how[prerequisite] = "failed" if cause.status == "FAIL" else "skipped"
        self._block(blocked, how)

    def stage_ended(self, case: int, event: StageEnded, outcome: Outcome | None = None) -> None:
        """Record the event. `outcome` is the final one, where the case's own tool decided it."""
        if event.inconclusive:
            self._inconclusive[case] += 1
            if outcome or self._inconclusive[case] > MAX_INCONCLUSIVE:
                event = replace(event, inconclusive=False)
        if event.ending is Ending.SKIPPED and event.attempt > 1 and not outcome:
            event = self._keep_earlier_failure(event)
        self._recorder.add(event)
        passed = event.ending is Ending.PASSED
        if not self._dispatcher.stage_ended(case, passed and not outcome):
            return
        xfail = self._cases[case].xfail
        if passed:
            self.triage.passed(case)
            if xfail and (not outcome or outcome.status == "PASS"):
                self._end(case, Outcome.XPASSED, f"passed, but was expected to fail: {xfail}")
            else:
                self._end(case, outcome or Outcome.PASSED, event.reason)
            return
        is_expected = xfail and (event.stage is not Stage.BUILD or self._xfail_covers_builds)
        if event.ending in FAILED_ENDINGS and not (outcome or event.inconclusive or is_expected):
            self._last_failure[case] = event
            self.triage.failed(case, event.ending is Ending.TIMED_OUT)
            return
        self.triage.withdrawn(case)
        if event.ending is Ending.INTERRUPTED:
            return
        if event.inconclusive:
            self._dispatcher.restart(case)
        elif outcome or event.ending is Ending.SKIPPED:
            self._end(case, outcome or Outcome.SKIPPED, event.reason)
        else:
            self._end(case, Outcome.XFAILED, f"expected failure: {xfail}")

    def pass_verdicts(self) -> list[int]:
        """Record what triage has decided. Return the cards that it wants probed."""
        most = self._options.max_failures
        if most and self._failures + len(self.triage.held) >= most:
            self.triage.settle()
        if not self.triage.verdicts:
            return []
        verdicts, self.triage.verdicts = self.triage.verdicts, []
        for verdict in verdicts:
            if isinstance(verdict, Failed):
                self._fail(verdict.case)
            elif isinstance(verdict, Quarantined):
                self._recorder.add(
                    CardQuarantined(
                        at_s=self._recorder.now_s(),
                        card=self._card_ids[verdict.card],
                        reason=verdict.reason,
                        victims=tuple(self._cases[case].id for case in verdict.victims),
                    )
                )
        return [verdict.card for verdict in verdicts if isinstance(verdict, Probe)]

    def settle(self) -> bool:
        """Nothing is under way, so decide the held failures. Return whether there were any."""
        held = bool(self.triage.held)
        self.triage.settle()
        return held

    def reason_to_stop(self) -> Stop | None:
        if not self._dispatcher.unfinished:
            return None
        most = self._options.max_failures
        if most and self._failures >= most:
            if self._options.until_fail:
                return Stop("--until-fail stopped at the first failure", 1)
            return Stop(f"--max-failures {most} was reached", 1)
        if self._need_a_card and not self._dispatcher.cards.healthy:
            return Stop("no healthy card is left", MachineError.exit_code)
        return None

    def too_few_cards(self) -> Stop | None:
        """Ask when nothing else is under way, so that the cases that still fit run first."""
        if not (stranded := self._dispatcher.cards.stranded):
            return None
        case, healthy = self._cases[stranded[0]], len(self._dispatcher.cards.healthy)
        left = "only one is" if healthy == 1 else f"only {healthy} are"
        reason = f'"{case.id}" needs {case.cards:g} cards, and {left} healthy'
        return Stop(reason, MachineError.exit_code)

    def close(self) -> None:
        """In a stopped run, a failure whose card is still in question is left for --resume."""
        self.pass_verdicts()
        for case in self.triage.standing():
            self._fail(case)

    def _retries(self, cases: Iterable[Case]) -> list[int]:
        return [self._options.retries if c.retries is None else c.retries for c in cases]

    def _on_cards(self, numbers: range) -> set[int]:
        return {n for n in numbers if self._cases[n].run and self._cases[n].uses_card}

    def _keep_earlier_failure(self, skip: StageEnded) -> StageEnded:
        """A retry that skips is a failure: the failed attempt may have left it no working card."""
        self._recorder.flush()
        if not (failures := self._recorder.record.cases[skip.case].own_failures):
            return skip
        failure = failures[-1]
        detail = f"skipped ({skip.reason}) after attempt {failure.attempt} failed: {failure.reason}"
        return replace(skip, ending=Ending.FAILED, reason="skipped after a failure", detail=detail)

    def _fail(self, case: int) -> None:
        last = self._last_failure.pop(case)
        timed_out = last.ending is Ending.TIMED_OUT
        self._end(case, Outcome.TIMED_OUT if timed_out else Outcome.FAILED, last.reason)

    def _end(self, case: int, outcome: Outcome, reason: str = "") -> None:
        self._failures += outcome.status == "FAIL"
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
        self._need_a_card.discard(number)
        self._recorder.add(
            CaseEnded(at_s=at_s, case=case.id, outcome=outcome, reason=reason, blocked_by=cause)
        )
        self._on_end(case, outcome)
