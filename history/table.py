"""A suite's stored runs, as a table with a column for each case and a row for each run.

A cell is one byte, called a mark: the outcome, and which figures the run has for the case. The
figures themselves are arrays, by case number, that are read only when they are needed. So a run is
added with a few writes, however many cases it has, and a year of marks is read in milliseconds.
Facts are such arrays too. They belong to no run, and so outlast the runs that are dropped.
"""

import json
import zlib
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, fields
from functools import cached_property
from itertools import chain, count
from sqlite3 import Connection
from typing import NamedTuple

from npuflow.history.runs import Run
from npuflow.history.samples import MICROSECONDS, Sample
from npuflow.records.outcomes import Outcome

# The low four bits of a mark. These numbers are stored, so a new outcome goes at the end.
OUTCOMES = (
    *(None, Outcome.PASSED, Outcome.FLAKY, Outcome.LEAKY, Outcome.FAILED, Outcome.TIMED_OUT),
    *(Outcome.XPASSED, Outcome.XFAILED, Outcome.SKIPPED, Outcome.BLOCKED, Outcome.NOT_RUN),
)
OUTCOME_BITS = 0x0F
STAGE_BITS = (0x10, 0x20, 0x40)
METRICS_BIT = 0x80
LAST_RUN, LAST_RUN_US = "last_run_epoch_s", "last_run_us"
"""Facts: when each case last had a result, and how long its run stage took when it last passed."""
LEFT_OUT = "left_out_epoch_s"
"""A fact: when a time budget last left out a case that has never run."""

_CODES = {outcome.value: code for code, outcome in enumerate(OUTCOMES) if outcome}
_NO_RESULT = (0, _CODES[Outcome.NOT_RUN])
_ARRAYS = ("build_us", "run_us", "verify_us", "memory_bytes")
_IDS_IN_A_PART = 10_000
_RUN_COLUMNS = ", ".join(f'"{field.name}"' for field in fields(Run))


class Row:
    """One run. Its figures can be read only during the transaction."""

    def __init__(self, db: Connection, key: int, written_s: float, marks: bytes, run: Run) -> None:
        self._db, self.key, self.written_epoch_s, self.run = db, key, written_s, run
        self.marks = zlib.decompress(marks)
        self._arrays: dict[str, Sequence[int]] = {}

    def microseconds(self, stage: int) -> Sequence[int]:
        return self._array(_ARRAYS[stage])

    def memory_bytes(self) -> Sequence[int]:
        """Present if any build passed."""
        return self._array(_ARRAYS[-1])

    @cached_property
    def metrics(self) -> Mapping[int, Mapping[str, float]]:
        return dict(json.loads(self._figure("metrics")))

    def sample(self, number: int) -> Sample | None:
        mark = self.marks[number] if number < len(self.marks) else 0
        if not (outcome := OUTCOMES[mark & OUTCOME_BITS]):
            return None
        seconds = [
            self.microseconds(stage)[number] / MICROSECONDS if mark & bit else None
            for stage, bit in enumerate(STAGE_BITS)
        ]
        memory_bytes = self.memory_bytes()[number] if mark & STAGE_BITS[0] else 0
        metrics = self.metrics[number] if mark & METRICS_BIT else None
        return Sample(self.run.run_id, self.run.at_epoch_s, outcome, seconds, memory_bytes, metrics)

    def _array(self, name: str) -> Sequence[int]:
        if name not in self._arrays:
            self._arrays[name] = _narrowed(array("q", self._figure(name)))
        return self._arrays[name]

    def _figure(self, name: str) -> bytes:
        query = "SELECT content FROM figures WHERE run = ? AND name = ?"
        return zlib.decompress(self._db.execute(query, (self.key, name)).fetchone()[0])


class Column(NamedTuple):
    case_id: str
    number: int
    marks: bytes
    """One for each of the rows that were asked for."""


