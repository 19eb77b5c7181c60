"""Run one test in a worker, and turn what happens into a log and a result."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from npuflow.devices.named_locks import LOCKS_VARIABLE
from npuflow.processes.markers import OutputCheck
from npuflow.processes.output import Log
from npuflow.records.outcomes import FAILED_ENDINGS, Doubt, Ending, Outcome, Raised, StepResult
from npuflow.sources.executor import Placement, StageRequest, StageResult
from npuflow.sources.pytest.batches import SentBatch
from npuflow.sources.pytest.collected import CollectedTest
from npuflow.sources.pytest.process import Message, SessionProcess
from npuflow.suites.case import Case
from npuflow.suites.text import counted

_TIMED_OUT = 124
_NO_WAIT_S = 0.01
_ENDINGS = {
    "passed": Ending.PASSED,
    "failed": Ending.FAILED,
    "skipped": Ending.SKIPPED,
    "xfailed": Ending.SKIPPED,
}


@dataclass(slots=True)
class TestVerdict:
    ending: Ending
    message: str = ""
    outcome: Outcome | None = None
    rc: int = 0
    start_s: float = 0.0
    duration_s: float = 0.0
    reply: Message = field(default_factory=dict)
    """What worker/running.py has said. It is empty if the process was lost."""
    by: str = ""
    """The name of the session."""
    is_lost: bool = False
    marker: str = ""
    doubt: Doubt | None = None
    culprit: str = ""
    cards_wanted: int = 0
    survivors: int = 0
    machine_fault: str = ""

    @property
    def has_failed(self) -> bool:
        return self.ending in FAILED_ENDINGS

    @property
    def ruins_worker(self) -> bool:
        return self.is_lost or "is_poisoned" in self.reply

    @property
    def is_shared_error(self) -> bool:
        """Whether it may come from what earlier tests did, so that no second try would meet it."""
        is_shared = "ended_shared_fixture" in self.reply and "teardown_error" in self.reply
        return is_shared and not self.ruins_worker


class TestAttempt:
    """One attempt at a stage. Only output makes a log file."""

    def __init__(
        self, request: StageRequest, test: CollectedTest, fatal_markers: Sequence[str]
    ) -> None:
        self.request = request
        self.test = test
        self.batch: SentBatch | None = None
        """The batch in which the test has started, if it has."""
        self._began_s = time.monotonic()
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

    def not_started(self, process: SessionProcess) -> TestVerdict:
        self.write(bytes(process.tail))
        return _lost(process, f"pytest did not get through collection: {process.how_it_ended}")

    async def run(
        self, process: SessionProcess, order: Message, limit_s: float | None
    ) -> TestVerdict:
        request = self.request
        reply: Message | None = {}
        self._markers = OutputCheck(self._patterns) if self._patterns else None
        start_s, process.log = time.monotonic(), self.write
        if batch := self.batch:
            start_s, self.batch = batch.since_s, None
            if batch.output:
                self.write(bytes(batch.output))
            if (reply := await batch.last_reply(limit_s)) == {}:
                request.make_work_dir()
        if reply == {}:
            env = variables_of_test(request.env, request.case, request.placement)
            reply = await process.ask({"do": "run", "env": env, **order}, limit_s)
        process.log = process.tail
        verdict = self._verdict_without_reply(process) if reply is None else self.verdict(reply)
        verdict.start_s, verdict.duration_s = start_s, time.monotonic() - start_s
        verdict.by, self._markers = process.name, None
        return verdict

    def verdict(self, reply: Message) -> TestVerdict:
        status = reply["status"]
        verdict = TestVerdict(_ENDINGS[status], reply["message"], rc=int(status == "failed"))
        verdict.reply = reply
        if self._markers and status != "failed" and (marker := self._markers.finish()[0]):
            message = f"fatal log marker: {marker}"
            return replace(verdict, ending=Ending.FAILED, message=message, marker=marker)
        if status == "xfailed":
            verdict.outcome = Outcome.XFAILED
        elif status == "passed" and (reruns := reply.get("reruns")):
            verdict.outcome = Outcome.FLAKY
            verdict.message = f"passed after {counted(reruns, 'rerun')} in pytest"
        return verdict

    def result(self, verdict: TestVerdict) -> StageResult:
        """This ends the attempt."""
        if self._log:
            self._log.close()
            if self._log.error:
                verdict = interrupted(f"cannot write to {self._log.error}")
        timed_out = verdict.ending is Ending.TIMED_OUT
        start_s, step = verdict.start_s or time.monotonic(), self._command
        waited_s = start_s - self._began_s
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
            worker_start_s=waited_s if waited_s > _NO_WAIT_S else 0.0,
            error=self._raised(verdict.reply["error"]) if "error" in verdict.reply else None,
            device_memory_bytes=verdict.reply.get("device_memory_bytes", 0),
            doubt=verdict.doubt,
            culprit=verdict.culprit,
            cards_wanted=verdict.cards_wanted,
            logged=self._log is not None,
            survivors=verdict.survivors,
            machine_fault=verdict.machine_fault,
        )

    def _raised(self, error: Message) -> Raised:
        file = error.get("file", "").removeprefix(f"{self.request.case.cwd}/")
        return Raised(error.get("type", ""), file and f"{file}:{error['line']}", error["message"])

    def _verdict_without_reply(self, process: SessionProcess) -> TestVerdict:
        if process.timed_out:
            message = self.request.timeout_detail if self.request.timeout_s else "it took too long"
            verdict = replace(_lost(process, message), ending=Ending.TIMED_OUT, rc=_TIMED_OUT)
        else:
            verdict = _lost(process, f"its process ended during the test: {process.how_it_ended}")
        self.say(f"npuflow: {verdict.message}.")
        return verdict


def variables_of_test(env: Mapping[str, str], case: Case, placement: Placement) -> dict[str, str]:
    """The others were set as the process started, and a conftest.py may have changed them."""
    return {
        name: value
        for name, value in env.items()
        if name not in case.env and (name not in placement.env or name == LOCKS_VARIABLE)
    }


def interrupted(machine_fault: str = "") -> TestVerdict:
    return TestVerdict(Ending.INTERRUPTED, "interrupted", machine_fault=machine_fault)


def _lost(process: SessionProcess, message: str) -> TestVerdict:
    finished = process.finished
    assert finished
    if finished.shortage:
        return replace(interrupted(finished.shortage), is_lost=True)
    rc = finished.rc or 1
    return TestVerdict(Ending.FAILED, message, rc=rc, is_lost=True, survivors=finished.survivors)
