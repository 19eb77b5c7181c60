"""Run the commands of one stage of one case, and say how the stage ended."""

import hashlib
import os
import re
import signal
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from npuflow.devices.card import Card
from npuflow.history.samples import Past
from npuflow.processes.commands import Command, Finished, Supervisor
from npuflow.records.events import Ending, StageEnded, StageStarted, StepResult
from npuflow.suites.case import DEFAULT_RUN_TIMEOUT_S, Case, Stage, Suite

LOGS = "logs"
WORK = "work"

_FULL_DISK_BYTES = 2**16
_SIGNALS = {128 + number: number.name for number in signal.Signals}


@dataclass(frozen=True, slots=True)
class StageResult:
    event: StageEnded
    survivors: int
    """Processes that could not be killed."""
    machine_fault: str
    """Why the run cannot go on, such as a full disk."""


@dataclass(frozen=True, slots=True)
class RunContext:
    """What the stages of a run share."""

    suite: Suite
    results: Path
    past: Mapping[str, Past]
    origin: float
    """The `time.monotonic` at which the run's clock reads 0."""

    def work_dir(self, case: Case) -> Path:
        return self.results / WORK / file_name(case.id)

    def case_env(self, case: Case) -> dict[str, str]:
        return {
            **case.env,
            "NPUFLOW_CASE": case.name,
            "NPUFLOW_WORK_DIR": str(self.work_dir(case)),
            "NPUFLOW_WORK_ROOT": str(self.results / WORK),
        }


def file_name(case_id: str) -> str:
    """One short path component, whatever the case is called, and another for every case."""
    if re.fullmatch(r"\w[\w.-]{0,119}", case_id, re.ASCII):
        return case_id
    readable = re.sub(r"[^\w.-]+", "_", case_id, flags=re.ASCII)[-100:].strip("_.-")
    return f"{readable or 'case'}~{hashlib.sha256(case_id.encode()).hexdigest()[:10]}"


def log_name(case_id: str, stage: Stage, attempt: int) -> str:
    return f"{LOGS}/{file_name(case_id)}.{stage}{f'.{attempt}' if attempt > 1 else ''}.log"


def card_env(card: Card) -> dict[str, str]:
    return {**card.env, "NPUFLOW_CARD": card.id}


class StageExecution:
    """Starts at once, goes through the steps until one does not pass, and then calls `then`."""

    def __init__(
        self,
        context: RunContext,
        case: Case,
        started: StageStarted,
        supervisor: Supervisor,
        card: Card | None,
        then: Callable[[StageResult], None],
    ) -> None:
        self.stopping = False
        self._context = context
        self._case = case
        self._started = started
        self._supervisor = supervisor
        self._then = then
        self._env = context.case_env(case) | (card_env(card) if card else {})
        self._steps = case.steps(started.stage)
        self._results: list[StepResult] = []
        self._leaked = 0
        self._limit_s, self._learned = self._limit()
        self._fault = ""
        if started.stage is case.stages[0]:
            try:
                context.work_dir(case).mkdir(exist_ok=True)
            except OSError as error:
                self._fault = f"{error.filename}: {error.strerror}"
        self._start_step()

    def _limit(self) -> tuple[float | None, bool]:
        stage = self._started.stage
        timeout = self._case.timeout(stage)
        if timeout != "auto":
            return timeout, False
        past = self._context.past.get(self._case.id)
        if learned_s := past and past.timeout_s(stage):
            return learned_s, True
        return (DEFAULT_RUN_TIMEOUT_S if stage is Stage.RUN else None), False

    def _start_step(self) -> None:
        suite = self._context.suite
        spent_s = sum(step.duration_s for step in self._results)
        command = Command(
            self._steps[len(self._results)].command,
            cwd=self._case.cwd,
            log=self._context.results / self._started.log,
            append=bool(self._results),
            env=self._env,
            timeout_s=self._limit_s and max(self._limit_s - spent_s, 1e-3),
            fatal_markers=suite.fatal_markers,
            skip_markers=[suite.skip_marker] if suite.skip_marker else (),
        )
        self._supervisor.start(command, self._step_ended)

    def _step_ended(self, finished: Finished) -> None:
        step, origin = self._steps[len(self._results)], self._context.origin
        self._results.append(
            StepResult(
                step.kind,
                step.command,
                finished.rc,
                start_s=finished.started_at - origin,
                duration_s=finished.ended_at - finished.started_at,
                timed_out=finished.timed_out,
                peak_bytes=finished.peak_bytes,
            )
        )
        self._leaked += finished.leaked
        ending, reason, detail = self._judge(finished)
        fault = self._fault or finished.log_error
        if ending is Ending.FAILED:
            fault = fault or _full_disk(self._case.cwd) or _full_disk(self._context.results)
        more = ending is Ending.PASSED and len(self._results) < len(self._steps)
        if fault or (more and self.stopping):
            ending, reason, detail = Ending.INTERRUPTED, "interrupted", fault
        elif more and finished.survivors:
            # Not an interruption: in a run that goes on, that would leave the case with no result.
            ending = Ending.FAILED
            reason = detail = "a process survived KILL, so its later commands were not started"
        elif more:
            self._start_step()
            return
        event = StageEnded(
            at_s=finished.ended_at - origin,
            case=self._started.case,
            stage=self._started.stage,
            attempt=self._started.attempt,
            ending=ending,
            steps=tuple(self._results),
            reason=reason,
            detail=detail,
            leaked=self._leaked,
        )
        self._then(StageResult(event, finished.survivors, fault))

    def _judge(self, finished: Finished) -> tuple[Ending, str, str]:
        # A signal that stops the run may reach its commands too, as systemd's does.
        if self.stopping and (finished.stopped or finished.rc):
            return Ending.INTERRUPTED, "interrupted", ""
        if finished.timed_out:
            learned = ", the limit learned from its history" if self._learned else ""
            return Ending.TIMED_OUT, "timeout", f"still running after {self._limit_s:g} s{learned}"
        if finished.stopped:
            return Ending.FAILED, "nonzero rc", "its supervisor was told to stop"
        if finished.rc:
            by_signal = f" ({_SIGNALS[finished.rc]})" if finished.rc in _SIGNALS else ""
            return Ending.FAILED, "nonzero rc", finished.error or f"exit {finished.rc}{by_signal}"
        if finished.fatal_marker:
            reason = f"fatal log marker: {finished.fatal_marker}"
            return Ending.FAILED, reason, reason
        if finished.skip_marker:
            return Ending.SKIPPED, finished.skip_marker, finished.skip_marker
        return Ending.PASSED, "", ""


def _full_disk(folder: Path) -> str:
    with suppress(OSError):
        disk = os.statvfs(folder)
        free_blocks = disk.f_bavail if os.geteuid() else disk.f_bfree
        no_inodes = disk.f_files and not disk.f_ffree
        writable = disk.f_blocks and not disk.f_flag & os.ST_RDONLY
        if writable and (no_inodes or free_blocks * disk.f_frsize < _FULL_DISK_BYTES):
            return f"{folder}: No space left on device"
    return ""
