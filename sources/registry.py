"""What a `SUITE` argument means: a suite file, its folder, or the root of a presmoke tree."""

import os
from pathlib import Path

from npuflow.sources.presmoke.tree import (
    CASES,
    PresmokeSettings,
    is_presmoke_tree,
    read_presmoke_tree,
)
from npuflow.sources.suite_file.expansion import read_suite_file
from npuflow.suites.case import Suite
from npuflow.suites.errors import InputError

SUITE_FILES = ("npuflow.yaml", "npuflow.yml", "npuflow.json")
DEFAULT_ARCH = "dav-2201"


def locate_suite(path: Path) -> Path:
    """The absolute suite file or presmoke root. A folder's suite file wins over its tree."""
    try:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder. Name a suite file or its folder.")
        if not path.is_dir():
            # A linked file is not followed: its paths are relative to where the user keeps it.
            return path.parent.resolve() / path.name
        folder = path.resolve()
        files = [name for name in SUITE_FILES if (folder / name).is_file()]
        if len(files) > 1:
            raise InputError(f"{folder}: holds {' and '.join(files)}. Name the one to use.")
        if files:
            return folder / files[0]
        if is_presmoke_tree(folder):
            return folder
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    raise InputError(
        f"{folder}: holds neither {SUITE_FILES[0]} nor presmoke's {CASES}. "
        "Name a suite file or its folder."
    )


def load_suite(path: Path, presmoke: PresmokeSettings | None = None) -> Suite:
    """`presmoke` applies to a presmoke tree only. Without it, the arch is `PRESMOKE_ARCH`."""
    located = locate_suite(path)
    if not located.is_dir():
        return read_suite_file(located)
    settings = presmoke or PresmokeSettings(os.environ.get("PRESMOKE_ARCH") or DEFAULT_ARCH)
    return read_presmoke_tree(located, settings)
