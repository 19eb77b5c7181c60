"""The history's SQLite file: its place, its transactions, and what to do when it is broken."""

import sqlite3
import time
import zlib
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

from npuflow.history.schema import SCHEMA_VERSION, migrate
from npuflow.records.home import home

BUSY_TIMEOUT_S = 15.0

# Plain ERROR is a missing table or column. Every other code is the machine's fault, not the file's.
_BROKEN = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)

T = TypeVar("T")


class HistoryError(Exception):
    """The message names the file, the cause and the fix."""


class BrokenHistoryError(HistoryError):
    """The file's content is at fault."""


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
    except (ValueError, TypeError, LookupError, zlib.error):
        raise BrokenHistoryError(f"{path} is broken: a row is not what we wrote.") from None


def check_integrity() -> None:
    """Reads the whole file, and raises HistoryError if any of it is damaged."""
    verdict = transact(lambda db: db.execute("PRAGMA quick_check(1)").fetchone(), write=False)
    if verdict not in (None, ("ok",)):
        raise BrokenHistoryError(f"{history_path()} is broken: SQLite finds damaged pages.")


def set_aside() -> Path | None:
    """Where the file now is, or None if it could not be moved."""
    path = history_path()
    aside = path.with_name(f"{path.name}.broken-{time.time_ns()}")
    try:
        path.rename(aside)
    except OSError:
        return None
    with suppress(OSError):
        Path(f"{path}-journal").rename(f"{aside}-journal")
    return aside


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
