"""The source for a folder that has a pytest configuration and no suite file."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from npuflow.sources.pytest.source import PytestEntry
from npuflow.sources.source import OpenedSuite, Source, one_entry_suite
from npuflow.suites.rootdir import rootdir
from npuflow.suites.suite import Suite

PROJECT_FILE = "pyproject.toml"


class ProjectSource(Source):
    looks_for = "a pytest configuration"

    def locate(self, path: Path) -> Path | None:
        if not path.is_dir():
            return path.parent if path.name == PROJECT_FILE else None
        root = rootdir(path)
        return path if root == path or (not root and (path / "conftest.py").is_file()) else None

    def open(self, path: Path, options: Any, *, will_run: bool) -> OpenedSuite:
        return OpenedSuite(project_suite(path))


def project_suite(folder: Path, args: Sequence[str] = (), **flags: Any) -> Suite:
    """The suite of `npuflow pytest` in this folder.

    `args` take the place of the table's, and so does each of the `flags` that has a value.
    """
    flags = {name: value for name, value in flags.items() if value}
    root = rootdir(folder) or folder
    suite = _from_table(root / PROJECT_FILE)
    if suite is None:
        settings = PytestEntry.model_construct(python="python")
        suite = one_entry_suite("pytest", settings, folder, (), ())
    entry = suite.entries[0]
    shown = {"python": _anchored(entry.settings.python, entry.template.cwd), **flags}
    if folder != root or (args and tuple(args) != entry.settings.args):
        # This is `pytest ARGS`, as the user would type it in this folder.
        flags = {**shown, "args": tuple(args)}
        suite = replace(_started_in(folder, suite), command_end=("--", *(args or ".")))
    entries = (
        replace(own, settings=own.settings.model_copy(update=flags))
        if own.settings is entry.settings
        else own
        for own in suite.entries
    )
    return replace(suite, entries=tuple(entries), command=_command(folder, shown))


def _from_table(path: Path) -> Suite | None:
    if not path.is_file() or b"npuflow" not in path.read_bytes().replace(b"\0", b"").lower():
        return None
    from npuflow.sources.project.table import read_table  # off the path to the first case

    return read_table(path)


def _started_in(folder: Path, suite: Suite) -> Suite:
    settings = suite.entries[0].settings
    moved = {
        entry.name: replace(entry, template=replace(entry.template, cwd=folder))
        for entry in suite.entries
        if entry.settings is settings
    }
    return replace(
        suite,
        cases=tuple(moved[c.name].template if c.name in moved else c for c in suite.cases),
        entries=tuple(moved.get(entry.name, entry) for entry in suite.entries),
    )


def _anchored(program: str | None, folder: Path) -> str | None:
    """Not resolved, since the link in a virtual environment is what selects that environment."""
    if program and "/" in program and not program.startswith("~"):
        return os.path.join(folder, program)  # noqa: PTH118
    return program


def _command(folder: Path, flags: dict[str, Any]) -> tuple[str, ...]:
    words = ["pytest", "--cwd", str(folder)]
    for name, value in flags.items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            words.append(flag)
        elif value != "python":
            words += (flag, str(_anchored(value, folder)))
    return tuple(words)


SOURCE = ProjectSource()
