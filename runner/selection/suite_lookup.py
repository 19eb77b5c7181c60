"""What `SUITE` means to a command that asks about earlier runs, or about one case.

Unlike `npuflow run`, these also take a folder in which `npuflow pytest` ran, although it has no
pytest configuration, or has a suite file too.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from npuflow.history.store import History
from npuflow.runner.options import PlanOptions
from npuflow.sources.project.source import project_suite
from npuflow.sources.registry import find_source, sources
from npuflow.sources.source import one_entry_suite
from npuflow.suites.errors import InputError
from npuflow.suites.suite import Suite


def recorded_suite(path: Path, options: PlanOptions | None) -> Suite:
    """The suite at `path`, unless only another tool's tests in that folder have a history."""
    of_tools = [
        one_entry_suite(name, source.entry_model.model_construct(), path.resolve(), (), ())
        for name, source in sources().items()
        if source.entry_model
    ]
    recorded = next((suite for suite in of_tools if _has_run(suite)), None)
    try:
        source, located = find_source(path)
    except InputError:
        if recorded:
            return recorded
        raise
    suite = source.open(located, options, will_run=False).suite
    return recorded if recorded and not _has_run(suite) else suite


def _has_run(suite: Suite) -> bool:
    return bool(History.of(suite, None, lambda _: None).kinds())


def tool_suite(path: Path, case: str, tool_args: Sequence[str], python: str | None) -> Suite | None:
    """The suite that `npuflow pytest` or `npuflow ctest` would run. None for any other."""
    try:
        source, located = find_source(path)
    except InputError:
        if not path.is_dir() or not (python or ".py" in case or "::" in case):
            raise
    else:
        if source.entry_model and not python:
            suite = source.open(located, None, will_run=False).suite
            entry = suite.entries[0]
            settings = entry.settings.model_copy(update={"args": tuple(tool_args)})
            return replace(suite, entries=(replace(entry, settings=settings),))
        if not python and not tool_args:
            return None
        if not path.is_dir() and not located.is_dir():
            raise InputError(f"{path}: a suite file gives its tools' settings itself. Drop yours.")
    folder = path if path.is_dir() else path.parent
    # Not resolved, since the link in a virtual environment is what selects that environment.
    program = str(Path(python).absolute()) if python and "/" in python else python
    return project_suite(folder.resolve(), tool_args, python=program)
