"""The results of earlier runs, by suite and kind of card. A fault only warns."""

import time
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from sqlite3 import Connection
from typing import TypeVar

from npuflow.history.database import HistoryError, transact, transact_or_start_anew
from npuflow.history.past import Pasts
from npuflow.history.retention import FORGET_AFTER_S, prune
from npuflow.history.runs import Run, Viewpoint, listed_families, run_of, samples_of
from npuflow.history.samples import Past, Sample, telling
from npuflow.history.table import Table
from npuflow.records.events import Outcome, RunStarted
from npuflow.records.record import Record

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class RecordedSuite:
    key: str
    card_kind: str
    cases: int
    written_epoch_s: float


def recorded_suites() -> list[RecordedSuite]:
    """The latest first. Unlike History, this raises HistoryError and moves no file."""
    query = "SELECT key, card_kind, case_count, written_epoch_s FROM suites ORDER BY 4 DESC"
    rows = transact(lambda db: db.execute(query).fetchall(), write=False)
    return [RecordedSuite(*row) for row in rows or ()]


class History:
    """With `card_kind` None, it reads the kind that was last recorded for the suite."""

    def __init__(self, suite_key: str, card_kind: str | None, warn: Callable[[str], None]) -> None:
        self._key, self._kind, self._warn = suite_key, card_kind, warn
        self._warned: set[str] = set()

    def read(self, reader: Callable[[Table], T]) -> T | None:
        """None if the suite has no history."""

        def read(db: Connection) -> T | None:
            suite = self._suite_id(db, self._kind)
            return None if suite is None else reader(Table(db, suite))

        return self._attempt(read, write=False)

    def past(self, viewpoint: Viewpoint | None = None) -> dict[str, Past]:
        """By case id."""

        def read(table: Table) -> dict[str, Past]:
            return {column.case_id: past for column, past in Pasts(table, viewpoint or Viewpoint())}

        return self.read(read) or {}

    def samples(self, case_id: str) -> list[Sample]:
        """The latest on any branch, and the last passes. Oldest first."""

        def read(table: Table) -> list[Sample]:
            if case_id not in table.case_ids:
                return []
            number = table.case_ids.index(case_id)
            return telling([s for row in reversed(table.rows()) if (s := row.sample(number))])

        return self.read(read) or []

    def add(self, record: Record) -> bool:
        """Whether it was stored. Adding a run again replaces what it gave before."""
        return self.add_shards(record.start, [record])

    def add_shards(self, whole: RunStarted, shards: Sequence[Record]) -> bool:
        """The shards on each kind of card are stored as one run."""
        by_kind: dict[str, list[Record]] = {}
        for shard in () if whole.dry_run else shards:
            by_kind.setdefault(self._kind or shard.start.card_kind, []).append(shard)
        listed = {name for shard in shards for name in listed_families(shard)}
        stored = [
            self.add_run(
                run_of(whole, own), dict(s for o in own for s in samples_of(o)), kind, listed
            )
            for kind, own in by_kind.items()
        ]
        return any(stored)

    def add_run(
        self,
        run: Run,
        samples: Mapping[str, Sample],
        card_kind: str,
        listed: Set[str] = frozenset(),
    ) -> bool:
        """Those of `listed` that were once a case, which failed, get a pass."""

        def write(db: Connection) -> bool:
            now_s = time.time()
            new = "INSERT OR IGNORE INTO suites (key, card_kind, written_epoch_s) VALUES (?, ?, 0)"
            db.execute(new, (self._key, card_kind))
            suite = self._suite_id(db, card_kind) or 0
            if run.kind != "bisect":  # which alone neither keeps a suite, nor makes a kind the last
                db.execute("UPDATE suites SET written_epoch_s = ? WHERE id = ?", (now_s, suite))
            table = Table(db, suite)
            passed = Sample(run.run_id, run.at_epoch_s, Outcome.PASSED, (None, None, None))
            fixed = dict.fromkeys(sorted(listed & set(table.case_ids)), passed)
            table.add(run, {**fixed, **samples}, now_s)
            prune(table, now_s)
            table.save_case_ids()
            _forget_suites(db, before_s=now_s - FORGET_AFTER_S)
            return True

        return bool(samples and self._attempt(write, write=True))

    def _suite_id(self, db: Connection, kind: str | None) -> int | None:
        row = db.execute(
            "SELECT id FROM suites WHERE key = ? AND card_kind = coalesce(?, card_kind) "
            "ORDER BY written_epoch_s DESC",
            (self._key, kind),
        ).fetchone()
        return int(row[0]) if row else None

    def _attempt(self, work: Callable[[Connection], T], *, write: bool) -> T | None:
        try:
            return transact_or_start_anew(work, self._warn, write=write)
        except HistoryError as error:
            if str(error) not in self._warned:
                self._warned.add(str(error))
                self._warn(f"{error} Going on without the history.")
            return None


def _forget_suites(db: Connection, before_s: float) -> None:
    suites = "FROM suites WHERE written_epoch_s < ?"
    runs = f"FROM runs WHERE suite IN (SELECT id {suites})"
    for rows in (f"FROM figures WHERE run IN (SELECT id {runs})", runs, suites):
        db.execute(f"DELETE {rows}", (before_s,))
