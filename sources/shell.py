"""The executor of ordinary cases, whose stages are shell commands."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from npuflow.processes.commands import Command, Finished
from npuflow.records.layout import OUTPUT_VARIABLES, of_step
from npuflow.records.logs import log_tail
from npuflow.records.outcomes import Ending, StepResult
from npuflow.sources.executor import Executor, StageRequest, StageResult
from npuflow.sources.shell_syntax import guarded
from npuflow.suites.case import Stage, Step
from npuflow.suites.suite import Suite

_FULL_DISK_BYTES = 2**16
_SIGNALS = {128 + number: number.name for number in signal.Signals}


def in_shell_of(suite: Suite, command: Command) -> Command:
    return command._replace(argv=(*suite.shell, guarded(command.shell)))


def exit_detail(rc: int) -> str:
    return f"exit {rc} ({_SIGNALS[rc]})" if rc in _SIGNALS else f"exit {rc}"


class ShellExecutor(Executor):
    def __init__(self, suite: Suite) -> None:
        self.suite = suite
        self.stopping = False

    def start(self, request: StageRequest, done: Callable[[StageResult], None]) -> None:
        _Steps(self, request, done).start_next()

    def stop(self) -> None:
        self.stopping = True


class _Steps:
    """Goes through the commands of one stage until one does not pass."""

    def __init__(
        self, executor: ShellExecutor, request: StageRequest, done: Callable[[StageResult], None]
    ) -> None:
        self._executor = executor
        self._request = request
        self._done = done
        self._steps = request.case.steps(request.stage)
        self._results: list[StepResult] = []
        self._leaked = self._device_bytes = 0
        self._spent_s = 0.0
        self._fault = ""
        if request.stage is request.case.stages[0]:
            try:
                request.make_work_dir()
            except OSError as error:
                self._fault = f"{error.filename}: {error.strerror}"

    def start_next(self) -> None:
        request, suite = self._request, self._executor.suite
        step = len(self._results)
        outputs = {name: of_step(request.env[name], step) for name in OUTPUT_VARIABLES}
        limit_s = request.timeout_s if self._is_timed(self._steps[step]) else None
        command = Command(
            self._steps[step].command,
            cwd=request.case.cwd,
            log=request.log,
            append=bool(self._results),
            env={**request.env, **outputs},
            timeout_s=limit_s and max(limit_s - self._spent_s, 1e-3),
            fatal_markers=suite.fatal_markers,
            skip_markers=[suite.skip_marker] if suite.skip_marker else (),
        )
        request.placement.supervisor.start(in_shell_of(suite, command), self._step_ended)

    def _is_timed(self, step: Step) -> bool:
        """A build that was moved to the run stage, for its card, does not use up the run's time."""
        return step.kind != Stage.BUILD or self._request.stage is Stage.BUILD

    def _step_ended(self, finished: Finished) -> None:
        step, request = self._steps[len(self._results)], self._request
        self._results.append(
            StepResult(
                step.kind,
                step.command,
                finished.rc,
                start_s=finished.started_at,
                duration_s=finished.ended_at - finished.started_at,
                timed_out=finished.timed_out,
                peak_bytes=finished.peak_bytes,
            )
        )
        self._leaked += finished.leaked
        self._device_bytes = max(self._device_bytes, finished.device_bytes)
        if self._is_timed(step):
            self._spent_s += self._results[-1].duration_s - finished.paused_s
        ending, reason, detail = self._judge(finished, step.command)
        fault = self._fault or finished.log_error
        if ending is Ending.FAILED:
            fault = fault or full_disk(request.case.cwd) or full_disk(request.log.parents[1])
        fault = fault and f"cannot write to {fault}"
        if finished.shortage:
            fault = f"cannot start a command: {finished.shortage}"
        more = ending is Ending.PASSED and len(self._results) < len(self._steps)
        if fault or (more and self._executor.stopping):
            ending, reason, detail = Ending.INTERRUPTED, "interrupted", fault
        elif more and finished.survivors:
            # Not an interruption: in a run that goes on, that would leave the case with no result.
            ending = Ending.FAILED
            reason = detail = "a process survived KILL, so its later commands were not started"
        elif more:
            self.start_next()
            return
        self._done(
            StageResult(
                ending,
                tuple(self._results),
                reason,
                detail,
                marker=finished.fatal_marker,
                leaked=self._leaked,
                device_memory_bytes=self._device_bytes,
                survivors=finished.survivors,
                machine_fault=fault,
            )
        )

    def _judge(self, finished: Finished, command: str) -> tuple[Ending, str, str]:
        # A signal that stops the run may reach its commands too, as systemd's does.
        if self._executor.stopping and (finished.stopped or finished.rc):
            return Ending.INTERRUPTED, "interrupted", ""
        if finished.timed_out:
            return Ending.TIMED_OUT, "timeout", self._request.timeout_detail
        if finished.stopped:
            return Ending.FAILED, "nonzero rc", "its supervisor was told to stop"
        skips = finished.rc in self._request.case.skip_codes and not finished.error
        if finished.rc and not skips:
            return Ending.FAILED, "nonzero rc", finished.error or exit_detail(finished.rc)
        if finished.fatal_marker:
            reason = f"fatal log marker: {finished.fatal_marker}"
            return Ending.FAILED, reason, reason
        if reason := self._skip_reason(command, finished.rc) if skips else finished.skip_marker:
            return Ending.SKIPPED, reason, reason
        return Ending.PASSED, "", ""

    def _skip_reason(self, command: str, rc: int) -> str:
        """The last line of the step's output. Before that, the log shows the command itself."""
        output = log_tail(self._request.log).rpartition(f"$ {command}".strip())[2]
        return output.strip().rpartition("\n")[2].strip() or exit_detail(rc)


def full_disk(folder: Path) -> str:
    with suppress(OSError):
        disk = os.statvfs(folder)
        free_blocks = disk.f_bavail if os.geteuid() else disk.f_bfree
        no_inodes = disk.f_files and not disk.f_ffree
        writable = disk.f_blocks and not disk.f_flag & os.ST_RDONLY
        if writable and (no_inodes or free_blocks * disk.f_frsize < _FULL_DISK_BYTES):
            return f"{folder}: No space left on device"
    return ""
