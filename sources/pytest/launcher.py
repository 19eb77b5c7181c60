"""Start the sessions of one entry, all with the same arguments and seeds."""

import asyncio
import shutil
import sys
import tempfile
from collections.abc import Coroutine, Mapping
from itertools import count
from pathlib import Path
from typing import Any, Literal, TypeVar

from npuflow.devices.named_locks import LOCKS_VARIABLE
from npuflow.sources.executor import Placement
from npuflow.sources.pytest.process import Launch, SessionProcess
from npuflow.sources.pytest.settings import PytestEntry
from npuflow.sources.source import Host
from npuflow.suites.entry import Entry

_T = TypeVar("_T")

Role = Literal["main", "worker", "aside"]

# An id such as test_add[shape3] must mean the same in every worker, shard and resumed run, also
# when the shapes come from a set.
_HASH_SEED = "1"


class Launcher:
    def __init__(self, entry: Entry, host: Host) -> None:
        self.crashes: dict[str, str] = {}
        """By path, the files whose collection kills a session, with what they printed."""
        self.seeds: Mapping[str, int] = {}
        self.basetemp: str | None = None
        self._settings: PytestEntry = entry.settings
        self._entry = entry
        self._environ, self._no_card = host.environ, host.cpu.env
        self._folder = Path(tempfile.mkdtemp(prefix="pytest-", dir=host.scratch))
        self._numbers = count(1)
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(
        self, role: Role, placement: Placement, env: Mapping[str, str], **own: object
    ) -> SessionProcess:
        """worker/__init__.py explains the roles. `own` are settings of this session alone."""
        cards = placement.env if placement.cards else self._no_card
        settings = {
            "role": role,
            "arguments": self._settings.args,
            "card_variables": _card_variables(cards),
            "crashes": self.crashes,
            "seeds": self.seeds,
            "basetemp": self.basetemp,
            "terminal_columns": shutil.get_terminal_size().columns if sys.stdout.isatty() else 0,
            "is_first": False,
            "files": None,
            "lists": False,
            "defers": False,
            "lists_deselected": bool(self._entry.overrides),
            **own,
        }
        env = {**env, **cards}
        if not {**self._environ, **env}.get("PYTHONHASHSEED", "").isdecimal():
            env["PYTHONHASHSEED"] = _HASH_SEED
        stem = self._folder / f"{role}-{next(self._numbers)}"
        launch = Launch(self._settings.program, self._entry.template.cwd, env, stem, settings)
        return SessionProcess(launch, placement)

    def spawn(self, work: Coroutine[None, None, _T]) -> "asyncio.Task[_T]":
        """A task whose error reaches the event loop's handler, even if nobody awaits it."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.result()


async def dismiss(process: SessionProcess) -> None:
    """End a session that has run no test, and whose end must not count."""
    if process.greeting:
        process.tell({"do": "leave"})
    await process.until_gone(10.0 if process.greeting else 0.0)
    await process.copy_output()
    process.close()


def _card_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Those of a placement's variables that say which cards are visible."""
    vendors = env.keys() - {"NPUFLOW_CARD", LOCKS_VARIABLE}
    names = [name for name in vendors if "VISIBLE" in name] or vendors or ["NPUFLOW_CARD"]
    return {name: env[name] for name in names}
