"""Run one test in a worker, and turn what happens into a log and a result."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from npuflow.processes.markers import OutputCheck
from npuflow.processes.output import Log
from npuflow.records.events import FAILED_ENDINGS, Doubt, Ending, Outcome, StepResult
from npuflow.sources.executor import StageRequest, StageResult
from npuflow.sources.pytest.collected import Test
from npuflow.sources.pytest.process import START_LIMIT_S, WorkerProcess

_TIMED_OUT = 124
_ENDINGS = {
    "passed": Ending.PASSED,
    "failed": Ending.FAILED,
    "skipped": Ending.SKIPPED,
    "xfailed": Ending.SKIPPED,
}


@dataclass(frozen=True, slots=True)
class Verdict:
    ending: Ending
    message: str = ""
    outcome: Outcome | None = None
    rc: int = 0
    start_s: float = 0.0
    duration_s: float = 0.0
    has_run: bool = True
    raised: bool = False
    """Whether it met an exception other than a failed assertion."""
    ruined_worker: bool = False
    teardown_error: str = ""
    ended_shared_fixture: bool = False
    """Whether its teardown ended a fixture that other tests had used too."""
    marker: str = ""
    culprit: str = ""
    stop: str = ""
    """Why a plugin wants the session to stop."""
    survivors: int = 0
    machine_fault: str = ""
    properties: Sequence[Sequence[str]] = ()
    """The names and values that it gave to `record_property`."""

    @property
    def has_failed(self) -> bool:
        return self.ending in FAILED_ENDINGS

    @property
    def shared_error(self) -> str:
        """An error that may come from what earlier tests did, so that no second try meets it."""
        is_shared = self.ended_shared_fixture and self.has_failed and not self.ruined_worker
        return self.teardown_error if is_shared else ""


INTERRUPTED = Verdict(Ending.INTERRUPTED, "interrupted")


class Attempt:
    """One attempt at a stage. Only output makes a log file."""

    def __init__(self, request: StageRequest, test: Test, fatal_markers: Sequence[str]) -> None:
        self.request = request
        self.test = test
        self._command = request.case.steps(request.stage)[0]
        self._patterns = fatal_markers
        self._markers: OutputCheck | None = None
        self._log: Log | None = None

    def write(self, data: bytes) -> None:
        if not self._log:
            self._log = Log(str(self.request.log), append=False)
            self._log.write(f"$ {self._command.command}\n".encode(errors="replace"))
        self._log.write(data)
        if self._markers:
            self._markers.feed(data)

    def say(self, text: str) -> None:
        self.write(f"\n{text}\n".encode(errors="backslashreplace"))

    async def not_started(self, process: WorkerProcess) -> Verdict:
        await process.copy_output(self.write)
        how = f"stuck for {START_LIMIT_S:g} s" if process.timed_out else process.how_it_ended
        message = f"pytest did not get through collection: {how}"
        return replace(self._lost(process, message), has_run=False)

    async def run(
        self, process: WorkerProcess, upcoming: Test | None, limit_s: float | None
    ) -> Verdict:
        request = self.request
        # The case's own variables were set at the start, and a conftest.py may have added to them.
        env = {name: value for name, value in request.env.items() if name not in request.case.env}
        order = {"test": self.test.key, "next": upcoming.key if upcoming else (), "env": env}
        self._markers = markers = OutputCheck(self._patterns) if self._patterns else None
        start_s = time.monotonic()
        reply = await process.ask(order, limit_s, self.write)
        duration_s, self._markers = time.monotonic() - start_s, None
        if reply is None:
            verdict = self._timed_out(process) if process.timed_out else self._died(process)
            self.say(f"npuflow: {verdict.message}.")
            return replace(verdict, start_s=start_s, duration_s=duration_s)
        ending, message = _ENDINGS[reply["status"]], reply["message"]
        if marker := markers.finish()[0] if markers and ending is not Ending.FAILED else "":
            ending, message = Ending.FAILED, f"fatal log marker: {marker}"
        return Verdict(
            ending,
            message,
            Outcome.XFAILED if reply["status"] == "xfailed" and not marker else None,
            rc=int(reply["status"] == "failed"),
            start_s=start_s,
            duration_s=duration_s,
            has_run=not reply.get("is_missing"),
            raised=bool(reply.get("raised") or marker),
            ruined_worker=reply.get("is_poisoned", False),
            teardown_error=reply.get("teardown_error", ""),
            ended_shared_fixture=reply.get("ended_shared_fixture", False),
            marker=marker,
            stop=reply.get("stop") or "",
            properties=reply.get("properties", ()),
        )

    def result(self, verdict: Verdict) -> StageResult:
        """This ends the attempt."""
        if self._log:
            self._log.close()
            if self._log.error:
                verdict = replace(INTERRUPTED, machine_fault=f"cannot write to {self._log.error}")
        timed_out = verdict.ending is Ending.TIMED_OUT
        start_s = verdict.start_s or time.monotonic()
        step = self._command
        return StageResult(
            verdict.ending,
            (
                StepResult(
                    step.kind, step.command, verdict.rc, start_s, verdict.duration_s, timed_out
                ),
            ),
            reason="timeout" if timed_out else verdict.message,
            detail=verdict.message,
            outcome=verdict.outcome,
            marker=verdict.marker,
            doubt=Doubt.DAMAGED_PROCESS if verdict.culprit else None,
            culprit=verdict.culprit,
            logged=self._log is not None,
            survivors=verdict.survivors,
            machine_fault=verdict.machine_fault,
        )

    def _timed_out(self, process: WorkerProcess) -> Verdict:
        message = self.request.timeout_detail if self.request.timeout_s else "it took too long"
        return replace(self._lost(process, message), ending=Ending.TIMED_OUT, rc=_TIMED_OUT)

    def _died(self, process: WorkerProcess) -> Verdict:
        return self._lost(process, f"its process ended during the test: {process.how_it_ended}")

    def _lost(self, process: WorkerProcess, message: str) -> Verdict:
        assert process.finished
        if process.finished.shortage:
            return replace(INTERRUPTED, ruined_worker=True, machine_fault=process.finished.shortage)
        return Verdict(
            Ending.FAILED,
            message,
            rc=process.finished.rc or 1,
            raised=True,
            ruined_worker=True,
            survivors=process.finished.survivors,
        )
