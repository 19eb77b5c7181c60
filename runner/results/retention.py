"""The results of a deployment: a dated folder for each run, of which only the latest are kept."""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

from npuflow.records.journal import JOURNAL_NAME
from npuflow.records.layout import LOGS, PREPARE_LOG, WORK
from npuflow.runner.git.checkout import CHECKOUT, remove_checkout
from npuflow.runner.results.folder import new_results
from npuflow.suites.errors import MachineError

DEFAULT_KEEP = 30

_DATED = re.compile(r"\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d(_\d+)?")


@contextmanager
def kept_results(root: Path, keep: int) -> Iterator[Path]:
    """A new folder. Afterwards it goes if no run began there, and so do all but `keep` of them."""
    try:
        folder = new_results(root)
    except OSError as error:
        raise MachineError(
            f"Cannot write {error.filename}: {error.strerror}. Name another folder in `results`."
        ) from None
    with _in_use(folder):
        try:
            yield folder
        finally:
            if not (folder / JOURNAL_NAME).exists():
                _remove(folder)
            for old in _newest_first(root)[keep:]:
                with suppress(OSError), _in_use(old):
                    _remove(old)


def _newest_first(root: Path) -> list[Path]:
    """Whatever else the user keeps there is left alone."""
    dated = (p for p in root.glob("*") if _DATED.fullmatch(p.name) and not p.is_symlink())
    return sorted(filter(_is_a_runs, dated), key=_last_written, reverse=True)


def _is_a_runs(folder: Path) -> bool:
    """It has a journal, or only what a run leaves that is killed before its first case."""
    early = {folder / name for name in (CHECKOUT, LOGS, WORK, f"{LOGS}/{PREPARE_LOG}")}
    held = chain(folder.glob("*"), folder.glob(f"{LOGS}/*"), folder.glob(f"{WORK}/*"))
    return folder.is_dir() and ((folder / JOURNAL_NAME).exists() or early.issuperset(held))


def _last_written(folder: Path) -> float:
    """Names would mislead: they are in local time, and one that was freed may come again."""
    for path in (folder / JOURNAL_NAME, folder):
        with suppress(OSError):
            return path.stat().st_mtime
    return 0.0


@contextmanager
def _in_use(folder: Path) -> Iterator[None]:
    """Raises BlockingIOError if another run is using the folder."""
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(fd)


def _remove(folder: Path) -> None:
    remove_checkout(folder)
    shutil.rmtree(folder, ignore_errors=True)
