"""The results of a deployment: a dated folder for each run, of which only the latest are kept."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from npuflow.records.journal import JOURNAL_NAME
from npuflow.runner.git.checkout import remove_checkout
from npuflow.runner.results.folder import new_results, remove_run, runs_in
from npuflow.runner.results.note import FolderNote, read_note
from npuflow.suites.errors import MachineError

DEFAULT_KEEP = 30

_DATED = re.compile(r"\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d(_\d+)?")


@contextmanager
def kept_results(root: Path, keep: int) -> Iterator[Path]:
    """A new folder, which stays until `keep` later ones exist. It goes if no run began there."""
    try:
        folder = new_results(root)
        FolderNote(keep=keep).save(folder)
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
            for old in _expired(root):
                with suppress(OSError), _in_use(old):
                    _remove(old)


def _expired(root: Path) -> Iterator[Path]:
    """Each run goes by its own `keep`, so that no other run can shorten its stay."""
    dated = (f for f in runs_in(root) if _DATED.fullmatch(f.name) and not f.is_symlink())
    notes = {folder: read_note(folder) for folder in dated}
    longest = max((note.keep or 0 for note in notes.values() if note), default=0)
    later_runs = later_folders = 0
    for folder, note in notes.items():
        if note is None or note.keep is None:  # an earlier release made it, or someone by hand
            if later_runs >= max(longest, DEFAULT_KEEP):
                yield folder
            continue
        has_results = not note.dry_run and (folder / JOURNAL_NAME).exists()
        if (later_runs if has_results else later_folders) >= note.keep:
            yield folder
            continue
        later_folders += 1
        if has_results:
            later_runs += 1


def _remove(folder: Path) -> None:
    remove_checkout(folder)
    with suppress(OSError):
        remove_run(folder)
        folder.rmdir()


@contextmanager
def _in_use(folder: Path) -> Iterator[None]:
    """Raises BlockingIOError if another run is using the folder."""
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(fd)
