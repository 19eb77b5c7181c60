"""The results folder: make a new one, clear a used one, or find the latest."""

import errno
import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from functools import cache
from itertools import count
from os.path import lexists
from pathlib import Path

from npuflow.files.removal import remove
from npuflow.records.journal import JOURNAL_NAME
from npuflow.records.layout import LOGS, PREPARE_LOG, WORK
from npuflow.reports.writer import REPORT_FILES
from npuflow.runner.results.note import NOTE_NAME, FolderNote, read_note, settled_note
from npuflow.suites.errors import InputError
from npuflow.suites.messages import Notify

DEFAULT_ROOT = Path("npuflow-results")
PREVIOUS = "previous"

_KEPT = f"{PREVIOUS}.kept"
_DISCARDED = ".npuflow-discarded"
# The verdict goes first. The note goes last, so that the next run finishes a move cut short.
_OF_A_RUN = (*REPORT_FILES, LOGS, WORK, JOURNAL_NAME, NOTE_NAME)


def new_results(root: Path) -> Path:
    return new_folder(root, f"{datetime.now():%Y-%m-%d_%H-%M-%S}")


def new_folder(root: Path, stem: str) -> Path:
    """One that nobody else has, even if another run asks for the same name at once."""
    root.mkdir(parents=True, exist_ok=True)
    for number in count(1):
        folder = root / (stem if number == 1 else f"{stem}_{number}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder.absolute()


def results_folder(given: Path | None) -> Path:
    try:
        if given is None:
            folder = new_results(DEFAULT_ROOT)
            with suppress(FileExistsError), (DEFAULT_ROOT / ".gitignore").open("x") as ignore:
                ignore.write("*\n")
            return folder
        given.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise InputError(
            f"{error.filename}: {error.strerror}. Name a folder for the results with --results DIR."
        ) from None
    return given.absolute()


def claim(folder: Path, notify: Notify) -> FolderNote:
    """Clear the folder for a new run, so that no earlier file can pass for one of its results.

    The earlier run moves to previous/, unless it ran nothing. Call this under the folder's lock.
    """
    earlier = settled_note(folder)
    if earlier is None:
        _refuse_foreign_files(folder)
        return FolderNote()
    previous = folder / PREVIOUS
    if previous.is_symlink():
        raise InputError(f"{previous} is a link, whose target a run would replace. Remove it.")
    with suppress(OSError):  # a full disk must not keep us from making room
        earlier.save(folder)
    # Removing takes long, so all is first moved out of sight.
    if (folder / JOURNAL_NAME).exists() and not earlier.dry_run:
        if previous.is_file():
            previous.rename(new_folder(folder, _KEPT) / PREVIOUS)
        _move_run(previous, new_folder(folder, _DISCARDED))
        _move_run(folder, previous)
    else:
        _move_run(folder, new_folder(folder, _DISCARDED))
    note = FolderNote(earlier.suite, keep=earlier.keep, unfixed=earlier.unfixed)
    with suppress(OSError):
        note.save(folder)
    for discarded in folder.glob(f"{_DISCARDED}*"):
        _discard(discarded, notify)
    return note


def remove_run(folder: Path) -> None:
    """What someone has added to the folder stays in it."""
    _move_run(folder, discarded := new_folder(folder, _DISCARDED))
    _discard(discarded, lambda _: None)


def withdraw_reports(folder: Path, note: FolderNote) -> None:
    """`npuflow report` can write them again."""
    for name in REPORT_FILES:
        with suppress(FileNotFoundError):
            if note.wrote(name, (folder / name).lstat()):
                (folder / name).unlink()


def _move_run(source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    for name in _OF_A_RUN:
        with suppress(FileNotFoundError):
            (source / name).rename(target / name)


def _discard(run: Path, notify: Notify) -> None:
    """Remove the files that the run wrote. Someone has added the others, so they are kept."""
    note = settled_note(run) or FolderNote()
    kept = cache(lambda: new_folder(run.parent, _KEPT))

    def rescue(file: str, place: str) -> bool:
        if place in (NOTE_NAME, JOURNAL_NAME) or note.wrote(place, os.lstat(file)):
            return False
        (kept() / place).parent.mkdir(parents=True, exist_ok=True)
        Path(file).rename(kept() / place)
        return True

    remove(run, rescue)
    if kept.cache_info().currsize:
        notify(f"Some files among an earlier run's were not its own. They are now in {kept()}.")


def _refuse_foreign_files(folder: Path) -> None:
    at_risk = [folder / name for name in (*REPORT_FILES, JOURNAL_NAME) if lexists(folder / name)]
    for path in (*at_risk, *(folder / LOGS).glob("*"), *(folder / WORK).glob("*")):
        if path.name != PREPARE_LOG:
            raise InputError(
                f"{path} is not from an npuflow run, and a run would replace it. "
                "Move it, or name another folder with --results DIR."
            )


@contextmanager
def removing_empty_work_dirs(folder: Path) -> Iterator[None]:
    """Another process removes them during the block. Some disks take a millisecond for each."""
    command = ["find", WORK, "-maxdepth", "1", "-type", "d", "-empty", "-delete"]
    with ExitStack() as running:
        with suppress(OSError):  # they do no harm if they stay
            running.enter_context(subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL))
        yield


def runs_in(root: Path) -> list[Path]:
    """The folders that a journal or a note proves to be a run's, the latest first.

    Their names would mislead: they are in local time, and one that was freed may come again.
    """
    written_ns: dict[Path, int] = {}
    for folder in root.glob("*"):
        for name in (JOURNAL_NAME, NOTE_NAME):
            with suppress(OSError):
                written_ns.setdefault(folder, (folder / name).stat().st_mtime_ns)
    return sorted(written_ns, key=written_ns.__getitem__, reverse=True)


def latest_runs(suite_path: Path) -> Iterator[Path]:
    """The suite's folders in the default root, the latest first. Dry runs are left out."""
    for folder in runs_in(DEFAULT_ROOT):
        note = read_note(folder) or _note_from_first_event(folder)
        if note.suite == str(suite_path) and not note.dry_run:
            yield folder.absolute()


def _note_from_first_event(folder: Path) -> FolderNote:
    with suppress(OSError, ValueError, KeyError, TypeError), (folder / JOURNAL_NAME).open() as file:
        start = json.loads(file.readline())
        return FolderNote(start["suite_path"], start["dry_run"])
    return FolderNote()
