"""Pretend cards that processes share through one SQLite file: their memory, and their kernels."""

import os
import sqlite3
import time
from contextlib import closing, contextmanager
from pathlib import Path

MIB = 2**20
CARDS, CARD_BYTES, CONTEXT_BYTES = 2, 24 * 2**30, 400 * MIB


def install(folder):
    """The variables that give a process these cards, with `torch` and `nvidia-smi` for them."""
    here, path = Path(__file__).parent, Path(folder, "cards.sqlite3")
    with closing(sqlite3.connect(path)) as db:
        db.executescript(
            "CREATE TABLE memory (card, pid, bytes, PRIMARY KEY (card, pid));"
            "CREATE TABLE kernels (card, start, end)"
        )
    return {
        "PRETEND_GPU": str(path),
        "PYTHONPATH": str(here),
        "PATH": f"{here}:{os.environ['PATH']}",
    }


@contextmanager
def _transaction():
    with closing(sqlite3.connect(os.environ["PRETEND_GPU"], timeout=600)) as db, db:
        db.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY; BEGIN IMMEDIATE")
        yield db


def _holdings(db, card):
    rows = db.execute("SELECT pid, bytes FROM memory WHERE card = ?", [card])
    return {pid: size for pid, size in rows if Path(f"/proc/{pid}/exe").exists()}


def hold(card, size):
    """Let this process have that much of the card, if it fits."""
    with _transaction() as db:
        holdings = _holdings(db, card) | {os.getpid(): CONTEXT_BYTES + size}
        if sum(holdings.values()) > CARD_BYTES:
            return False
        db.execute(
            "REPLACE INTO memory VALUES (?, ?, ?)", [card, os.getpid(), CONTEXT_BYTES + size]
        )
        return True


def run_kernel(card, seconds):
    """It queues behind the kernels that were launched before it."""
    with _transaction() as db:
        (last,) = db.execute("SELECT max(end) FROM kernels WHERE card = ?", [card]).fetchone()
        start = max(time.time(), last or 0)
        db.execute("INSERT INTO kernels VALUES (?, ?, ?)", [card, start, start + seconds])
    time.sleep(max(0, start + seconds - time.time()))


def usage(card):
    """The bytes of each process, and the share of the last second in which a kernel ran."""
    query = "SELECT total(min(end, :now) - max(start, :now - 1)) FROM kernels"
    query += " WHERE card = :card AND end > :now - 1 AND start < :now"
    with _transaction() as db:
        (busy,) = db.execute(query, {"card": card, "now": time.time()}).fetchone()
        return _holdings(db, card), busy
