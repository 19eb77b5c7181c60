"""Build targets, one build at a time, and know which of them are up to date or have failed."""

import asyncio
import fcntl
import os
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from graphlib import TopologicalSorter
from itertools import groupby
from pathlib import Path

from npuflow.records.logs import first_error, log_excerpt
from npuflow.sources.ctest.build_tools import BuildTool
from npuflow.sources.ctest.targets import Needs, Targets, ask_for_targets, read_targets
from npuflow.sources.ctest.tools import Call, Tools
from npuflow.suites.errors import InputError
from npuflow.suites.frozen import frozen

_LOCK_FILE = "CMakeFiles/npuflow.lock"
_LOCK_POLL_S = 0.05
_PROGRESS_POLL_S = 0.02

OnLinked = Callable[[], None]
"""Hears that programs are complete while their build goes on."""


@frozen()
class BuildFailure:
    target: str
    call: Call
    """A build of that target alone, so its log holds no other target's errors."""

    def __str__(self) -> str:
        log = self.call.log
        cause = first_error(log) or log_excerpt(log, lines=1)
        if self.call.finished.timed_out:
            cause = "it passed the build's time limit"
        return f'the target "{self.target}" did not build: {cause}'


class Builder:
    def __init__(self, tool: BuildTool, tools: Tools, jobs: int, timeout_s: float | None) -> None:
        self.targets = Targets()
        self.default: set[str] = set()
        """The targets of `all`."""
        self.wanted: set[str] = set()
        """Those, and the others that a test names and that the user has built before."""
        self.base: set[str] = set()
        """The wanted targets that are built before any test starts."""
        self.built: set[str] = set()
        """The targets that are up to date, or have failed."""
        self.failures: dict[str, BuildFailure] = {}
        """Also for the targets that depend on one that failed."""
        self.logs: dict[str, Path] = {}
        self.is_whole = False
        """Whether the last build has ended."""
        self.jobs = jobs
        self.tool = tool
        self._tools = tools
        self._timeout_s = timeout_s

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
                default = await tool.default_targets(self.targets)
        except InputError as error:
            raise InputError(f"{tool.tree}: CMake cannot configure this tree. {error}") from None
        except OSError as error:
            raise InputError(
                f"{error.filename}: {error.strerror}. "
                "Configure the tree again, or use it as it is with --no-build."
            ) from None
        self.default = set(self.targets.with_dependencies(default))
        self.wanted, self.base = set(self.default), set(self.default)

    async def put_off(self, named: Collection[str]) -> set[str]:
        """Take the tests' own programs out of the base, if their builds make no other file.

        Any test may start any program. So one that is out of date is removed until its turn.
        Return the programs that are known to be up to date.
        """
        targets = self.targets
        self.wanted.update(targets.with_dependencies(n for n in named if targets[n].exists))
        programs = [
            targets[name]
            for name in sorted(self.default.intersection(named))
            if targets[name].kind == "EXECUTABLE"
            and not any(Path(file).exists() for file in targets[name].generated)
        ]
        async with self.exclusive():
            late = await self.tool.only_to_link(programs) if programs else []
            first = self.wanted.difference(program.name for program in late or ())
            self.base = set(targets.with_dependencies(first))
            for name in self.wanted - self.base:
                Path(targets[name].artifacts[0]).resolve().unlink(missing_ok=True)
        return {program.name for program in programs} if late is None else set()

    async def find_all_built(self) -> bool:
        """Whether the build tool knows that it has nothing to do."""
        if await self.tool.pending_commands(["all", *sorted(self.wanted - self.default)]) == []:
            self.built, self.is_whole = set(self.wanted), True
            return True
        return False

    def steps(self, names: Iterable[str]) -> int:
        return sum(self.targets[name].steps for name in names)

    @property
    def steps_left(self) -> int:
        return self.steps(self.wanted - self.built)

    def has_built(self, needs: Needs) -> bool:
        if self.is_whole or needs.whole_build:
            return self.is_whole
        return self.base <= self.built and self.built.issuperset(needs.targets)

    async def build(self, names: Iterable[str], on_linked: OnLinked | None = None) -> None:
        """Build the base and `names`."""
        pending = self.targets.with_dependencies((*sorted(self.base), *names), self.built)
        graph = {n: set(self.targets[n].dependencies) - self.built for n in pending}
        groups = [list(TopologicalSorter(graph).static_order())]
        is_last = self.wanted <= self.built.union(pending)
        with_all, first_failed = is_last and not (self.failures or self.is_whole), None
        on_linked = on_linked if self.base <= self.built else None
        async with self.exclusive():
            while groups:
                group = [name for name in groups.pop() if not self._is_blocked(name)]
                if not (group or with_all):
                    continue
                call = await self._call(group, with_all, on_linked)
                if call.finished.rc:
                    first_failed = first_failed or call
                    if len(group) == 1 and not with_all:
                        self.failures[group[0]] = BuildFailure(group[0], call)
                    else:
                        groups += reversed(self._split(group))
                with_all = False
        if first_failed and not self.failures:  # a step that passed only when it was repeated
            self.failures["all"] = BuildFailure("all", first_failed)
        self.built.update(pending)
        self.is_whole = is_last

    def _is_blocked(self, name: str) -> bool:
        failures = map(self.failures.get, self.targets[name].dependencies)
        if failure := next(filter(None, failures), None):
            self.failures[name] = failure
        return failure is not None

    async def _call(self, names: Sequence[str], with_all: bool, on_linked: OnLinked | None) -> Call:
        goals = [self.targets[n] for n in names if not (with_all and n in self.default)]
        command = self.tool.build(goals, self.jobs, with_all=with_all)
        log = self._tools.new_path()
        self.logs = dict.fromkeys(names, log) | self.logs
        progress = self.tool.progress_file(log)
        offset = progress.stat().st_size if progress.exists() else 0
        watcher = on_linked and asyncio.create_task(self._watch(progress, offset, on_linked))
        try:
            return await self._tools.call(
                command, self.tool.tree, timeout_s=self._timeout_s, log=log
            )
        finally:
            if watcher:
                watcher.cancel()

    async def _watch(self, progress: Path, offset: int, on_linked: OnLinked) -> None:
        """A line that is missed, as when Ninja shortens its log, only delays a test."""
        while True:
            await asyncio.sleep(_PROGRESS_POLL_S)
            with suppress(OSError), progress.open("rb") as file:
                file.seek(offset)
                lines = b"".join(file.read().rpartition(b"\n")[:2])
                offset += len(lines)
                if lines and (names := self.tool.linked(os.fsdecode(lines), self.targets)):
                    self.built.update(self.targets.with_dependencies(names, self.built))
                    on_linked()

    def _split(self, names: list[str]) -> list[list[str]]:
        """Smaller builds that tell which of `names` failed. What did compile is not built again."""
        groups: list[list[str]] = []
        for is_suspect, group in groupby(names, self._lacks_its_file):
            run = list(group)
            groups += [[name] for name in run] if is_suspect else [run]
        half = len(names) // 2
        return groups if len(groups) > 1 else [names[:half], names[half:]]

    def _lacks_its_file(self, name: str) -> bool:
        return bool(self.targets[name].artifacts) and not self.targets[name].exists
