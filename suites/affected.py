"""Which cases a set of changed files affects. Where it cannot tell, a case runs."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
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

    patterns = {pattern for case in suite.cases for pattern in case.paths}
    hits = {pattern: _matching(suite.folder, pattern, changed) for pattern in patterns}
    claimed = {path for paths in hits.values() for path in paths}
    claimed.update(p for glob in suite.ignore_paths for p in _matching(suite.folder, glob, changed))
    for path in changed:
        if path in (suite.path, suite.path.resolve(), suite.env_script) or path not in claimed:
            why = "changed, and no case's paths name it" if path not in claimed else "changed"
            return dict.fromkeys((case.id for case in suite.cases), f"{shown(path)} {why}")

    reasons = {}
    by_name: dict[str, list[Path]] = {}
    for path in changed:
        by_name.setdefault(path.name, []).append(path)
    for case in suite.cases:
        if path_hit := next((hits[pattern][0] for pattern in case.paths if hits[pattern]), None):
            reasons[case.id] = f"{shown(path_hit)} changed"
        elif own := next(_own_files(case, suite.folder, by_name), None):
            reasons[case.id] = f"{shown(own)} changed"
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


def _own_files(case: Case, folder: Path, changed: Mapping[str, Sequence[Path]]) -> Iterator[Path]:
    """Of the changed files, by name, those that the case is written in, or that its commands name.

    They affect it whatever its `paths` say.
    """
    steps = (*case.build, *case.run, *case.verify)
    for word in {word for step in steps for word in _WORD.findall(step.command)}:
        # The command may change its folder, so any file whose path ends in this way counts.
        end = [part for part in word.split("/") if part not in ("", ".", "..")][-2:]
        files = changed.get(end[-1], ()) if end else ()
        yield from (file for file in files if list(file.parts[-len(end) :]) == end)
    if case.definition and case.definition.file:
        own = Path(os.path.normpath(folder / case.definition.file))
        yield from (file for file in changed.get(own.name, ()) if file == own)
        if own.suffix == ".py":
            loaded = (file for name in _LOADED_WITH_A_TEST for file in changed.get(name, ()))
            yield from (file for file in loaded if file.parent in own.parents)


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
