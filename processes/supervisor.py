"""The supervisor: a small, long-lived process that starts commands and outlives none of them.

It is a subreaper, so whatever a command spawns stays below it, however it detaches. When the
runner hangs up or dies, it ends them all before it lets go of the locks that it holds. It tells the
processes of its commands apart by ancestry, session and mark. A card's supervisor is `exclusive`:
no daemon outlives its command, and nothing at all outlives the last command.

Its parent is a guard, which sleeps unless the supervisor itself is killed. The fork server forks
the guards of all the supervisors that start together.
"""

import ctypes
import os
import select
import signal
import sys
import time
from contextlib import suppress
from typing import NoReturn

from npuflow.processes.channel import Channel
from npuflow.processes.clock import TICK_S, Clock
from npuflow.processes.descendants import Descendants, Process, mark_of
from npuflow.processes.encoding import encoded_variables
from npuflow.processes.messages import (
    Ended,
    Fork,
    Leaving,
    Pause,
    Ready,
    Reply,
    Request,
    SetTimeout,
    Setup,
    Start,
    Started,
    StopCommand,
)
from npuflow.processes.signals import kill_newborns, signal_groups
from npuflow.processes.supervised import KILL_S, Supervised

_PR_SET_CHILD_SUBREAPER = 36
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_SWEEP_EVERY_S = 0.01
_SAMPLE_EVERY_S = 0.5


class _SupervisorLoop:
    def __init__(self, channel: Channel[Reply, Request], setup: Setup) -> None:
        self._channel = channel
        self._setup = setup
        self._environ = encoded_variables(setup.environ)  # once, and not between every two runs
        self._commands: dict[int, Supervised] = {}
        self._owners: dict[tuple[int, bytes], int] = {}
        self._descendants = Descendants()
        self._clock = Clock()
        self._paused: list[Process] = []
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
            if self._closing and self._clock.paused:
                self._pause(False)
            now = self._clock.now()
            for command in self._commands.values():
                if self._closing or now >= command.deadline:
                    command.stop(timed_out=not self._closing)
            self._finish()
            if self._commands and now >= self._sample_at:
                self._sample()
        self._channel.send(Leaving())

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
        if not commands or self._clock.paused:
            return None
        if any(command.term_at is not None for command in commands):
            return 1000 * _SWEEP_EVERY_S
        left_s = min(command.deadline for command in commands) - self._clock.now()
        return 1000 * max(0.0, min(left_s, TICK_S))

    def _obey(self) -> None:
        for request in self._channel.receive():
            match request:
                case Start():
                    self._start(request)
                case StopCommand(id) if id in self._commands:
                    self._commands[id].stop(timed_out=False)
                case SetTimeout(id, timeout_s) if id in self._commands:
                    self._commands[id].set_timeout(timeout_s)
                case Pause(paused):
                    self._pause(paused)
        self._closing |= self._channel.closed

    def _start(self, request: Start) -> None:
        fds = self._channel.take_fds(request.fds)
        command = Supervised(request, fds, self._environ, self._clock)
        if self._commands:
            command.had_neighbours = next(iter(self._commands.values())).had_neighbours = True
        else:
            self._sample_at = self._clock.now() + _SAMPLE_EVERY_S
        self._commands[command.id] = command
        self._channel.send(Started(command.id, command.pid))

    def _pause(self, paused: bool) -> None:
        self._clock.now()
        self._clock.paused = paused
        if not paused:
            signal_groups(self._paused, signal.SIGCONT)
            self._paused = []
            return
        for _ in range(2):  # a process may move to a new group during the first scan
            self._paused += self._descendants.scan()
            signal_groups(self._paused, signal.SIGSTOP)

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
        everyone = members = None
        for command in list(self._commands.values()):
            if command.is_running:
                continue
            if not command.settling or self._may_have_leaked(command):
                if everyone is None or members is None:
                    everyone = self._descendants.scan()
                    members = self._members(everyone)
                own = members[command.id]
                if command.lingers and command.settling and any(each.alive for each in own):
                    if not command.result:
                        self._channel.send(Ended(command.id, command.linger()))
                    continue
                if not self._sweep(command, own, everyone):
                    continue
            self._channel.send(Ended(command.id, self._commands.pop(command.id).finish()))

    def _sweep(self, command: Supervised, own: list[Process], everyone: list[Process]) -> bool:
        """A card's last command also ends what has no known owner, and may not be its own."""
        is_last = self._setup.exclusive and len(self._commands) == 1
        # A process that forks and exits can slip through a scan, but not past wait4.
        unseen = is_last and not self._childless
        to_blame = bool(own) or not command.had_neighbours
        if command.sweep(everyone if is_last else own, unseen, to_blame):
            return True
        if command.killing:
            kill_newborns(_SWEEP_EVERY_S / 5, 0 if is_last else command.id)
        return False

    def _may_have_leaked(self, command: Supervised) -> bool:
        """A cheap test. It lets a build's proper daemon, such as a compiler cache, live on."""
        if self._childless or not command.pid:
            return False
        if self._setup.exclusive or not command.at_eof:
            return True
        if command.ends_with_output:
            return False
        with suppress(ProcessLookupError):
            os.getpriority(os.PRIO_PGRP, command.pid)  # which fails if its group is empty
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

    def _adopter(self, orphan: Process) -> int:
        only = next(iter(self._commands.values()))
        if self._setup.exclusive and not only.had_neighbours:
            return only.id
        return mark_of(orphan.pid, self._setup.ids)

    def _sample(self) -> None:
        for number, processes in self._members(self._descendants.scan()).items():
            command = self._commands[number]
            command.peak_bytes = max(command.peak_bytes, sum(p.rss_bytes for p in processes))
        self._sample_at = self._clock.now() + _SAMPLE_EVERY_S


def _kill_the_rest() -> None:
    give_up_at = time.monotonic() + KILL_S
    with suppress(ChildProcessError):
        while time.monotonic() < give_up_at:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                signal_groups(Descendants().scan(), signal.SIGKILL)
                kill_newborns(_SWEEP_EVERY_S / 5)
                time.sleep(_SWEEP_EVERY_S)


def _become_subreaper() -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        sys.exit(f"npuflow: cannot become a subreaper: {os.strerror(ctypes.get_errno())}")


def _guard(channel: Channel[Reply, Request]) -> None:
    """Inherit the processes of a supervisor that is killed, and end them with the locks held."""
    os.setsid()
    if not isinstance(setup := channel.wait(), Setup):
        return
    channel.take_fds(setup.fds)
    _become_subreaper()
    try:
        if supervisor_pid := os.fork():
            for number in _ENDING_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
            os.waitpid(supervisor_pid, 0)
        else:
            _become_subreaper()
            supervisor = _SupervisorLoop(channel, setup)
            channel.send(Ready())
            # A runner that is stopped, or itself busy writing to us, must not hold up a timeout.
            os.set_blocking(channel.fd, False)
            supervisor.serve()
    finally:
        _kill_the_rest()


def main() -> NoReturn:
    """Be the fork server."""
    channel: Channel[None, Fork] = Channel(int(sys.argv[1]))
    request = channel.wait()
    fds = channel.take_fds(request.supervisors) if request else []
    os.close(channel.fd)
    # When a fork fails, its channel closes with no answer, and the runner says what to do.
    with suppress(BlockingIOError):
        while fds:
            fd = fds.pop(0)
            if not os.fork():
                for other in fds:
                    os.close(other)
                _guard(Channel(fd))
                os._exit(0)
            os.close(fd)
        with suppress(ChildProcessError):
            while True:
                os.wait()
    os._exit(0)


if __name__ == "__main__":
    main()
