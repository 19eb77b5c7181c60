"""The suite that is bisected, and how to find it again in the worktree of another commit."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from npuflow.runner.git.checkout import repository_of
from npuflow.sources.registry import load_suite
from npuflow.sources.source import one_entry_suite
from npuflow.suites.entry import Entry
from npuflow.suites.errors import InputError, NoSuchCaseError
from npuflow.suites.suite import Suite

_CACHE_ENTRY = re.compile(r"^([^#/\s\"][^:\n]*):([A-Z]+)=(.*)$", re.MULTILINE)
_SOURCE_FOLDER = "CMAKE_HOME_DIRECTORY"


@dataclass(frozen=True, slots=True)
class BisectTarget:
    top: Path
    """Of the user's checkout."""
    name: str
    path: Path
    entry: Entry | None = None
    """The one entry of a suite that has no file, as under `npuflow pytest`."""
    links: tuple[Path, ...] = ()
    """What git does not track, and each worktree borrows from the checkout."""

    def suite_in(self, tree: Path) -> Path | Suite:
        for link in self.links:
            self._borrow(link, tree)
        path = self._moved(self.path, tree)
        if self.entry:
            if _cmake_cache(self.path):
                path.mkdir(parents=True, exist_ok=True)
            _must_exist(path)
            suite = one_entry_suite(self.entry.source, self.entry.settings, path, (), ())
        else:
            _must_exist(path)
            suite = load_suite(path)
        if suite.prepare:
            return suite if suite.entries else path
        # With no `prepare` to make them, virtual environments and CMake trees are the user's own.
        folder = self.path if self.path.is_dir() else self.path.parent
        for marker in (*self.top.glob("*/pyvenv.cfg"), *folder.glob("*/pyvenv.cfg")):
            self._borrow(marker.parent, tree)
        builds = [
            self.path if self.entry else self._original(e.template.cwd, tree) / e.settings.dir
            for e in suite.entries
            if e.source == "ctest"
        ]
        commands = [_configure(b.resolve(), lambda p: self._moved(p, tree)) for b in builds]
        return replace(suite, prepare=tuple(filter(None, commands))) if suite.entries else path

    def shadowing(self, files: Iterable[str], tree: Path) -> Path | None:
        """The first of `files` that is the checkout's, although the worktree has its own."""
        for file in (Path(name).resolve() for name in sorted(files) if name.startswith("/")):
            if file.is_relative_to(self.top):
                twin = self._moved(file, tree)
                if twin.exists() and twin.resolve() != file:
                    return file
        return None

    def _original(self, path: Path, tree: Path) -> Path:
        return self.top / os.path.relpath(path, tree.resolve())

    def _moved(self, path: Path, tree: Path) -> Path:
        """A build folder may lie beside the checkout. Its twin then lies beside the worktree."""
        if path.is_relative_to(self.top):
            return tree / path.relative_to(self.top)
        return tree.parent / path.name

    def _borrow(self, path: Path, tree: Path) -> None:
        if not os.path.lexists(link := self._moved(path, tree)):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path)


def target_of(suite: Suite, links: Sequence[Path] = ()) -> BisectTarget:
    entry = suite.entries[0] if suite.entries and not suite.entries[0].prefix else None
    source = _cmake_cache(suite.path).get(_SOURCE_FOLDER) if entry else None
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
    return BisectTarget(top, suite.name, suite.path, entry, borrowed)


def _must_exist(path: Path) -> None:
    if not path.exists():
        raise NoSuchCaseError(f"This commit has no {path.name}. If git ignores it, --link it.")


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
