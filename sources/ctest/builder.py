"""Build targets, one build at a time, and know which of them are up to date or have failed."""

import asyncio
import fcntl
import os
import re
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from graphlib import TopologicalSorter
from itertools import groupby
from pathlib import Path

from npuflow.sources.ctest.build_tools import BuildTool
from npuflow.sources.ctest.targets import BuildTarget, Targets, ask_for_targets, read_targets
from npuflow.sources.ctest.tools import Call, Tools
from npuflow.suites.errors import InputError

_LOCK_FILE = "CMakeFiles/npuflow.lock"
_LOCK_POLL_S = 0.05
_PROGRESS_POLL_S = 0.02
_LINK = re.compile(r': && (?:(?! && ).)* -o (?:"([^"]+)"|(\S+))')
_HARMLESS_STEP = re.compile(r"^:$|^cd |TEST_TARGET=|_discovery\.cmake")

OnLinked = Callable[[Sequence[str], Path], None]
"""Hears of programs that are complete while their build goes on, and of that build's log."""


@dataclass(frozen=True, slots=True)
class BuildFailure:
    target: str
    call: Call
    """A build of that target alone, so its log holds no other target's errors."""


class Builder:
    def __init__(self, tool: BuildTool, tools: Tools, jobs: int, timeout_s: float | None) -> None:
        self.targets = Targets()
        self.default: set[str] = set()
        self.first: list[str] = []
        """The targets that must be built before any test starts, as their files may be stale."""
        self.tried: set[str] = set()
        self.failures: dict[str, BuildFailure] = {}
        """Also for the targets that depend on one that failed."""
        self.is_whole = False
        """Whether the whole build has ended."""
        self.jobs = jobs
        self.tool = tool
        self._tools = tools
        self._timeout_s = timeout_s
        marks = (_LOCK_FILE, "Testing/Temporary/CTestCostData.txt")
        self._was_used = any((tool.tree / mark).exists() for mark in marks)

    @asynccontextmanager
    async def exclusive(self) -> AsyncIterator[None]:
        """Another entry or another run may be building in the same tree."""
        with (self.tool.tree / _LOCK_FILE).open("a") as lock:
            while True:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    await asyncio.sleep(_LOCK_POLL_S)
            yield

    async def load(self) -> None:
        """Bring the generated files up to date, since they list the tests, and read the targets."""
        tool = self.tool
        try:
            async with self.exclusive():
                ask_for_targets(tool.tree)
                await self._tools.output(tool.regeneration(), tool.tree)
                if (targets := read_targets(tool.tree, tool.config)) is None:
                    await self._tools.output([tool.cmake, "."], tool.tree)
                    targets = read_targets(tool.tree, tool.config)
                self.targets = targets or Targets()
                self.default = await tool.default_targets(self.targets)
        except InputError as error:
            raise InputError(f"{tool.tree}: CMake cannot configure this tree. {error}") from None
        except OSError as error:
            raise InputError(
                f"{error.filename}: {error.strerror}. "
                "Configure the tree again, or use it as it is with --no-build."
            ) from None

    async def set_stale_files_aside(self, programs: Collection[str]) -> set[str]:
        """Any test may read any file, so whatever an earlier build left must be built first.

        The tests' own `programs` are most of a build. Those that are out of date are removed
        instead, so that each can wait for its turn. Return those known to be up to date.
        """
        left = [t for t in self.targets.values() if any(map(_exists, t.artifacts + t.generated))]
        old = [target for target in left if target.name in programs]
        async with self.exclusive():
            commands = await self.tool.pending_commands(old) if old else []
            relinked = set(self._plainly_linked(commands or ()))
            removed = {t.name for t in old if relinked.issuperset(t.artifacts) and not t.generated}
            for name in removed:
                _remove(self.targets[name].artifacts)
        self.first = [t.name for t in left if t.artifacts and t.name not in removed]
        if left or self._was_used:  # a custom target may have written anything
            self.first += (n for n in sorted(self.default) if not self.targets[n].artifacts)
        return set() if commands != [] else {target.name for target in old}

    def _plainly_linked(self, commands: Iterable[str]) -> Iterable[str]:
        """The files linked with no further step but test discovery. Others may copy files."""
        for command in commands:
            steps = command.split(" && ")[2:]
            if (link := _LINK.match(command)) and all(map(_HARMLESS_STEP.search, steps)):
                yield str(self.tool.tree / (link[1] or link[2]))

    def pending(self, names: Iterable[str]) -> list[str]:
        return self.targets.with_dependencies(names, self.tried)

    async def build(self, names: Iterable[str], on_linked: OnLinked | None = None) -> Call | None:
        """Build `first` and `names`. Return the first build that this took, if it took any."""
        pending = self.pending((*self.first, *names))
        graph = {n: set(self.targets[n].dependencies) - self.tried for n in pending}
        ordered = list(TopologicalSorter(graph).static_order())
        is_whole = self.default <= self.tried.union(pending)
        with_all = is_whole and not (self.tried or self.is_whole)
        if not self.tried.issuperset(self.first):
            on_linked = None
        async with self.exclusive():
            first_call = None
            groups = [ordered]
            while groups:
                group = [name for name in groups.pop() if not self._is_blocked(name)]
                if not (group or with_all):
                    continue
                call = await self._call(group, with_all, on_linked)
                first_call = first_call or call
                if call.finished.rc and len(group) == 1 and not with_all:
                    self.failures[group[0]] = BuildFailure(group[0], call)
                elif call.finished.rc:
                    groups += reversed(self._split(group))
                with_all = False
            await self._remove_files_of([name for name in pending if name in self.failures])
        self.tried.update(pending)
        self.is_whole = is_whole
        return first_call

    async def fail(self, names: Collection[str], call: Call) -> None:
        self.failures |= {name: BuildFailure(name, call) for name in names}
        await self._remove_files_of(names)

    async def _remove_files_of(self, names: Iterable[str]) -> None:
        """An object library's files stay: no test reads them, and most of them may be good."""
        for target in (self.targets[name] for name in names):
            if target.kind == "UTILITY":
                for path in await self._custom_outputs(target):
                    path.unlink(missing_ok=True)
            elif target.kind != "OBJECT_LIBRARY":
                _remove(target.artifacts)

    async def _custom_outputs(self, target: BuildTarget) -> list[Path]:
        """The build tool also names the files of the targets that this one depends on."""
        kept = {Path(path) for other in self.targets.values() for path in other.artifacts}
        declared = set(await self.tool.declared_outputs(target)) - kept
        paths = [path for path in declared if path.is_relative_to(self.tool.tree)]
        return [path for path in (*paths, *map(Path, target.generated)) if not path.is_dir()]

    def _is_blocked(self, name: str) -> bool:
        failures = map(self.failures.get, self.targets[name].dependencies)
        if failure := next(filter(None, failures), None):
            self.failures[name] = failure
        return failure is not None

    async def _call(self, names: Sequence[str], with_all: bool, on_linked: OnLinked | None) -> Call:
        goals = [self.targets[n] for n in names if not (with_all and n in self.default)]
        command = self.tool.build(goals, self.jobs, with_all=with_all)
        log = self._tools.new_path()
        progress = self.tool.progress_file(log)
        offset = progress.stat().st_size if progress.exists() else 0
        watcher = on_linked and asyncio.create_task(self._watch(log, offset, on_linked))
        try:
            call = await self._tools.call(
                command, self.tool.tree, timeout_s=self._timeout_s, log=log
            )
        finally:
            if watcher:
                watcher.cancel()
        if call.finished.stopped:
            raise asyncio.CancelledError
        return call

    async def _watch(self, log: Path, offset: int, on_linked: OnLinked) -> None:
        """A line that is missed, as when Ninja shortens its log, only delays a test."""
        while True:
            await asyncio.sleep(_PROGRESS_POLL_S)
            with suppress(OSError), self.tool.progress_file(log).open("rb") as file:
                file.seek(offset)
                lines = b"".join(file.read().rpartition(b"\n")[:2])
                offset += len(lines)
                if lines and (names := self.tool.linked(os.fsdecode(lines), self.targets)):
                    on_linked(names, log)

    def _split(self, names: list[str]) -> list[list[str]]:
        """Smaller builds that tell which of `names` failed. What did compile is not built again."""
        groups: list[list[str]] = []
        for exist, group in groupby(names, lambda n: all(map(_exists, self.targets[n].artifacts))):
            run = list(group)
            groups += [run] if exist else [[name] for name in run]
        half = len(names) // 2
        return groups if len(groups) > 1 else [names[:half], names[half:]]


def _exists(path: str) -> bool:
    return Path(path).exists()


def _remove(paths: Iterable[str]) -> None:
    for path in map(Path, paths):
        path.resolve().unlink(missing_ok=True)  # a library with a version is a link to the file
        path.unlink(missing_ok=True)
