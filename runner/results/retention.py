"""The results of a deployment: a dated folder for each run, of which only the latest are kept."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from npuflow.records.journal import JOURNAL_NAME
from npuflow.runner.git.checkout import remove_with_checkout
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
                remove_with_checkout(folder)
            for old in _newest_first(root)[keep:]:
                with suppress(OSError), _in_use(old):
                    remove_with_checkout(old)


def _newest_first(root: Path) -> list[Path]:
    """Only a journal proves that a folder is a run's. Whatever else is there is left alone."""
    written_s = {}
    for folder in root.glob("*"):
        if _DATED.fullmatch(folder.name) and not folder.is_symlink():
            # Names would mislead: they are in local time, and one that was freed may come again.
            with suppress(OSError):
                written_s[folder] = (folder / JOURNAL_NAME).stat().st_mtime
    return sorted(written_s, key=written_s.__getitem__, reverse=True)


@contextmanager
def _in_use(folder: Path) -> Iterator[None]:
    """Raises BlockingIOError if another run is using the folder."""
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(fd)
