"""Which cases a set of changed files affects. Where it cannot tell, a case runs."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from npuflow.suites.blocking import blocked, dependents_in
from npuflow.suites.case import Case
from npuflow.suites.suite import Suite

_WORD = re.compile(r"""[^\s'"`=:;,|&<>()]+""")
_LOADED_WITH_A_TEST = ("conftest.py", "__init__.py", "pytest.ini", "pyproject.toml", "setup.cfg")


def affected(suite: Suite, changed: Sequence[Path]) -> dict[str, str]:
    """For each case that must run, why. `changed` are absolute paths."""

    def shown(path: Path) -> str:
        return os.path.relpath(path, suite.folder)

    patterns = {pattern for case in suite.cases for pattern in case.paths} | {*suite.ignore_paths}
    claimed = {path for pattern in patterns for path in _matching(suite.folder, pattern, changed)}
    for path in changed:
        if path in (suite.path, suite.path.resolve(), suite.env_script) or path not in claimed:
            why = "changed, and no case's paths name it" if path not in claimed else "changed"
            return dict.fromkeys((case.id for case in suite.cases), f"{shown(path)} {why}")

    reasons = {name: f"{shown(path)} changed" for name, path in own_changes(suite, changed)}
    # An override may give paths to tests that are not listed yet.
    varied = {e.name for e in suite.entries if any("paths" in o.changes for o in e.overrides)}
    for case in suite.cases:
        if case.placeholder and case.entry in varied:
            reasons.setdefault(case.id, "its tests, and so their paths, are not known yet")
    cases = (replace(c, needs=c.needs + c.companions) if c.companions else c for c in suite.cases)
    for name, cause in list(blocked(reasons, dependents_in(cases).__getitem__)):
        reasons[name] = f"it needs {cause}, which is affected"
    always = {
        case.id: "it has no paths, so it always runs" for case in suite.cases if not case.paths
    }
    return always | reasons


def own_changes(suite: Suite, changed: Sequence[Path]) -> Iterator[tuple[str, Path]]:
    """Each case whose own files or `paths` have changed, with the first such file."""
    patterns = {pattern for case in suite.cases for pattern in case.paths}
    hits = {pattern: _matching(suite.folder, pattern, changed) for pattern in patterns}
    own_file = _OwnFiles(suite.folder, changed).first_of
    for case in suite.cases:
        named = next((hits[pattern][0] for pattern in case.paths if hits[pattern]), None)
        if first := named or own_file(case):
            yield case.id, first


class _OwnFiles:
    """The changed files that a case is written in, or that its commands name.

    They affect it whatever its `paths` say.
    """

    def __init__(self, folder: Path, changed: Iterable[Path]) -> None:
        self._folder = folder
        self._by_name: dict[str, list[Path]] = {}
        for path in changed:
            self._by_name.setdefault(path.name, []).append(path)
        self._of_file, self._of_command = cache(self._defining), cache(self._named)

    def first_of(self, case: Case) -> Path | None:
        file = case.definition.file if case.definition else ""
        found = self._of_file(file) if file else None
        # The command of a listed Python test holds its tool's arguments, which name other files.
        if found or (case.entry and file.endswith(".py")):
            return found
        commands = (step.command for step in (*case.build, *case.run, *case.verify))
        return next(filter(None, map(self._of_command, commands)), None)

    def _defining(self, file: str) -> Path | None:
        own = Path(os.path.normpath(self._folder / file))
        names = _LOADED_WITH_A_TEST if own.suffix == ".py" else ()
        changed = (path for name in (own.name, *names) for path in self._by_name.get(name, ()))
        return next(
            (p for p in changed if p == own or (p.name in names and p.parent in own.parents)), None
        )

    def _named(self, command: str) -> Path | None:
        for word in _WORD.findall(command):
            # The command may change its folder, so any file whose path ends in this way counts.
            end = tuple(part for part in word.split("/") if part not in ("", ".", ".."))[-2:]
            for path in self._by_name.get(end[-1], ()) if end else ():
                if path.parts[-len(end) :] == end:
                    return path
        return None


def _matching(folder: Path, pattern: str, changed: Iterable[Path]) -> list[Path]:
    """A pattern that names a folder names all below it."""
    parts = Path(os.path.normpath(pattern)).parts
    while parts[:1] == ("..",):
        folder, parts = folder.parent, parts[1:]
    if parts[:1] == ("/",):
        folder, parts = Path("/"), parts[1:]
    # Most patterns begin with plain folders, which rule out nearly every file at once.
    plain = next((n for n, part in enumerate(parts) if re.search(r"[*?[]", part)), len(parts))
    start = (*folder.parts, *parts[:plain])
    return [
        path
        for path in changed
        if (path.parts[: len(start)] == start and _match(parts[plain:], path, len(start)))
        or (start[: len(path.parts)] == path.parts and path.is_dir())
    ]


def _match(pattern: Sequence[str], path: Path, start: int) -> bool:
    """Git names a submodule by its folder alone, so a folder matches if a file in it could."""
    names = path.parts
    reached = {start}
    for part in pattern:
        if len(names) in reached and path.is_dir():
            return True
        if part == "**":
            reached = set(range(min(reached), len(names) + 1))
        else:
            reached = {n + 1 for n in reached if n < len(names) and fnmatchcase(names[n], part)}
        if not reached:
            return False
    return True
