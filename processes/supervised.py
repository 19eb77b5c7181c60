"""One command inside a supervisor, from its start until the last of its processes is gone."""

import os
import signal
import time
from collections.abc import Mapping

from npuflow.processes.clock import Clock
from npuflow.processes.descendants import Process, descendant, pass_on_mark
from npuflow.processes.encoding import encoded, encoded_variables
from npuflow.processes.markers import OutputCheck
from npuflow.processes.messages import Finished, Start
from npuflow.processes.output import Log
from npuflow.processes.shortages import check_open_files, shortage
from npuflow.processes.signals import send_signal, signal_groups

SETTLE_S = 0.1  # a child such as `tee` may outlive its command by this much and not count as a leak
TERM_S = 1.0  # from TERM to KILL
KILL_S = 10.0  # from KILL until we give up on a process
RAW_BYTES = 256 * 2**20  # more would let one test fill the disk

_CANNOT_START = 127
_TIMED_OUT = 124
_ALL_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}


class Supervised:
    def __init__(
        self, request: Start, fds: list[int], environ: Mapping[bytes, bytes], clock: Clock
    ) -> None:
        """`fds` are kept open until `finish`."""
        self.id, command = request.id, request.command
        self.pid = 0
        self.pipe = -1
        self.at_eof = True
        self.rc: int | None = None
        self.peak_bytes = 0
        self.had_neighbours = False
        self.lingers = command.lingers
        self.result: Finished | None = None
        self.ends_with_output = command.ends_with_output
        self.term_at: float | None = None
        """When its remaining processes are, or were, told to end. By `clock`, like `deadline`."""
        self._killed_at: float | None = None
        self._clock = clock
        self._began, self._started_at = clock.now(), time.monotonic()
        self.set_timeout(command.timeout_s or None)
        self._timeout_signal, self._grace_s = command.timeout_signal, command.grace_s
        self._timed_out = self._stopped = self._told = False
        self._leaked = self._survivors = self._signal = 0
        self._error = self._shortage = ""
        self._fds = fds
        try:
            self._spawn(request, environ)
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and isinstance(error.filename, bytes):
                error.filename = os.fsdecode(error.filename)
            self.rc, self._error = _CANNOT_START, f"could not start: {error}"
            self._shortage = shortage(error)

        # The log is opened only now, to keep it out of the gap between two runs.
        self._log = Log(command.log, command.append)
        self._log.write(f"$ {command.shell}\n".encode(errors="replace"))
        if self._error:
            self._log.write(f"{self._error}\n".encode(errors="replace"))
        self._raw = Log(command.raw_output, False, RAW_BYTES) if command.raw_output else None
        self._check = OutputCheck(command.fatal_markers, command.skip_markers)

    def _spawn(self, request: Start, environ: Mapping[bytes, bytes]) -> None:
        command, cwd = request.command, os.fspath(request.command.cwd)
        os.chdir(encoded(cwd))
        own = {**command.env, "PWD": cwd, **pass_on_mark(self.id)}
        env = {**environ, **encoded_variables(own)}
        os.putenv("PATH", env.get(b"PATH", os.defpath))  # which is where posix_spawnp looks
        self.pipe, write_end = os.pipe()
        try:
            check_open_files(write_end, missing=request.fds - len(self._fds))
            os.set_blocking(self.pipe, False)
            for fd in self._fds:
                os.set_inheritable(fd, True)
            argv = [encoded(word) for word in command.argv or ("sh", "-c", command.shell)]
            self.pid = os.posix_spawnp(
                argv[0] if command.argv else "/bin/sh",
                argv,
                env,
                file_actions=[(os.POSIX_SPAWN_DUP2, write_end, fd) for fd in (1, 2)],
                setsid=True,
                setsigdef=_ALL_SIGNALS,
            )
            self.at_eof = False
        finally:
            os.close(write_end)
            for fd in self._fds:
                os.set_inheritable(fd, False)

    def read(self) -> None:
        """Take what the pipe holds, but leave the supervisor time for its other commands."""
        for _ in range(0 if self.at_eof else 16):
            try:
                data = os.read(self.pipe, 2**16)
            except BlockingIOError:
                return
            if not data:
                self.at_eof = True
                return
            self._log.write(data)
            if self._raw:
                self._raw.write(data)
            self._check.feed(data)

    def exited(self, status: int, peak_bytes: int) -> None:
        code = os.waitstatus_to_exitcode(status)
        self.rc = code if code >= 0 else 128 - code
        self._signal = max(-code, 0)
        self.peak_bytes = max(self.peak_bytes, peak_bytes)
        self._end_grace()
        self.read()

    @property
    def is_running(self) -> bool:
        return self.term_at is None and (
            self.rc is None or (self.ends_with_output and not self.at_eof)
        )

    @property
    def cut_short(self) -> bool:
        return self._timed_out or self._stopped

    @property
    def settling(self) -> bool:
        """Whether it has exited by itself, and nothing that it left has been told to end."""
        return self.rc is not None and not self.cut_short and not self._told

    @property
    def killing(self) -> bool:
        return self._killed_at is not None

    def set_timeout(self, timeout_s: float | None) -> None:
        self.deadline = float("inf") if timeout_s is None else self._clock.now() + timeout_s

    def stop(self, timed_out: bool) -> None:
        if self.is_running:
            self._timed_out, self._stopped = timed_out, not timed_out
            self.term_at = self._clock.now()
            if timed_out and self._timeout_signal and self.rc is None:
                send_signal(descendant(self.pid), self._timeout_signal)
                self.term_at += self._grace_s
        elif not timed_out:
            self.lingers = False
            self._end_grace()

    def _end_grace(self) -> None:
        if self._timed_out and self.term_at is not None:
            self.term_at = min(self.term_at, self._clock.now())

    def sweep(self, processes: list[Process], more_unseen: bool, to_blame: bool) -> bool:
        """Take the next step in ending these processes. Return whether it is over."""
        now = self._clock.now()
        if self.term_at is None:
            self.term_at = now + SETTLE_S
        if not processes and not more_unseen and self.rc is not None:
            return True
        count = sum(process.alive for process in processes) or 1
        # Only a KILL that was sent can be survived, however long this process was held up.
        if self._killed_at is not None and now > self._killed_at + KILL_S:
            self._survivors = count
            return True
        if now >= self.term_at and not self._told:
            self._told = True
            self._leaked = count if to_blame and not self.cut_short else 0
            signal_groups(processes, signal.SIGTERM)
            signal_groups(processes, signal.SIGCONT)
        elif now > self.term_at + TERM_S:
            self._killed_at = self._killed_at or now
            signal_groups(processes, signal.SIGKILL)
        return False

    def linger(self) -> Finished:
        """Give the result now, and keep the descriptors for as long as its processes live."""
        self.set_timeout(None)
        self.result = self._result()
        return self.result._replace(lingering=True)

    def finish(self) -> Finished:
        result = self.result or self._result()
        for fd in {self.pipe, *self._fds} - {-1}:
            os.close(fd)
        return result._replace(survivors=self._survivors)

    def _result(self) -> Finished:
        self.read()
        logs = [self._log, self._raw] if self._raw else [self._log]
        for log in logs:
            log.close()
        rc = 128 + signal.SIGKILL if self.rc is None else self.rc
        fatal_marker, skip_marker = self._check.finish()
        if self._raw and self._raw.left_out and not fatal_marker:
            fatal_marker = f"it printed over {RAW_BYTES >> 20} MiB, too much to be searched"
        ran_s, ended_at = self._clock.now() - self._began, time.monotonic()
        return Finished(
            _TIMED_OUT if self._timed_out else rc,
            self._started_at,
            ended_at,
            timed_out=self._timed_out,
            stopped=self._stopped,
            peak_bytes=self.peak_bytes,
            leaked=self._leaked,
            fatal_marker=fatal_marker,
            skip_marker=skip_marker,
            error=self._error,
            log_error=max(log.error for log in logs),
            shortage=self._shortage,
            paused_s=max(0.0, round(ended_at - self._started_at - ran_s, 2)),
            signal=self._signal,
        )
