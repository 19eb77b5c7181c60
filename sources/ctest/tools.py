"""Start CTest, CMake and the build tool from the run's supervisor, so that none outlives it."""

import shlex
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from tempfile import mkdtemp

from npuflow.processes.commands import Command, Finished
from npuflow.records.logs import log_excerpt
from npuflow.sources.ctest.visible_cards import callers_cards, with_variables
from npuflow.sources.shell import exit_detail, full_disk
from npuflow.sources.source import Host
from npuflow.suites.errors import InputError, MachineError
from npuflow.suites.frozen import frozen


@frozen()
class Call:
    finished: Finished
    log: Path


class Tools:
    def __init__(self, host: Host, env: Mapping[str, str]) -> None:
        self.may_discover = False
        """Discovery may list a test for each card, and keeps that list in the tree for a later
        `ctest`. So it sees the caller's cards, and not only the run's."""
        self.scratch = Path(mkdtemp(dir=host.scratch))
        self._supervisor = host.cpu.supervisor
        self._env = env
        self._callers_cards = callers_cards(host.cards, host.environ)
        self._numbers = count()

    def new_path(self) -> Path:
        return self.scratch / str(next(self._numbers))

    async def call(
        self,
        argv: Sequence[str],
        cwd: Path,
        env: Mapping[str, str] = {},
        timeout_s: float | None = None,
        stdout: Path | None = None,
        log: Path | None = None,
    ) -> Call:
        shell, log = shlex.join(argv), log or self.new_path()
        if self.may_discover:
            argv = with_variables(self._callers_cards, argv)
        if stdout:
            argv = ("/bin/sh", "-c", 'exec "$@" > "$0"', str(stdout), *argv)
        finished = await self._supervisor.run(
            Command(shell, cwd, log, env={**self._env, **env}, timeout_s=timeout_s, argv=argv)
        )
        if fault := machine_fault(finished, cwd):
            raise MachineError(f"{fault}.")
        return Call(finished, log)

    def failed_call(self, message: str) -> Call:
        log = self.new_path()
        log.write_text(f"{message}\n", encoding="utf-8", errors="replace")
        return Call(Finished(1, 0.0, 0.0), log)

    async def output(self, argv: Sequence[str], cwd: Path, env: Mapping[str, str] = {}) -> str:
        """The standard output of a command that must pass."""
        stdout = self.new_path()
        call = await self.call(argv, cwd, env, stdout=stdout)
        if rc := call.finished.rc:
            with call.log.open("ab") as log:
                log.write(stdout.read_bytes() if stdout.exists() else b"")
            raise InputError(
                f"{Path(argv[0]).name} failed with {exit_detail(rc)}:\n{log_excerpt(call.log)}"
            )
        text = stdout.read_text(encoding="utf-8", errors="surrogateescape")
        stdout.unlink()
        return text


def machine_fault(finished: Finished, folder: Path) -> str:
    """What the host did wrong, if the command is not to blame for how it ended."""
    if path := finished.log_error or (full_disk(folder) if finished.rc else ""):
        return f"cannot write to {path}"
    return finished.shortage
