"""Turn ended stages into the final results of cases, and say when a run should stop early."""

from collections.abc import Callable, Iterable

from npuflow.records.events import CardQuarantined, CaseEnded, Ending, Outcome, StageEnded, Stop
from npuflow.runner.options import RunOptions
from npuflow.runner.plan import RunPlan
from npuflow.runner.recorder import Recorder
from npuflow.runner.setup import RunSetup
from npuflow.scheduling.dispatcher import Dispatcher
from npuflow.scheduling.triage import Failed, Probe, Quarantined, Triage
from npuflow.suites.case import Case, Stage
from npuflow.suites.errors import MachineError


class ResultTracker:
    def __init__(
        self,
        setup: RunSetup,
        planned: RunPlan,
        options: RunOptions,
        dispatcher: Dispatcher,
        recorder: Recorder,
        on_end: Callable[[Case, Outcome], None],
        rooted_groups: Iterable[str],
    ) -> None:
        self._cases = planned.cases
        self._card_ids = setup.card_ids
        self._max_failures = options.max_failures
        self._dispatcher = dispatcher
        self._recorder = recorder
        self._on_end = on_end
        self._xfail_covers_builds = not setup.suite.strict
        retries = [options.retries if c.retries is None else c.retries for c in planned.cases]
        can_probe = setup.device != "host" or setup.suite.probe is not None
        self.triage = Triage(planned.workload, dispatcher, retries, can_probe, rooted_groups)
        self._last_failure: dict[int, StageEnded] = {}
        self._failures = 0
        self._need_a_card = {n for n, case in enumerate(self._cases) if case.run and case.uses_card}

    def stage_ended(self, case: int, event: StageEnded, outcome: Outcome | None = None) -> None:
        """`outcome` is the final one, where the case's own tool has decided it."""
        if not self._dispatcher.stage_ended(case, event.ending is Ending.PASSED):
            return
        xfail = self._cases[case].xfail
        if outcome:
            self.triage.withdrawn(case)
            self._end(case, outcome, event.reason)
        elif event.inconclusive:
            self.triage.withdrawn(case)
            self._dispatcher.restart(case)
        elif event.ending is Ending.PASSED:
            self.triage.passed(case)
            if xfail:
                self._end(case, Outcome.XPASSED, f"passed, but was expected to fail: {xfail}")
            else:
                self._end(case, Outcome.PASSED, event.reason)
        elif event.ending is Ending.SKIPPED:
            self.triage.withdrawn(case)
            self._end(case, Outcome.SKIPPED, event.reason)
        elif event.ending is Ending.INTERRUPTED:
            self.triage.withdrawn(case)
        elif xfail and (event.stage is not Stage.BUILD or self._xfail_covers_builds):
            self.triage.withdrawn(case)
            self._end(case, Outcome.XFAILED, f"expected failure: {xfail}")
        else:
            self._last_failure[case] = event
            self.triage.failed(case, event.ending is Ending.TIMED_OUT)

    def pass_verdicts(self) -> list[int]:
        """Record what triage has decided. Return the cards that it wants probed."""
        if self._max_failures and self._failures + len(self.triage.held) >= self._max_failures:
            self.triage.settle()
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
        if self._max_failures and self._failures >= self._max_failures:
            return Stop(f"--max-failures {self._max_failures} was reached", 1)
        if self._need_a_card and not self._dispatcher.cards.healthy:
            return Stop("no healthy card is left", MachineError.exit_code)
        return None

    def close(self) -> None:
        """In a stopped run, a failure whose card is still in question is left for --resume."""
        self.pass_verdicts()
        for case in self.triage.standing():
            self._fail(case)

    def _fail(self, case: int) -> None:
        last = self._last_failure.pop(case)
        timed_out = last.ending is Ending.TIMED_OUT
        self._end(case, Outcome.TIMED_OUT if timed_out else Outcome.FAILED, last.reason)

    def _end(self, case: int, outcome: Outcome, reason: str = "") -> None:
        self._failures += outcome.status == "FAIL"
        self._record(case, outcome, reason)
        blocked_by = {case: "failed" if outcome.status == "FAIL" else "skipped"}
        for dependent, prerequisite in self._dispatcher.case_ended(case, outcome.status == "PASS"):
            how = blocked_by[dependent] = blocked_by[prerequisite]
            cause = self._cases[prerequisite]
            self._record(dependent, Outcome.BLOCKED, f"prerequisite {how}: {cause.name}", cause.id)

    def _record(self, number: int, outcome: Outcome, reason: str, cause: str | None = None) -> None:
        case, at_s = self._cases[number], self._recorder.now_s()
        self._need_a_card.discard(number)
        self._recorder.add(
            CaseEnded(at_s=at_s, case=case.id, outcome=outcome, reason=reason, blocked_by=cause)
        )
        self._on_end(case, outcome)
