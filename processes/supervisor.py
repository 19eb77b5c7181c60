"""The supervisor: a small, long-lived process that starts commands and outlives none of them.

It is a subreaper, so whatever a command spawns stays below it, however it detaches. When the
runner's socket closes, for any reason, it ends them all before it lets go of the locks that it
inherited. A card's supervisor is `exclusive`: it has one command at a time, which owns every
process below. The CPU pools share one, which tells processes apart by ancestry, session and mark.
Its parent is a guard, which sleeps unless the supervisor itself is killed.
"""

import ctypes
import os
import resource
import select
import signal
import sys
import time
from contextlib import suppress
from typing import Any, NoReturn

from npuflow.processes.channel import Channel
from npuflow.processes.descendants import (
    Process,
    carries,
    descendants,
    kill_newborns,
    signal_groups,
)
from npuflow.processes.supervised import KILL_S, Supervised

_PR_SET_CHILD_SUBREAPER = 36
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_SWEEP_EVERY_S = 0.01
_SAMPLE_EVERY_S = 0.5


class _Supervisor:
    def __init__(self, channel: Channel, setup: dict[str, Any]) -> None:
        self._channel = channel
        self._name: str = setup["name"]
        self._environ: dict[str, str] = setup["environ"]
        self._exclusive: bool = setup["exclusive"]
        self._commands: dict[int, Supervised] = {}
        self._owners: dict[tuple[int, bytes], int] = {}
        self._strangers: set[int] = set()
        self._sample_at = 0.0
        self._childless = True
        self._closing = False

        self._wakeup, wakeup_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup_end, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in _ENDING_SIGNALS:
            signal.signal(number, self._close)

    def serve(self) -> None:
        while self._commands or not self._closing:
            self._wait()
            self._reap()
            now = time.monotonic()
            for command in self._commands.values():
                if self._closing or now >= command.deadline:
                    command.stop(timed_out=not self._closing)
            self._finish()
            if self._commands and now >= self._sample_at:
                self._sample()

    def _close(self, *_: object) -> None:
        self._closing = True

    def _wait(self) -> None:
        pipes = {command.pipe: command for command in self._commands.values() if not command.at_eof}
        poll = select.poll()
        for fd in (self._wakeup, *pipes):
            poll.register(fd, select.POLLIN)
        if not self._closing:
            writable = select.POLLOUT if self._channel.unsent else 0
            poll.register(self._channel.fd, select.POLLIN | writable)
        for fd, events in poll.poll(self._patience_ms()):
            if fd == self._wakeup:
                os.read(fd, 4096)
            elif fd in pipes:
                pipes[fd].read()
            elif events == select.POLLOUT:
                self._channel.flush()
            else:
                self._obey()

    def _patience_ms(self) -> float | None:
        commands = self._commands.values()
        if not commands:
            return None
        if any(command.term_at is not None for command in commands):
            return 1000 * _SWEEP_EVERY_S
        until = min(self._sample_at, *(command.deadline for command in commands))
        return 1000 * max(0.0, until - time.monotonic())

    def _obey(self) -> None:
        for request in self._channel.receive():
            if "stop" not in request:
                self._start(request)
            elif command := self._commands.get(request["stop"]):
                command.stop(timed_out=False)
        self._closing |= self._channel.closed

    def _start(self, request: dict[str, Any]) -> None:
        if self._commands:
            _allow_open_files(2 * len(self._commands) + 64)
        else:
            self._sample_at = time.monotonic() + _SAMPLE_EVERY_S
        command = self._commands[request["id"]] = Supervised(request, self._environ, self._name)
        self._channel.send({"id": command.id, "session": command.pid})

    def _reap(self) -> None:
        leaders = {command.pid: command for command in self._commands.values()}
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                self._childless = True
                return
            if not pid:
                self._childless = False
                return
            if pid in leaders and leaders[pid].rc is None:
                leaders[pid].exited(status, 1024 * usage.ru_maxrss)

    def _finish(self) -> None:
        members = None
        for command in list(self._commands.values()):
            if command.term_at is None and command.rc is None:
                continue
            if not command.settling or self._may_have_leaked(command):
                members = members or self._members(descendants())
                # A process that forks and exits can slip through a scan, but not past wait4.
                unseen = self._exclusive and not self._childless
                if not command.sweep(members[command.id], unseen):
                    if unseen and command.killing:
                        kill_newborns(_SWEEP_EVERY_S / 5)
                    continue
            self._channel.send(self._commands.pop(command.id).reply())

    def _may_have_leaked(self, command: Supervised) -> bool:
        """A cheap test. It lets a build's proper daemon, such as a compiler cache, live on."""
        if self._childless or not command.pid:
            return False
        if self._exclusive or not command.at_eof:
            return True
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(command.pid, 0)
            return True
        return False

    def _members(self, processes: list[Process]) -> dict[int, list[Process]]:
        members: dict[int, list[Process]] = {number: [] for number in self._commands}
        sessions = {command.pid: number for number, command in self._commands.items()}
        by_pid: dict[int, int] = {}
        owners = {}
        for process in processes:
            key = (process.pid, process.started)
            owner = self._owners.get(key) or by_pid.get(process.parent)
            owner = owner or sessions.get(process.session) or self._adopter(process)
            if owner:
                owners[key] = by_pid[process.pid] = owner
                members.get(owner, []).append(process)
        self._owners = owners
        return members

    def _adopter(self, orphan: Process) -> int | None:
        for number, command in self._commands.items():
            if self._exclusive or carries(orphan.pid, command.mark):
                return number
        return None

    def _sample(self) -> None:
        for number, processes in self._members(descendants(self._strangers)).items():
            command = self._commands[number]
            command.peak_bytes = max(command.peak_bytes, sum(p.rss_bytes for p in processes))
        self._sample_at = time.monotonic() + _SAMPLE_EVERY_S


def _allow_open_files(count: int) -> None:
    """Commands inherit the limit, so it is raised only if need be."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * count, hard), hard))


def _kill_the_rest() -> None:
    give_up_at = time.monotonic() + KILL_S
    with suppress(ChildProcessError):
        while time.monotonic() < give_up_at:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                signal_groups(descendants(), signal.SIGKILL)
                kill_newborns(_SWEEP_EVERY_S / 5)
                time.sleep(_SWEEP_EVERY_S)


def _become_subreaper() -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        sys.exit(f"npuflow: cannot become a subreaper: {os.strerror(ctypes.get_errno())}")


def _guard(supervisor: int) -> NoReturn:
    """Inherit the processes of a supervisor that is killed, and end them with the locks held."""
    for number in _ENDING_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    _, status = os.waitpid(supervisor, 0)
    _kill_the_rest()
    os._exit(bool(status))


def main() -> None:
    _become_subreaper()
    if supervisor_pid := os.fork():
        _guard(supervisor_pid)
    _become_subreaper()
    channel = Channel(int(sys.argv[1]))
    if not (setup := channel.wait()):
        return
    for fd in (channel.fd, *setup["held_fds"]):
        os.set_inheritable(fd, False)
    supervisor = _Supervisor(channel, setup)
    channel.send({"ready": True})
    # A runner that is stopped, or itself busy writing to us, must not hold up a timeout.
    os.set_blocking(channel.fd, False)
    try:
        supervisor.serve()
    finally:
        _kill_the_rest()


if __name__ == "__main__":
    main()
