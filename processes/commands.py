"""Run shell commands through a supervisor, from an event loop."""

import asyncio
import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from npuflow.processes.children import start_child
from npuflow.processes.descendants import orphans, signal_groups
from npuflow.processes.supervised import KILL_S, MARK
from npuflow.suites.errors import MachineError


@dataclass(frozen=True, slots=True)
class Command:
    shell: str
    cwd: Path
    log: Path
    append: bool = False
    env: Mapping[str, str] = field(default_factory=dict)
    """On top of the supervisor's environment."""
    timeout_s: float | None = None
    fatal_markers: Sequence[str] = ()
    skip_markers: Sequence[str] = ()
    argv: Sequence[str] = ()
    """What to start in place of `/bin/sh -c shell`. The log still shows `shell`."""


@dataclass(frozen=True, slots=True)
class Finished:
    rc: int
    started_at: float
    """By `time.monotonic`, which all processes of a host share."""
    ended_at: float
    """When the last of its processes was gone."""
    timed_out: bool = False
    stopped: bool = False
    peak_bytes: int = 0
    leaked: int = 0
    survivors: int = 0
    """Processes that outlived KILL."""
    fatal_marker: str = ""
    skip_marker: str = ""
    error: str = ""
    """Why it could not start, or was lost."""
    log_error: str = ""


@dataclass(slots=True, eq=False)
class _Running:
    command: Command
    then: Callable[[Finished], None]
    started_at: float
    session: int = 0
    """0 until the supervisor says that it has started."""
    stopped: bool = False


def without_prefect(environ: Mapping[str, str]) -> dict[str, str]:
    """Prefect's variables hold credentials, and would make a case's own flows part of ours."""
    return {name: value for name, value in environ.items() if not name.startswith("PREFECT_")}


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
        """The supervisor keeps `held_fds` open; its commands keep `inherited_fds` open as well."""
        self._name = os.urandom(8).hex()
        self._fds = (*held_fds, *inherited_fds)
        self._setup = {
            "name": self._name,
            "environ": without_prefect(environ),
            "exclusive": exclusive,
            "held_fds": list(held_fds),
        }
        self._ids = count(1)
        self._running: dict[int, _Running] = {}
        self._spawn()

    def connect(self) -> None:
        """Wait until it is up. Apart from the constructor, so that several can start at once."""
        self._channel.send(self._setup)
        if not self._channel.wait():
            raise MachineError(
                f"A supervisor process could not start (exit {self._process.wait()})."
            )
        asyncio.get_running_loop().add_reader(self._channel.fd, self._receive)

    def start(self, command: Command, then: Callable[[Finished], None]) -> None:
        number = next(self._ids)
        self._running[number] = _Running(command, then, time.monotonic())
        self._channel.send(
            {
                "id": number,
                "shell": command.shell,
                "argv": list(command.argv),
                "cwd": str(command.cwd),
                "log": str(command.log),
                "append": command.append,
                "env": dict(command.env),
                "timeout_s": command.timeout_s,
                "fatal_markers": command.fatal_markers,
                "skip_markers": command.skip_markers,
            }
        )

    async def run(self, command: Command) -> Finished:
        finished: asyncio.Future[Finished] = asyncio.get_running_loop().create_future()
        self.start(command, finished.set_result)
        return await asyncio.shield(finished)

    def stop_all(self) -> None:
        for number, running in self._running.items():
            running.stopped = True
            self._channel.send({"stop": number})

    def hang_up(self) -> None:
        """Tell it to end whatever is left, and then itself."""
        asyncio.get_running_loop().remove_reader(self._channel.fd)
        os.close(self._channel.fd)

    def wait(self) -> None:
        self._process.wait()

    def _spawn(self) -> None:
        self._process, self._channel = start_child(
            "npuflow.processes.supervisor", environ=without_prefect(os.environ), fds=self._fds
        )

    def _receive(self) -> None:
        for reply in self._channel.receive():
            if "session" in reply:
                self._running[reply["id"]].session = reply["session"]
            else:
                self._running.pop(reply.pop("id")).then(Finished(**reply))
        if self._channel.closed:
            self._replace()

    def _replace(self) -> None:
        self.hang_up()
        self.wait()
        lost, self._running = list(self._running.values()), {}
        left_in_order = not self._process.returncode
        survivors = _kill_orphans(f"{MARK}={self._name}-", {each.session for each in lost} - {0})
        self._spawn()
        self.connect()
        # A supervisor that left in order never read these. They go first, so that a stop that
        # follows from another's end reaches them.
        unread = [each for each in lost if left_in_order and not (each.session or each.stopped)]
        for each in unread:
            self.start(each.command, each.then)
        for each in lost:
            if each not in unread:
                times = (each.started_at, time.monotonic())
                error = "its supervisor was killed"
                each.then(Finished(128 + signal.SIGKILL, *times, survivors=survivors, error=error))


def _kill_orphans(mark: str, sessions: set[int]) -> int:
    """Kill what is left if the guard died with its supervisor. Return how many survive."""
    give_up_at = time.monotonic() + KILL_S
    while (found := orphans(mark, sessions)) and time.monotonic() < give_up_at:
        sessions = {process.session for process in found}
        signal_groups(found, signal.SIGKILL)
        time.sleep(0.01)
    return len(found)
