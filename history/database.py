"""The history's SQLite file: its place, its transactions, and what to do when it is broken."""

import fcntl
import os
import sqlite3
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from npuflow.history.schema import SCHEMA_VERSION, migrate
from npuflow.records.home import home

BUSY_TIMEOUT_S = 60.0
"""Long enough for another run to store a million results."""

_BROKEN = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)

T = TypeVar("T")


class HistoryError(Exception):
    """The message names the file, the cause and the fix."""


class BrokenHistoryError(HistoryError):
    """SQLite or zlib has found the file corrupt."""


def history_path() -> Path:
    return home() / "history.sqlite3"


def transact(work: Callable[[sqlite3.Connection], T], *, write: bool) -> T | None:
    """Do `work` in one transaction. Reading creates nothing, and gives None with no history."""
    path = history_path()
    try:
        if write:
            path.parent.mkdir(parents=True, exist_ok=True)
        elif not path.exists():
            return None
        # SQLite's default journal, unlike WAL, also works in a home folder on NFS.
        with closing(sqlite3.connect(path, BUSY_TIMEOUT_S, isolation_level=None)) as db, db:
            db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            return _at_our_version(work, db, path, write)
    except (OSError, sqlite3.Error, UnicodeError, OverflowError) as error:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in _BROKEN:
            raise BrokenHistoryError(f"{path} is broken: {error}.") from None
        raise HistoryError(
            f"{path} cannot be {'written' if write else 'read'}: "
            f"{getattr(error, 'strerror', None) or error}. "
            "Check its disk and permissions, or set NPUFLOW_HOME to another folder."
        ) from None
    except zlib.error as error:
        raise BrokenHistoryError(f"{path} is broken: {error}.") from None
    except (ValueError, TypeError, LookupError) as error:  # the fault may be ours, not the file's
        raise HistoryError(f"{path} is not understood ({error!r}), and is left alone.") from None


def check_integrity() -> None:
    """Reads the whole file, and raises HistoryError if any of it is damaged."""
    verdict = transact(lambda db: db.execute("PRAGMA quick_check(1)").fetchone(), write=False)
    if verdict not in (None, ("ok",)):
        raise BrokenHistoryError(f"{history_path()} is broken: SQLite finds damaged pages.")


def transact_or_start_anew(
    work: Callable[[sqlite3.Connection], T], warn: Callable[[str], None], *, write: bool
) -> T | None:
    """As `transact`, but a corrupt file is renamed, and `work` is done on a new one."""
    with suppress(BrokenHistoryError), _folder_locked(fcntl.LOCK_SH):
        return transact(work, write=write)
    path = history_path()
    # Look again under a lock. Another run may have begun a new file, which must stay.
    with (
        _folder_locked(fcntl.LOCK_EX),
        suppress(OSError),
        path.with_suffix(".lock").open("a") as lock,
    ):
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            return transact(work, write=write)
        except BrokenHistoryError as error:
            aside = path.rename(f"{path}.broken-{time.time_ns()}")
            warn(f"{error} It is kept as {aside.name}, and a new history begins.")
            Path(f"{path}-journal").rename(f"{aside}-journal")
    return transact(work, write=write)


@contextmanager
def _folder_locked(mode: int) -> Iterator[None]:
    """No file is renamed while it is open, or SQLite would mix up two files' journals."""
    with ExitStack() as stack:
        with suppress(OSError):  # with no folder, there is nothing to rename
            folder = os.open(home(), os.O_RDONLY)
            stack.callback(os.close, folder)
            fcntl.flock(folder, mode)
        yield


def _at_our_version(
    work: Callable[[sqlite3.Connection], T], db: sqlite3.Connection, path: Path, write: bool
) -> T | None:
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version > SCHEMA_VERSION:
        raise HistoryError(
            f"{path} has version {version}, and this npuflow reads up to {SCHEMA_VERSION}, so it "
            "is left alone. Upgrade npuflow, or set NPUFLOW_HOME to another folder."
        )
    if version == SCHEMA_VERSION:
        return work(db)
    if write:
        migrate(db, version)
        return work(db)
    # A reader changes nothing, since the file may be read-only, or an older npuflow's.
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as copy:
        db.backup(copy)
        migrate(copy, version)
        return work(copy)
