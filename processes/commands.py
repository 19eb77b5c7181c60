"""Run shell commands through a supervisor, from an event loop."""

import asyncio
import os
import signal
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from npuflow.processes.channel import Channel
from npuflow.processes.descendants import mark_of, marked, variable_of
from npuflow.processes.fork_server import ForkServer
from npuflow.processes.messages import Command as Command
from npuflow.processes.messages import (
    Ended,
    Leaving,
    Pause,
    Reply,
    Request,
    SetTimeout,
    Setup,
    Start,
    Started,
    StopCommand,
)
from npuflow.processes.messages import Finished as Finished
from npuflow.processes.ports import CARD_PORTS, CPU_PORTS, port_variables
from npuflow.processes.signals import signal_groups
from npuflow.processes.supervised import KILL_S
from npuflow.suites.errors import MachineError

_SET_BY_PYTHON = ("C.UTF-8", "C.utf8", "UTF-8")
_IDS = range(2**61, 2**62)
_IDS_PER_SUPERVISOR = 2**32


@dataclass(slots=True, eq=False)
class Running:
    """A command that has been started."""

    _send: Callable[[Request], None]
    command: Command
    fds: Sequence[int]
    then: Callable[[Finished], None]
    first_port: int | None
    id: int = 0
    started_at: float = 0.0
    pid: int = 0
    """Of its first process, which leads its session. 0 until the supervisor has started it."""
    stopped: bool = False
    device_bytes: int = 0
    """For `Finished`. Whoever samples the cards raises it."""

    def stop(self) -> None:
        """End it with all that it spawned. If it has already ended, this does nothing."""
        self.stopped = True
        self._send(StopCommand(self.id))

    def set_timeout(self, timeout_s: float | None) -> None:
        """Give it this long from now, in place of its own timeout. None is no limit."""
        self._send(SetTimeout(self.id, timeout_s))


def without_prefect(environ: Mapping[str, str]) -> dict[str, str]:
    """The caller's part of `environ`.

    Prefect's variables hold credentials, and would make a case's own flows part of ours. And in
    the C locale Python sets LC_CTYPE for itself, which would change how the cases' tools behave.
    """
    kept = {name: value for name, value in environ.items() if not name.startswith("PREFECT_")}
    ours, callers = os.environ.get("LC_CTYPE"), variable_of(os.getpid(), "LC_CTYPE")
    if ours != callers and ours in _SET_BY_PYTHON and kept.get("LC_CTYPE") == ours:
        del kept["LC_CTYPE"]
        kept |= {} if callers is None else {"LC_CTYPE": callers}
    return kept


def command_ids(pids: Iterable[int]) -> dict[int, int]:
    """For each process, the `Running.id` of the command that it descends from, or 0."""
    return {pid: mark_of(pid, _IDS) for pid in pids}


def start_fork_server() -> ForkServer:
    return ForkServer(without_prefect(os.environ))


