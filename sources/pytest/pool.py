"""An entry's workers: which are alive, which one takes a test, and how their sessions end."""

import asyncio
import os
import secrets
import tempfile
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from npuflow.devices.card import NO_CARD_ENV
from npuflow.sources.executor import Placement
from npuflow.sources.pytest.process import START_LIMIT_S, Launch, WorkerProcess
from npuflow.sources.pytest.source import PytestEntry
from npuflow.sources.source import Host
from npuflow.suites.case import Case
from npuflow.suites.entry import Entry

_T = TypeVar("_T")

_KEPT_OUTPUT_BYTES = 2**20
_LEAST_TEARDOWN_S = 60.0


@dataclass(frozen=True, slots=True)
class Setting:
    """What a process reads once, as it starts. Only tests that agree on it can share a worker."""

    slots: tuple[int, ...]
    env: Mapping[str, str]
    precompiles: bool = False


@dataclass(slots=True, eq=False)
class Worker:
    process: WorkerProcess
    setting: Setting
    files: frozenset[str] | None
    """The only files that it collects. None is the whole suite."""
    is_busy: bool = True
    last: Case | None = None
    """The test that it ran last."""
    limit_s: float | None = None
    """The timeout of that test."""
    expects: Case | None = None
    """The test for which it has kept its fixtures."""
    failures: dict[str | None, str] = field(default_factory=dict)
    """By test id, the cases that have failed in it, any of which may have damaged it."""
    has_just_raised: bool = False
    """Whether the latest of those met an exception other than a failed assertion."""
    ending: "asyncio.Task[SessionEnd] | None" = None


@dataclass(frozen=True, slots=True)
class SessionEnd:
    output: bytes = b""
    teardown_error: str = ""
    fault: str = ""
    """How pytest ended, if that was badly and its tests do not explain it."""


class Tail(bytearray):
    """A sink that keeps the end of what it is given."""

    def __call__(self, data: bytes) -> None:
        self.extend(data)
        del self[:-_KEPT_OUTPUT_BYTES]


class Pool:
    def __init__(self, entry: Entry, host: Host) -> None:
        self.workers: list[Worker] = []
        self.crashes: dict[str, str] = {}
        """By path, the files whose collection kills a worker, with what they printed."""
        self.seed = secrets.randbits(32)
        self.on_session_end: Callable[[Worker, SessionEnd], None] = lambda *_: None
        self._settings: PytestEntry = entry.settings
        self._cwd = entry.template.cwd
        self._folder = Path(tempfile.mkdtemp(prefix="pytest-", dir=host.scratch))
        (self._folder / "coverage").mkdir()
        self._numbers = count(1)
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(
        self,
        setting: Setting,
        placement: Placement,
        files: frozenset[str] | None = None,
        **role: bool,
    ) -> Worker:
        """The worker starts busy. The modules in worker/ say what each `role` means."""
        settings = {
            "arguments": self._settings.args,
            "files": files and sorted(files),
            "crashes": self.crashes,
            "seed": self.seed,
            "coverage_dir": str(self._folder / "coverage"),
            "precompiles": setting.precompiles,
            **role,
        }
        env = {**setting.env, **(placement.env if placement.cards else NO_CARD_ENV)}
        stem = self._folder / f"worker-{next(self._numbers)}"
        launch = Launch(python_of(self._settings), self._cwd, env, stem, settings)
        self.workers.append(Worker(WorkerProcess(launch, placement), setting, files))
        return self.workers[-1]

    def idle(self, setting: Setting) -> list[Worker]:
        return [w for w in self.workers if not (w.is_busy or w.ending) and w.setting == setting]

    async def end(self, worker: Worker, *, is_trusted: bool = True) -> SessionEnd:
        """What goes wrong as a damaged worker ends says nothing about the suite."""
        return await asyncio.shield(self.end_soon(worker, is_trusted=is_trusted))

    def end_soon(self, worker: Worker, *, is_trusted: bool = True) -> "asyncio.Task[SessionEnd]":
        worker.is_busy = False
        worker.ending = worker.ending or self.spawn(self._end(worker, is_trusted))
        return worker.ending

    async def end_idle(self, chosen: Callable[[Worker], bool] = lambda _: True) -> None:
        """This also waits for those that are already ending."""
        if endings := [self.end_soon(w) for w in self.workers if not w.is_busy and chosen(w)]:
            await asyncio.wait(endings)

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

    async def _end(self, worker: Worker, is_trusted: bool) -> SessionEnd:
        end = await _end_session(worker)
        worker.process.close()
        self.workers.remove(worker)
        if worker.last and is_trusted:
            self.on_session_end(worker, end)
        return end


def python_of(settings: PytestEntry) -> str:
    return os.path.expanduser(settings.python or "python")  # noqa: PTH111 - Path drops a "./"


async def _end_session(worker: Worker) -> SessionEnd:
    process, output = worker.process, Tail()
    if process.greeting is None:
        await process.until_gone(patience_s=0)
        await process.copy_output(output)
        return SessionEnd(bytes(output))
    limit_s = max(worker.limit_s or START_LIMIT_S, _LEAST_TEARDOWN_S)
    torn_down = await process.ask({"next": ()}, limit_s, output)
    last_words = await process.ask({}, limit_s, output)
    await process.until_gone()
    await process.copy_output(output)
    assert process.finished
    fault = ""
    if process.timed_out:
        fault = f"still running after {limit_s:g} s"
    elif last_words and not last_words["is_explained"]:
        fault = f"exit {last_words['status']}"
    elif not last_words or not (
        process.finished.stopped or process.finished.rc == last_words["status"]
    ):
        fault = process.how_it_ended
    if not torn_down:
        return SessionEnd(bytes(output), teardown_error=f"its worker was lost: {fault}")
    return SessionEnd(bytes(output), torn_down["teardown_error"], fault)
