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
from npuflow.processes.descendants import signal_each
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
        self._running: dict[int, tuple[float, Callable[[Finished], None]]] = {}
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
        self._running[number] = (time.monotonic(), then)
        self._channel.send(
            {
                "id": number,
                "shell": command.shell,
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
        for number in self._running:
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
            _, then = self._running.pop(reply.pop("id"))
            then(Finished(**reply))
        if self._channel.closed:
            self._replace()

    def _replace(self) -> None:
        self.hang_up()
        self.wait()
        survivors = _kill_marked(f"{self._name}-")
        lost, self._running = self._running, {}
        self._spawn()
        self.connect()
        for started_at, then in lost.values():
            rc, error = 128 + signal.SIGKILL, "its supervisor was killed"
            then(Finished(rc, started_at, time.monotonic(), survivors=survivors, error=error))


def _kill_marked(prefix: str) -> int:
    """Kill the orphans of a dead supervisor, known by their mark. Return how many survive."""
    import psutil  # slow to import, and needed only here

    give_up_at = time.monotonic() + KILL_S
    while True:
        pids = [
            process.pid
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get(MARK, "").startswith(prefix)
        ]
        if not pids or time.monotonic() > give_up_at:
            return len(pids)
        signal_each(pids, signal.SIGKILL)
        time.sleep(0.01)
