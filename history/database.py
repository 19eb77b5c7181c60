"""The history's SQLite file: its place, its schema, and what to do when it is broken."""

import sqlite3
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

from npuflow.records.home import home

SCHEMA_VERSION = 1
BUSY_TIMEOUT_S = 15.0

# A case's row holds its samples and, beside them, their conclusions, so that a run starts without
# parsing or sorting anything.
_SCHEMA = (
    """CREATE TABLE suites (
        id INTEGER PRIMARY KEY, key TEXT NOT NULL, card_kind TEXT NOT NULL,
        written_epoch_s REAL NOT NULL, UNIQUE (key, card_kind))""",
    """CREATE TABLE cases (
        suite INTEGER NOT NULL, id TEXT NOT NULL, written_epoch_s REAL NOT NULL,
        last_status TEXT, has_passed INTEGER NOT NULL, memory_bytes INTEGER NOT NULL,
        build_s REAL, run_s REAL, verify_s REAL,
        build_limit_s REAL, run_limit_s REAL, verify_limit_s REAL,
        samples TEXT NOT NULL, PRIMARY KEY (suite, id))""",
    f"PRAGMA user_version = {SCHEMA_VERSION}",
)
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
            return work(db) if _ready(db, path, write) else None
    except (OSError, sqlite3.Error, UnicodeError, OverflowError) as error:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in _BROKEN:
            raise BrokenHistoryError(f"{path} is broken: {error}.") from None
        raise HistoryError(
            f"{path} cannot be {'written' if write else 'read'}: "
            f"{getattr(error, 'strerror', None) or error}. "
            "Check its disk and permissions, or set NPUFLOW_HOME to another folder."
        ) from None
    except (ValueError, TypeError, LookupError):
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


def _ready(db: sqlite3.Connection, path: Path, write: bool) -> bool:
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version > SCHEMA_VERSION:
        raise HistoryError(
            f"{path} has version {version}, and this npuflow reads up to {SCHEMA_VERSION}, so it "
            "is left alone. Upgrade npuflow, or set NPUFLOW_HOME to another folder."
        )
    if version < SCHEMA_VERSION and write:
        for statement in _SCHEMA:
            db.execute(statement)
    return write or version == SCHEMA_VERSION
