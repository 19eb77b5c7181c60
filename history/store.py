"""The stage times of earlier runs, by suite, kind of card and case. A fault only warns."""

import json
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from sqlite3 import Connection
from typing import Any, TypeVar

from npuflow.history import samples as learn
from npuflow.history.database import BrokenHistoryError, HistoryError, set_aside, transact
from npuflow.history.estimates import PartialEstimate
from npuflow.history.samples import Past, Sample
from npuflow.records.record import Record
from npuflow.scheduling.workload import Estimate
from npuflow.suites.case import STAGES

FORGET_AFTER_S = 180 * 86_400

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class RecordedSuite:
    key: str
    card_kind: str
    cases: int
    written_epoch_s: float


def recorded_suites() -> list[RecordedSuite]:
    """The latest first. Unlike History, this raises HistoryError and moves no file."""

    def read(db: Connection) -> list[RecordedSuite]:
        rows = db.execute(
            "SELECT key, card_kind, (SELECT count(*) FROM cases WHERE suite = suites.id), "
            "written_epoch_s FROM suites ORDER BY written_epoch_s DESC"
        )
        return [RecordedSuite(*row) for row in rows]

    return transact(read, write=False) or []


class History:
    """With `card_kind` None, it reads the kind that was last recorded for the suite."""

    def __init__(self, suite_key: str, card_kind: str | None, warn: Callable[[str], None]) -> None:
        self._key, self._kind, self._warn = suite_key, card_kind, warn
        self._warned: set[str] = set()

    def past(self, viewpoint: object = None) -> dict[str, Past]:
        """By case id."""

        def read(db: Connection) -> dict[str, Past]:
            rows = db.execute(
                "SELECT id, last_status, has_passed, memory_bytes, build_s, run_s, verify_s, "
                "build_limit_s, run_limit_s, verify_limit_s FROM cases WHERE suite = ?",
                (self._suite_id(db, self._kind),),
            )
            return {row[0]: _past_of(row) for row in rows}

        return self._attempt(read, write=False) or {}

    def samples(self, case_id: str) -> list[Sample]:
        """Oldest first."""

        def read(db: Connection) -> list[Sample]:
            return _stored(db, self._suite_id(db, self._kind), case_id)

        return self._attempt(read, write=False) or []

    def add(self, record: Record) -> bool:
        """Whether it was stored. Adding a run again replaces what it gave before."""
        if record.start.dry_run:
            return False
        return self.add_samples(learn.samples_of(record), self._kind or record.start.card_kind)

    def add_samples(self, samples: Iterable[tuple[str, Sample]], card_kind: str) -> bool:
        new = dict(samples)

        def write(db: Connection) -> bool:
            now_s = time.time()
            db.execute(
                "INSERT OR IGNORE INTO suites VALUES (NULL, ?, ?, 0)", (self._key, card_kind)
            )
            suite = self._suite_id(db, card_kind)
            db.execute("UPDATE suites SET written_epoch_s = ? WHERE id = ?", (now_s, suite))
            for case_id, sample in new.items():
                kept = learn.with_sample(_stored(db, suite, case_id), sample)
                row = (
                    suite,
                    case_id,
                    now_s,
                    *_conclusions(kept),
                    json.dumps([s[:5] for s in kept]),
                )
                db.execute(f"REPLACE INTO cases VALUES ({','.join('?' * len(row))})", row)
            _forget(db, suite, before_s=now_s - FORGET_AFTER_S)
            return True

        return bool(new and self._attempt(write, write=True))

    def _suite_id(self, db: Connection, kind: str | None) -> int | None:
        row = db.execute(
            "SELECT id FROM suites WHERE key = ? AND card_kind = coalesce(?, card_kind) "
            "ORDER BY written_epoch_s DESC",
            (self._key, kind),
        ).fetchone()
        return int(row[0]) if row else None

    def _attempt(self, work: Callable[[Connection], T], *, write: bool) -> T | None:
        try:
            try:
                return transact(work, write=write)
            except BrokenHistoryError as error:
                if (aside := set_aside()) is None:
                    raise
                self._warn(f"{error} It is kept as {aside.name}, and a new history begins.")
                return transact(work, write=write)
        except HistoryError as error:
            if str(error) not in self._warned:
                self._warned.add(str(error))
                self._warn(f"{error} Going on without the history.")
            return None


def _stored(db: Connection, suite: int | None, case_id: str) -> list[Sample]:
    query = "SELECT samples FROM cases WHERE suite = ? AND id = ?"
    row = db.execute(query, (suite, case_id)).fetchone()
    return [Sample(*fields) for fields in json.loads(row[0])] if row else []


def _conclusions(samples: list[Sample]) -> tuple[object, ...]:
    passes = [learn.passes_s(samples, stage) for stage in range(len(STAGES))]
    return (
        learn.last_status(samples),
        learn.has_passed(samples),
        learn.peak_bytes(samples),
        *map(learn.usual_s, passes),
        *map(learn.limit_s, passes),
    )


def _past_of(row: tuple[Any, ...]) -> Past:
    _, status, has_passed, memory_bytes, build_s, run_s, verify_s = row[:7]
    if build_s is None and run_s is None and verify_s is None:
        return Past(None, status)
    estimate = (Estimate if has_passed else PartialEstimate)(
        float(build_s or 0), float(run_s or 0), float(verify_s or 0), int(memory_bytes)
    )
    return Past(estimate, status, row[7:])


def _forget(db: Connection, suite: int | None, before_s: float) -> None:
    """This suite's cases that are gone, and whole suites that nobody runs any more."""
    db.execute("DELETE FROM cases WHERE suite = ? AND written_epoch_s < ?", (suite, before_s))
    stale = "FROM suites WHERE written_epoch_s < ?"
    db.execute(f"DELETE FROM cases WHERE suite IN (SELECT id {stale})", (before_s,))
    db.execute(f"DELETE {stale}", (before_s,))
