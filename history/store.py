"""The results of earlier runs, by suite and kind of card. A fault only warns."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from functools import partial
from itertools import chain
from sqlite3 import Connection
from statistics import median_low
from typing import Self, TypeVar

from npuflow.history.database import HistoryError, transact, transact_or_start_anew
from npuflow.history.joined import EntryLink, JoinedTable, Linked, names_here
from npuflow.history.past import Pasts
from npuflow.history.retention import FORGET_AFTER_S, prune
from npuflow.history.runs import Run, Viewpoint, listed_families, run_of, samples_of
from npuflow.history.samples import RECENT, Past, Sample, telling
from npuflow.history.suite_identity import key_of, tool_keys
from npuflow.history.table import Table
from npuflow.records.events import RunStarted
from npuflow.records.outcomes import Outcome
from npuflow.records.record import Record
from npuflow.suites.frozen import frozen
from npuflow.suites.suite import Suite

T = TypeVar("T")
Samples = Iterable[tuple[str, Sample]]


@frozen()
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

    def __init__(
        self,
        suite_key: str,
        card_kind: str | None,
        warn: Callable[[str], None],
        tool_keys: Mapping[str, str] | None = None,
    ) -> None:
        """Without `tool_keys`, the suite has the entries that it had when it last ran."""
        self._key, self._kind, self._warn = suite_key, card_kind, warn
        self._tool_keys = tool_keys
        self._warned: set[str] = set()

    @classmethod
    def of(cls, suite: Suite, card_kind: str | None, warn: Callable[[str], None]) -> Self:
        return cls(key_of(suite), card_kind, warn, tool_keys(suite))

    def kinds(self) -> list[str]:
        """The kinds of card that it has run on, the latest first. This raises HistoryError."""
        return transact(self._kinds, write=False) or []

    def read(self, reader: Callable[[Table], T]) -> T | None:
        """None if the suite has no history."""

        def read(db: Connection) -> T | None:
            table = self._table(db, self._kind or next(iter(self._kinds(db)), ""))
            return None if table is None else reader(table)

        return self._attempt(read, write=False)

    def facts(self, name: str) -> dict[str, int]:
        """By case id, what `remember` was given under this name."""

        def read(table: Table) -> dict[str, int]:
            pairs = zip(table.case_ids, table.facts(name), strict=True)
            return {case_id: value for case_id, value in pairs if case_id and value}

        return self.read(read) or {}

    def remember(self, name: str, values: Mapping[str, int]) -> None:
        """Keep a number for each case, such as how many cards it needs. Zero forgets one.

        It stays as long as the case does, so give the case a result before or in the next `add`.
        """

        def write(db: Connection) -> None:
            table = Table(db, self._own_suite_id(db, self._kind or "host", time.time()))
            table.remember(name, values)
            table.save()

        if values:
            self._attempt(write, write=True)

    def past(self, viewpoint: Viewpoint | None = None) -> Mapping[str, Past]:
        """By case id."""
        return self.read(lambda table: Pasts(table, viewpoint or Viewpoint()).by_id()) or {}

    def usual_setup_s(self) -> float:
        """How long its latest runs took to reach their first stage."""

        def read(db: Connection) -> list[float]:
            query = (
                "SELECT setup_s FROM runs WHERE suite = ? AND kind IN ('full', 'partial') "
                "AND setup_s IS NOT NULL ORDER BY at_epoch_s DESC LIMIT ?"
            )
            suite = _suite_id(db, self._key, self._kind or next(iter(self._kinds(db)), ""))
            return [setup_s for (setup_s,) in db.execute(query, (suite, RECENT))]

        return median_low(self._attempt(read, write=False) or [0.0])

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
            self._add(run_of(whole, own), partial(_samples_of_all, own), kind, listed)
            for kind, own in by_kind.items()
        ]
        return any(stored)

    def add_run(self, run: Run, samples: Mapping[str, Sample], card_kind: str) -> bool:
        return self._add(run, samples.items, card_kind, frozenset())

    def _add(
        self, run: Run, samples: Callable[[], Samples], card_kind: str, listed: Set[str]
    ) -> bool:
        """Those of `listed` that were once a case, which failed, get a pass."""

        def write(db: Connection) -> bool:
            now_s = time.time()
            # A bisect alone neither keeps a suite, nor makes a kind of card the last.
            suite = self._own_suite_id(db, card_kind, 0 if run.kind == "bisect" else now_s)
            table = Table(db, suite)
            passed = Sample(run.run_id, run.at_epoch_s, Outcome.PASSED, (None, None, None))
            known = (listed and self._links(db) and self._table(db, card_kind)) or table
            fixed = [(name, passed) for name in known.case_ids if name and name in listed]
            table.add(run, chain(fixed, samples()), now_s)
            prune(table, now_s)
            table.save()
            _forget_suites(db, before_s=now_s - FORGET_AFTER_S)
            return True

        return bool(any(samples()) and self._attempt(write, write=True))

    def _own_suite_id(self, db: Connection, kind: str, written_epoch_s: float) -> int:
        """Note the suite and its links, in a transaction that writes."""
        db.execute(
            "INSERT INTO suites (key, card_kind, written_epoch_s) VALUES (?, ?, ?) "
            "ON CONFLICT (key, card_kind) DO UPDATE "
            "SET written_epoch_s = max(written_epoch_s, excluded.written_epoch_s)",
            (self._key, kind, written_epoch_s),
        )
        if self._tool_keys is not None and written_epoch_s:
            db.execute("DELETE FROM links WHERE suite_key = ?", (self._key,))
            links = ((self._key, *link) for link in self._tool_keys.items())
            db.executemany("INSERT INTO links VALUES (?, ?, ?)", links)
        return _suite_id(db, self._key, kind) or 0

    def _links(self, db: Connection) -> dict[str, list[EntryLink]]:
        """By the key of the other suite."""
        query = "SELECT suite_key, prefix, tool_key FROM links WHERE ? IN (suite_key, tool_key)"
        links = [EntryLink(*row) for row in db.execute(query, (self._key,))]
        if self._tool_keys:
            links = [link for link in links if link.suite_key != self._key]
            links += (EntryLink(self._key, *link) for link in self._tool_keys.items())
        by_key: dict[str, list[EntryLink]] = {}
        for link in links:
            other = link.tool_key if link.suite_key == self._key else link.suite_key
            by_key.setdefault(other, []).append(link)
        return by_key

    def _kinds(self, db: Connection) -> list[str]:
        keys = {self._key, *self._links(db)}
        suites = db.execute("SELECT key, card_kind FROM suites ORDER BY written_epoch_s DESC")
        return list(dict.fromkeys(kind for key, kind in suites if key in keys))

    def _table(self, db: Connection, kind: str) -> Table | None:
        own = Table(db, suite) if (suite := _suite_id(db, self._key, kind)) else None
        others = []
        for key, links in self._links(db).items():
            if suite := _suite_id(db, key, kind):
                table, own_ids = Table(db, suite), set(filter(None, own.case_ids if own else ()))
                names = names_here(self._key, links, list(filter(None, table.case_ids)), own_ids)
                others.append(Linked(table, names, is_partial=key == links[0].tool_key))
        return JoinedTable(own, others) if others else own

    def _attempt(self, work: Callable[[Connection], T], *, write: bool) -> T | None:
        try:
            return transact_or_start_anew(work, self._warn, write=write)
        except HistoryError as error:
            if str(error) not in self._warned:
                self._warned.add(str(error))
                self._warn(f"{error} Going on without the history.")
            return None


def _samples_of_all(records: Sequence[Record]) -> Samples:
    return chain.from_iterable(map(samples_of, records))


def _suite_id(db: Connection, key: str, kind: str) -> int | None:
    query = "SELECT id FROM suites WHERE key = ? AND card_kind = ?"
    return next((int(suite) for (suite,) in db.execute(query, (key, kind))), None)


def _forget_suites(db: Connection, before_s: float) -> None:
    suites = "FROM suites WHERE written_epoch_s < ?"
    own = [f"FROM {t} WHERE suite IN (SELECT id {suites})" for t in ("runs", "facts", "case_ids")]
    for rows in (f"FROM figures WHERE run IN (SELECT id {own[0]})", *own, suites):
        db.execute(f"DELETE {rows}", (before_s,))
