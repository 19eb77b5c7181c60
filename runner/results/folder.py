"""The results folder: make a new one, clear a used one, or find the latest."""

import errno
import json
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from itertools import count
from os.path import lexists
from pathlib import Path

from npuflow.files.removal import remove
from npuflow.records.journal import JOURNAL_NAME
from npuflow.records.layout import LOGS, PREPARE_LOG, WORK
from npuflow.reports.writer import REPORT_FILES
from npuflow.suites.errors import InputError

DEFAULT_ROOT = Path("npuflow-results")
PREVIOUS = "previous"

# The journal is last, so that a move or a removal that was cut short is finished by the next run.
_OF_A_RUN = (*REPORT_FILES, LOGS, WORK, JOURNAL_NAME)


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


def set_aside(folder: Path) -> None:
    """Move an earlier run to previous/, so that none of its files can pass for the new run's."""
    if not (folder / JOURNAL_NAME).exists():
        _refuse_foreign_files(folder)
        return
    previous = folder / PREVIOUS
    if previous.is_symlink():
        raise InputError(f"{previous} is a link, whose target a run would replace. Remove it.")
    if (previous / JOURNAL_NAME).exists():
        for name in _OF_A_RUN:
            remove(previous / name)
    elif _is_in_the_way(previous):  # a case or a user has put it there, so it is kept
        previous.rename(new_folder(folder, f"{PREVIOUS}.kept") / PREVIOUS)
    previous.mkdir(exist_ok=True)
    for name in _OF_A_RUN:
        with suppress(FileNotFoundError):
            (folder / name).rename(previous / name)


def _is_in_the_way(previous: Path) -> bool:
    in_both = (lexists(previous / name) and lexists(previous.parent / name) for name in _OF_A_RUN)
    return any(in_both) if previous.is_dir() else previous.exists()


def _refuse_foreign_files(folder: Path) -> None:
    at_risk = [*(folder / LOGS).glob("*"), *(folder / WORK).glob("*")]
    if not (folder / PREVIOUS / JOURNAL_NAME).exists():
        at_risk += (path for path in (folder / PREVIOUS).glob("*") if path.name in _OF_A_RUN)
    for path in at_risk:
        if path.name != PREPARE_LOG:
            raise InputError(
                f"{path} is not from an npuflow run, and later runs would remove it. "
                "Name another folder with --results DIR."
            )


@contextmanager
def removing_empty_work_dirs(folder: Path) -> Iterator[None]:
    """Another process removes them during the block. Some disks take a millisecond for each."""
    command = ["find", WORK, "-maxdepth", "1", "-type", "d", "-empty", "-delete"]
    with ExitStack() as running:
        with suppress(OSError):  # they do no harm if they stay
            running.enter_context(subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL))
        yield


def earlier_results(given: Path | None, suite_path: Path) -> Iterator[Path]:
    """The folder that was given, if it holds a run, or else the suite's runs from the latest."""
    if given and (given / JOURNAL_NAME).exists():
        yield given.absolute()
        return
    journals = filter(Path.is_file, DEFAULT_ROOT.glob(f"*/{JOURNAL_NAME}"))
    for journal in sorted(journals, key=lambda path: path.stat().st_mtime, reverse=True):
        with suppress(OSError, ValueError, KeyError, TypeError), journal.open("rb") as file:
            start = json.loads(file.readline())
            if start["suite_path"] == str(suite_path) and not start["dry_run"]:
                yield journal.parent.absolute()
