"""One command inside a supervisor, from its start until the last of its processes is gone."""

import os
import shutil
import signal
import time
from collections.abc import Mapping
from typing import Any

from npuflow.processes.descendants import Process, signal_groups
from npuflow.processes.output import Log, Markers

SETTLE_S = 0.1  # a child such as `tee` may outlive its command by this much and not count as a leak
TERM_S = 1.0  # from TERM to KILL
KILL_S = 10.0  # from KILL until we give up on a process
MARK = "NPUFLOW_COMMAND_ID"

_CANNOT_START = 127
_TIMED_OUT = 124


class Supervised:
    """`request` is a `processes.commands.Command`, and `reply()` a `Finished`, as JSON objects."""

    def __init__(self, request: dict[str, Any], environ: Mapping[str, str], name: str) -> None:
        self.id: int = request["id"]
        self.mark = f"{MARK}={name}-{self.id}."
        self.pid = 0
        self.rc: int | None = None
        self.peak_bytes = 0
        self.term_at: float | None = None
        """When its remaining processes are, or were, told to end."""
        self._killed_at: float | None = None
        self._started_at = time.monotonic()
        self.deadline = self._started_at + (request["timeout_s"] or float("inf"))
        self._timed_out = self._stopped = self._told = False
        self._leaked = self._survivors = 0
        self._error = ""

        self.pipe, write_end = os.pipe()
        os.set_blocking(self.pipe, False)
        self.at_eof = False
        try:
            os.chdir(request["cwd"])
            env = {**environ, **request["env"], "PWD": request["cwd"], MARK: f"{name}-{self.id}."}
            argv = request["argv"]
            program = (
                (shutil.which(argv[0], path=env.get("PATH")) or argv[0]) if argv else "/bin/sh"
            )
            self.pid = os.posix_spawn(
                program,
                argv or ["sh", "-c", request["shell"]],
                env,
                file_actions=[(os.POSIX_SPAWN_DUP2, write_end, fd) for fd in (1, 2)],
                setsid=True,
                setsigdef=signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP},
            )
        except (OSError, ValueError) as error:
            self.rc, self._error = _CANNOT_START, f"could not start: {error}"
        os.close(write_end)

        # The log is opened only now, to keep it out of the gap between two runs.
        self._log = Log(request["log"], request["append"])
        self._log.write(f"$ {request['shell']}\n".encode(errors="replace"))
        if self._error:
            self._log.write(f"{self._error}\n".encode(errors="replace"))
        self._fatal = Markers(request["fatal_markers"])
        self._skip = Markers(request["skip_markers"])

    def read(self) -> None:
        """Take what the pipe holds, but leave the supervisor time for its other commands."""
        for _ in range(16):
            try:
                data = os.read(self.pipe, 2**16)
            except BlockingIOError:
                return
            if not data:
                self.at_eof = True
                return
            self._log.write(data)
            self._fatal.feed(data)
            self._skip.feed(data)

    def exited(self, status: int, peak_bytes: int) -> None:
        code = os.waitstatus_to_exitcode(status)
        self.rc = code if code >= 0 else 128 - code
        self.peak_bytes = max(self.peak_bytes, peak_bytes)
        self.read()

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

    def stop(self, timed_out: bool) -> None:
        if self.rc is None and self.term_at is None:
            self._timed_out, self._stopped = timed_out, not timed_out
            self.term_at = time.monotonic()

    def sweep(self, processes: list[Process], more_unseen: bool) -> bool:
        """Take the next step in ending these, its processes. Return whether it is over."""
        now = time.monotonic()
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
            self._leaked = 0 if self.cut_short else count
            signal_groups(processes, signal.SIGTERM)
            signal_groups(processes, signal.SIGCONT)
        elif now > self.term_at + TERM_S:
            self._killed_at = self._killed_at or now
            signal_groups(processes, signal.SIGKILL)
        return False

    def reply(self) -> dict[str, Any]:
        self.read()
        os.close(self.pipe)
        self._log.close()
        rc = 128 + signal.SIGKILL if self.rc is None else self.rc
        return {
            "id": self.id,
            "rc": _TIMED_OUT if self._timed_out else rc,
            "started_at": self._started_at,
            "ended_at": time.monotonic(),
            "timed_out": self._timed_out,
            "stopped": self._stopped,
            "peak_bytes": self.peak_bytes,
            "leaked": self._leaked,
            "survivors": self._survivors,
            "fatal_marker": self._fatal.finish(),
            "skip_marker": self._skip.finish(),
            "error": self._error,
            "log_error": self._log.error,
        }