class Table:
    """Call `save` after any change."""

    def __init__(self, db: Connection, suite: int) -> None:
        self._db, self._suite = db, suite
        self.case_ids: list[str | None] = []
        """By number. None stands for a forgotten case."""
        query = "SELECT content FROM case_ids WHERE suite = ? ORDER BY part"
        for (part,) in db.execute(query, (suite,)):
            self.case_ids += json.loads(zlib.decompress(part))
        self._saved_ids = list(self.case_ids)

    def facts(self, name: str) -> "array[int]":
        """By case number. Zero is not known."""
        query = "SELECT content FROM facts WHERE suite = ? AND name = ?"
        found = self._db.execute(query, (self._suite, name)).fetchone()
        size = 8 * len(self.case_ids)
        return array("q", (zlib.decompress(found[0]) if found else b"")[:size].ljust(size, b"\0"))

    def remember(self, name: str, values: Mapping[str, int]) -> None:
        numbers, facts = self._numbers(values), self.facts(name)
        for case_id, value in values.items():
            facts[numbers[case_id]] = value
        self._store_facts(name, facts)

    def forget(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            self.case_ids[number] = None
        query = "SELECT name FROM facts WHERE suite = ?"
        for (name,) in self._db.execute(query, (self._suite,)).fetchall():
            facts = self.facts(name)
            for number in numbers:
                facts[number] = 0
            self._store_facts(name, facts)

    def _store_facts(self, name: str, facts: "array[int]") -> None:
        row = (self._suite, name, _packed(facts.tobytes()))
        self._db.execute("INSERT OR REPLACE INTO facts VALUES (?, ?, ?)", row)

    def rows(self) -> list[Row]:
        """Newest first."""
        found = self._db.execute(
            f"SELECT id, written_epoch_s, marks, {_RUN_COLUMNS} FROM runs WHERE suite = ? "
            "ORDER BY at_epoch_s DESC, id DESC",
            (self._suite,),
        )
        return [Row(self._db, row[0], row[1], row[2], Run(*row[3:])) for row in found]

    def columns(self, rows: Sequence[Row]) -> Iterator[Column]:
        """Of the cases that have a result in any of `rows`."""
        width, nothing = len(self.case_ids), bytes(len(rows))
        cells = b"".join(row.marks.ljust(width, b"\0") for row in rows)
        for number, case_id in enumerate(self.case_ids):
            if case_id is not None and (marks := cells[number::width]) != nothing:
                yield Column(case_id, number, marks)

    def add(self, run: Run, samples: Iterable[tuple[str, Sample]], written_epoch_s: float) -> None:
        """It replaces an earlier row of the same run. The samples are read one at a time."""
        ids, own_marks, own_metrics = list[str](), bytearray(), dict[str, Mapping[str, float]]()
        own_arrays = [array("q") for _ in _ARRAYS]
        for case_id, sample in samples:
            mark = _CODES[sample.outcome]
            for bit, times, seconds in zip(STAGE_BITS, own_arrays, sample.seconds, strict=False):
                times.append(round(seconds * MICROSECONDS) if seconds else 0)
                if seconds is not None:
                    mark |= bit
            own_arrays[-1].append(sample.memory_bytes)
            if sample.metrics:
                mark |= METRICS_BIT
                own_metrics[case_id] = sample.metrics
            ids.append(case_id)
            own_marks.append(mark)

        numbers = self._numbers(ids)
        places = list(map(numbers.__getitem__, ids))
        metrics = [(numbers[case_id], own) for case_id, own in own_metrics.items()]
        marks = bytes(array("B", self._spread(places, own_marks)))
        arrays = [array("q", self._spread(places, own)) for own in own_arrays]
        if run.kind != "bisect" and not run.builds_only:
            self._note_last_run(int(run.at_epoch_s), marks, arrays[1])

        same = "SELECT id FROM runs WHERE suite = ? AND run_id = ?"
        self.remove([key for (key,) in self._db.execute(same, (self._suite, run.run_id))])
        values = (self._suite, written_epoch_s, _packed(marks.rstrip(b"\0")), *astuple(run))
        key = self._db.execute(
            f"INSERT INTO runs (suite, written_epoch_s, marks, {_RUN_COLUMNS}) "
            f"VALUES ({', '.join('?' * len(values))})",
            values,
        ).lastrowid
        contents = (*(numbers.tobytes() for numbers in arrays), json.dumps(metrics).encode())
        bits, kinds = (*STAGE_BITS, STAGE_BITS[0], METRICS_BIT), set(marks)
        for name, content, bit in zip((*_ARRAYS, "metrics"), contents, bits, strict=True):
            if any(mark & bit for mark in kinds):
                figure = (key, name, _packed(content))
                self._db.execute("INSERT INTO figures VALUES (?, ?, ?)", figure)

    def remove(self, keys: Sequence[int]) -> None:
        self._db.executemany("DELETE FROM figures WHERE run = ?", zip(keys))
        self._db.executemany("DELETE FROM runs WHERE id = ?", zip(keys))

    def save(self) -> None:
        if self.case_ids == self._saved_ids:
            return
        known = len(self.case_ids) - self.case_ids.count(None)
        self._db.execute("UPDATE suites SET case_count = ? WHERE id = ?", (known, self._suite))
        self._db.execute("DELETE FROM case_ids WHERE suite = ?", (self._suite,))
        for start in range(0, len(self.case_ids), _IDS_IN_A_PART):
            part = _packed(json.dumps(self.case_ids[start : start + _IDS_IN_A_PART]).encode())
            self._db.execute("INSERT INTO case_ids VALUES (?, ?, ?)", (self._suite, start, part))

    def _spread(self, numbers: Sequence[int], values: Sequence[int]) -> list[int]:
        by_number = [0] * len(self.case_ids)
        if any(values):
            for number, value in zip(numbers, values, strict=True):
                by_number[number] = value
        return by_number

    def _note_last_run(self, epoch_s: int, marks: bytes, run_us: Sequence[int]) -> None:
        last_run, last_us = self.facts(LAST_RUN), self.facts(LAST_RUN_US)
        for number, mark in enumerate(marks):
            if has_result(mark) and last_run[number] <= epoch_s:
                last_run[number], last_us[number] = epoch_s, run_us[number] or last_us[number]
        self._store_facts(LAST_RUN, last_run)
        self._store_facts(LAST_RUN_US, last_us)

    def _numbers(self, case_ids: Iterable[str]) -> dict[str | None, int]:
        """A new case takes the number of a forgotten one, once no row has a mark for that."""
        numbers = dict(zip(self.case_ids, count()))
        if new := dict.fromkeys(case_id for case_id in case_ids if case_id not in numbers):
            width = len(self.case_ids)
            used = any_marks(self.rows(), width) if None in numbers else b""
            free = [n for n, mark in enumerate(used) if not mark and self.case_ids[n] is None]
            self.case_ids += [None] * (len(new) - len(free))
            for case_id, number in zip(new, chain(free, count(width)), strict=False):
                self.case_ids[number], numbers[case_id] = case_id, number
        return numbers


def has_result(mark: int) -> bool:
    return mark & OUTCOME_BITS not in _NO_RESULT


def any_marks(rows: Sequence[Row], width: int) -> bytes:
    """By case number, zero if none of `rows` has a result for the case."""
    union = 0
    for row in rows:
        union |= int.from_bytes(row.marks, "little")
    return union.to_bytes(width, "little")


def _packed(content: bytes | bytearray) -> bytes:
    return zlib.compress(content, level=1)


def _narrowed(numbers: "array[int]") -> Sequence[int]:
    """Nearly all times fit in half the memory."""
    with suppress(OverflowError):
        return array("I", numbers)
    return numbers
