"""The suite that is bisected, and how to find it again in the worktree of another commit."""

import os
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from npuflow.runner.git.checkout import repository_of
from npuflow.runner.git.isolation import WorktreeIsolation
from npuflow.sources.registry import load_suite
from npuflow.suites.case import Case
from npuflow.suites.errors import InputError, NoSuchCaseError
from npuflow.suites.frozen import frozen
from npuflow.suites.suite import Suite

_CACHE_ENTRY = re.compile(r"^([^#/\s\"][^:\n]*):([A-Z]+)=(.*)$", re.MULTILINE)
_SOURCE_FOLDER = "CMAKE_HOME_DIRECTORY"


@frozen()
class BisectTarget:
    top: Path
    """Of the user's checkout."""
    path: Path
    tool_suite: Suite | None = None
    """A suite with no suite file keeps today's settings, since older commits may have none."""
    links: tuple[Path, ...] = ()
    """What git does not track, and each worktree borrows from the checkout."""

    def suite_in(self, isolation: WorktreeIsolation) -> Path | Suite:
        tree = isolation.tree
        for link in self.links:
            isolation.borrow(link)
        path = self._moved(self.path, tree)
        if _cmake_cache(self.path):
            path.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            raise NoSuchCaseError(f"This commit has no {path.name}. If git ignores it, --link it.")
        suite = self._moved_suite(self.tool_suite, tree) if self.tool_suite else load_suite(path)
        if suite.prepare:
            return suite if suite.entries else path
        # With no `prepare` to make them, CMake trees are configured as the user's own.
        builds = [
            self.path if self.tool_suite else self._original(e.template.cwd, tree) / e.settings.dir
            for e in suite.entries
            if e.source == "ctest"
        ]
        commands = [_configure(b.resolve(), lambda p: self._moved(p, tree)) for b in builds]
        return replace(suite, prepare=tuple(filter(None, commands))) if suite.entries else path

    def _moved_suite(self, suite: Suite, tree: Path) -> Suite:
        def moved(case: Case) -> Case:
            return replace(case, cwd=self._moved(case.cwd, tree))

        folder, script = self._moved(suite.folder, tree), suite.env_script
        if script and script.is_relative_to(self.top) and self._moved(script, tree).exists():
            script = self._moved(script, tree)
        return replace(
            suite,
            path=folder,
            folder=folder,
            env_script=script,
            cases=tuple(map(moved, suite.cases)),
            entries=tuple(replace(e, template=moved(e.template)) for e in suite.entries),
            command=(),
            command_end=(),
        )

    def _original(self, path: Path, tree: Path) -> Path:
        return self.top / os.path.relpath(path, tree.resolve())

    def _moved(self, path: Path, tree: Path) -> Path:
        """A build folder may lie beside the checkout. Its twin then lies beside the worktree."""
        if path.is_relative_to(self.top):
            return tree / path.relative_to(self.top)
        return tree.parent / path.name


def target_of(suite: Suite, links: Sequence[Path] = ()) -> BisectTarget:
    has_no_file = bool(suite.entries) and suite.path == suite.folder
    source = _cmake_cache(suite.path).get(_SOURCE_FOLDER)
    try:
        top = repository_of(Path(source[1]) if source else suite.folder).resolve()
    except InputError:
        raise InputError(
            f"{suite.path} is in no git checkout that git can read, so it has no commits to try."
        ) from None
    borrowed = tuple(link.absolute().parent.resolve() / link.name for link in links)
    for link in borrowed:
        if not link.exists() or not link.is_relative_to(top):
            raise InputError(f"--link {link}: name a file or folder inside {top}.")
    return BisectTarget(top, suite.path, suite if has_no_file else None, borrowed)


def _cmake_cache(build: Path) -> dict[str, tuple[str, str]]:
    """Each variable's type and value. Empty for anything but a configured build folder."""
    try:
        text = os.fsdecode((build / "CMakeCache.txt").read_bytes())
    except OSError:
        return {}
    return {name: (kind, value) for name, kind, value in _CACHE_ENTRY.findall(text)}


def _configure(build: Path, moved: Callable[[Path], Path]) -> str | None:
    """The command that configures the twin of `build` as the user configured `build`."""
    cache = _cmake_cache(build)
    if _SOURCE_FOLDER not in cache:
        return None
    source = Path(cache[_SOURCE_FOLDER][1]).resolve()
    twins = {str(folder): str(moved(folder)) for folder in (build, source)}
    folders = re.compile(f"({'|'.join(map(re.escape, twins))})(?![^/;\\s])")
    settings = [
        f"-D{name}:{kind}={folders.sub(lambda found: twins[found[0]], value)}"
        for name, (kind, value) in cache.items()
        if kind not in ("INTERNAL", "STATIC")
    ]
    places = ("-S", twins[str(source)], "-B", twins[str(build)])
    cmake, generator = cache["CMAKE_COMMAND"][1], cache["CMAKE_GENERATOR"][1]
    return shlex.join([cmake, *places, "-G", generator, *settings])