class Supervisor:
    """Our end of a supervisor process. If that is killed, its commands fail and another starts."""

    def __init__(
        self,
        environ: Mapping[str, str],
        *,
        exclusive: bool,
        held_fds: Sequence[int] = (),
        inherited_fds: Sequence[int] = (),
    ) -> None:
        """The supervisor keeps `held_fds`, and these first `inherited_fds`, as long as it lives."""
        first_ids = _IDS[::_IDS_PER_SUPERVISOR]
        first_id = first_ids[int.from_bytes(os.urandom(4)) % len(first_ids)]
        ids = range(first_id, first_id + _IDS_PER_SUPERVISOR)
        self._fds = tuple({*held_fds, *inherited_fds})
        self._setup = Setup(ids, without_prefect(environ), exclusive, len(self._fds))
        self._ids = iter(ids)
        self._ports = CARD_PORTS if exclusive else CPU_PORTS
        self.running: dict[int, Running] = {}
        self._channel: Channel[Request, Reply] | None = None
        self._fork_server: ForkServer
        self._left_in_order = False
        self.inherited_fds = inherited_fds
        """Read at each `start`, and may be any descriptors. The command inherits copies, and the
        supervisor keeps copies until the last of the command's processes is gone."""

    @staticmethod
    def spawn(supervisors: Sequence["Supervisor"], fork_server: ForkServer | None = None) -> None:
        """Start their processes, without waiting. Many together cost little more than one."""
        fork_server = fork_server or start_fork_server()
        for each, channel in zip(supervisors, fork_server.fork(len(supervisors)), strict=True):
            each._fork_server, each._channel, each._left_in_order = fork_server, channel, False

    def connect(self) -> None:
        """Wait until it is up. It is spawned first, if need be."""
        if not self._channel:
            self.spawn([self])
        assert self._channel
        self._send(self._setup, self._fds)
        if self._channel.wait() is None:
            raise MachineError(
                "A supervisor process could not start. The host may be short of memory or of "
                "processes: see `ulimit -u`, or use fewer cards."
            )
        asyncio.get_running_loop().add_reader(self._channel.fd, self._receive, self._channel)

    def start(self, command: Command, then: Callable[[Finished], None]) -> Running:
        first_port = self._ports.take()
        ports = port_variables(first_port)
        unset = {name: port for name, port in ports.items() if name not in self._setup.environ}
        # A Path would make the supervisor import pathlib, for which its first command would wait.
        command = command._replace(
            cwd=os.fspath(command.cwd),
            log=os.fspath(command.log),
            raw_output=os.fspath(command.raw_output),
            env={**unset, **command.env},
        )
        running = Running(self._send, command, tuple(self.inherited_fds), then, first_port)
        self._start(running)
        return running

    async def run(self, command: Command) -> Finished:
        finished: asyncio.Future[Finished] = asyncio.get_running_loop().create_future()
        self.start(command, finished.set_result)
        return await asyncio.shield(finished)

    def stop_all(self) -> None:
        for running in self.running.values():
            running.stop()

    def pause(self, paused: bool) -> None:
        """Stop the processes of its commands and their timeouts, or let them go on."""
        self._send(Pause(paused))

    def hang_up(self) -> None:
        """Tell it to end whatever is left, and then itself."""
        if self._channel:
            asyncio.get_running_loop().remove_reader(self._channel.fd)
            self._channel.hang_up()

    def wait(self) -> None:
        """Return once it has gone, after `hang_up`."""
        channel, self._channel = self._channel, None
        if channel:
            # The guard has the other end as well, so this waits for its sweep.
            while not channel.closed:
                channel.receive()
            os.close(channel.fd)
            self._fork_server.supervisor_ended()

    def _send(self, request: Request, fds: Sequence[int] = ()) -> None:
        if self._channel:
            self._channel.send(request, fds)

    def _start(self, running: Running) -> None:
        running.id, running.started_at = next(self._ids), time.monotonic()
        self.running[running.id] = running
        self._send(Start(running.id, running.command, len(running.fds)), running.fds)

    def _end(self, running: Running, finished: Finished) -> None:
        if not finished.lingering:
            self.running.pop(running.id, None)
            self._ports.give_back(running.first_port)
        running.then(finished._replace(device_bytes=running.device_bytes))

    def _receive(self, channel: Channel[Request, Reply]) -> None:
        for reply in channel.receive():
            match reply:
                case Started(id, pid):
                    self.running[id].pid = pid
                case Ended(id, finished):
                    self._end(self.running[id], finished)
                case Leaving():
                    self._left_in_order = True
        if channel.closed:
            self._replace()

    def _replace(self) -> None:
        self.hang_up()
        self.wait()
        lost, self.running = list(self.running.values()), {}
        # A supervisor that left in order never read these. They go first, so that a stop that
        # follows from another's end reaches them.
        unread = [each for each in lost if self._left_in_order and not (each.pid or each.stopped)]
        survivors = _kill_orphans(self._setup.ids)
        self.connect()
        for each in unread:
            self._start(each)
        for each in lost:
            if each not in unread:
                times = (each.started_at, time.monotonic())
                error = "its supervisor was killed"
                killed = Finished(128 + signal.SIGKILL, *times, survivors=survivors, error=error)
                self._end(each, killed)


def suspend(supervisors: Sequence[Supervisor]) -> None:
    """Answer Ctrl-Z: pause every command, and stop this process until it is continued."""
    for supervisor in supervisors:
        supervisor.pause(True)
    handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTSTP)
    signal.signal(signal.SIGTSTP, handler)
    for supervisor in supervisors:
        supervisor.pause(False)


def _kill_orphans(marks: range) -> int:
    """Kill what is left if the guard died with its supervisor. Return how many survive."""
    give_up_at = time.monotonic() + KILL_S
    while (found := marked(lambda pid: mark_of(pid, marks))) and time.monotonic() < give_up_at:
        signal_groups(found, signal.SIGKILL)
        time.sleep(0.01)
    return len(found)
