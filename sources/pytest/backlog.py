"""The tests that have not started. They tell which fixtures to keep, and which spares to start."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain

from npuflow.suites.case import Case

Unit = str | None
"""Tests of one unit share a fresh process. Those of no unit share the warm workers."""


class Backlog:
    def __init__(self, cases: Sequence[Case], unit_of: Callable[[Case], Unit]) -> None:
        """`cases` are in the planned order, and those of one sequence in the suite's."""
        self.unit_of = unit_of
        self._waiting = {case.id for case in cases}
        self._following: dict[str, Case] = {}
        # A plain dict is slow to find its first item once many have been removed.
        self._warm: OrderedDict[str, Case] = OrderedDict()
        self._warm_heads: OrderedDict[str | None, Case] = OrderedDict()
        self._fresh: OrderedDict[str | None, dict[str, Case]] = OrderedDict()
        """For each sequence, the first test of each unit that has not started."""
        latest: dict[tuple[str | None, Unit], Case] = {}
        for case in cases:
            unit = unit_of(case)
            if before := latest.get((case.sequence, unit)):
                self._following[before.id] = case
            latest[case.sequence, unit] = case
            if unit is None:
                self._warm[case.id] = case
                self._warm_heads.setdefault(case.sequence, case)
            else:
                self._fresh.setdefault(case.sequence, {}).setdefault(unit, case)

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def __contains__(self, case: Case) -> bool:
        return case.id in self._waiting

    def remove(self, case: Case) -> None:
        if case.id not in self._waiting:
            return
        self._waiting.remove(case.id)
        if (unit := self.unit_of(case)) is None:
            del self._warm[case.id]
            self._warm_heads.pop(case.sequence, None)
        elif (units := self._fresh.get(case.sequence)) and units.pop(unit, None) and not units:
            del self._fresh[case.sequence]

    def expected_after(self, case: Case, batch: Sequence[Case] = ()) -> Case | None:
        """pytest's `nextitem`: the likeliest next test of the worker that runs `case`.

        The tests of its `batch` still count as waiting, but will have run by then.
        """
        following = self._following.get(case.id)
        if following and following.id in self._waiting:
            return following
        if self.unit_of(case) is not None:
            return None
        sent = {each.id for each in batch}
        waiting = chain(self._warm_heads.values(), self._warm.values())
        return next((each for each in waiting if each.id not in sent), None)

    def needing_fresh_processes(self, case: Case) -> Iterator[Case]:
        """The likeliest tests to ask for a fresh process after `case`, and on its cards."""
        own = self._fresh.get(case.sequence)
        for units in (own,) if own else self._fresh.values():
            first = next(iter(units.values()))
            if (first.cards, first.env) == (case.cards, case.env):
                yield first
