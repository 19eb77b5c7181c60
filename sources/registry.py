"""The sources, and what a `SUITE` argument means to them."""

from functools import cache
from importlib import import_module
from pathlib import Path

from npuflow.sources.source import Source
from npuflow.suites.errors import InputError
from npuflow.suites.suite import Suite

# Each is a folder whose source.py defines SOURCE. The first that recognises a path gets it.
_NAMES = ("suite_file", "presmoke", "pytest", "ctest", "project")


@cache
def sources() -> dict[str, Source]:
    return {name: import_module(f"npuflow.sources.{name}.source").SOURCE for name in _NAMES}


def find_source(path: Path) -> tuple[Source, Path]:
    """The source that recognises `path`, and the suite's own absolute path."""
    try:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder. Name a suite file or its folder.")
        # A linked file is not followed: its paths are relative to where the user keeps it.
        path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
        for source in sources().values():
            if located := source.locate(path):
                return source, located
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    expected = " nor ".join(source.looks_for for source in sources().values() if source.looks_for)
    raise InputError(f"{path}: holds neither {expected}. Name a suite file or its folder.")


def locate_suite(path: Path) -> Path:
    return find_source(path)[1]


def load_suite(path: Path) -> Suite:
    """The suite as it stands with no options, for a command that runs nothing."""
    source, located = find_source(path)
    return source.open(located, None, will_run=False).suite
