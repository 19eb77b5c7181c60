"""One history for a test, whether a suite file's entry ran it or `npuflow pytest` did.

The two are stored as two suites, in which the test's name differs by the entry's prefix. A link
names the two and the prefix. Whoever reads one of them gets the runs of the other as well.
"""

from array import array
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from npuflow.history.table import Row, Table


class EntryLink(NamedTuple):
    suite_key: str
    prefix: str
    tool_key: str


def names_here(
    key: str, links: Sequence[EntryLink], ids: Collection[str], own_ids: Collection[str]
) -> dict[str, str]:
    """For the `ids` of one linked suite, their names in the suite `key`.

    If two entries run a test, they may run it in two ways, so neither is the test itself.
    """
    prefixes = [link.prefix for link in links]
    if key == links[0].tool_key:
        pairs = [(i, i.removeprefix(p)) for i in ids for p in prefixes if i.startswith(p)]
    elif len(links) == 1:
        pairs = [(i, prefixes[0] + i) for i in ids]
    else:
        pairs = [(i, p + i) for i in ids for p in prefixes if p + i in own_ids]
    there, here = Counter(pair[0] for pair in pairs), Counter(pair[1] for pair in pairs)
    return {old: new for old, new in pairs if there[old] == here[new] == 1}


class Linked(NamedTuple):
    table: Table
    names: Mapping[str, str]
    is_partial: bool
    """Whether even its full runs cover only a part of the suite that reads them."""


class JoinedTable(Table):
    """Only for reading."""

    def __init__(self, own: Table | None, others: Sequence[Linked]) -> None:
        self._own, self._others = own, others
        self.case_ids = list(own.case_ids) if own else []
        known = set(self.case_ids)
        new = (name for other in others for name in other.names.values() if name not in known)
        self.case_ids += dict.fromkeys(new)
        self._places = [self._numbers_in(other) for other in others]

    def _numbers_in(self, other: Linked) -> Sequence[int]:
        """Each case's number there, or else one that is above them all."""
        ids = other.table.case_ids
        there = {other.names[old]: n for n, old in enumerate(ids) if old and old in other.names}
        return array("I", (there.get(name or "", len(ids)) for name in self.case_ids))

    def facts(self, name: str) -> "array[int]":
        """Where two suites know a fact, the higher counts."""
        facts = self._own.facts(name) if self._own else array("q")
        facts.extend([0] * (len(self.case_ids) - len(facts)))
        for other, numbers in zip(self._others, self._places, strict=True):
            theirs = other.table.facts(name) + array("q", [0])
            facts = array("q", map(max, facts, map(theirs.__getitem__, numbers)))
        return facts

    def rows(self) -> list[Row]:
        rows = self._own.rows() if self._own else []
        for (table, _, is_partial), numbers in zip(self._others, self._places, strict=True):
            absent = len(table.case_ids)
            renumbered = (_LinkedRow(row, numbers, absent, is_partial) for row in table.rows())
            rows += (row for row in renumbered if row.marks)
        return sorted(rows, key=lambda row: (row.run.at_epoch_s, row.key), reverse=True)


class _LinkedRow(Row):
    """`numbers` has each case's number in `row`, or else `absent`, which is above them all."""

    def __init__(self, row: Row, numbers: Sequence[int], absent: int, is_partial: bool) -> None:
        self._row, self._numbers, self._absent = row, numbers, absent
        self._arrays = {}
        self.key, self.written_epoch_s, self.run = row.key, row.written_epoch_s, row.run
        if is_partial and row.run.kind == "full":
            self.run = replace(row.run, kind="partial")
        marks = row.marks.ljust(absent + 1, b"\0")
        self.marks = bytes(map(marks.__getitem__, numbers)).rstrip(b"\0")

    @cached_property
    def metrics(self) -> Mapping[int, Mapping[str, float]]:
        own = self._row.metrics
        return {here: own[there] for here, there in enumerate(self._numbers) if there in own}

    def _array(self, name: str) -> Sequence[int]:
        if name not in self._arrays:
            figures = [*self._row._array(name)]
            figures += [0] * (self._absent + 1 - len(figures))
            self._arrays[name] = array("q", map(figures.__getitem__, self._numbers))
        return self._arrays[name]
