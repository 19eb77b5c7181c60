"""Choose cases in rounds: one of each function, then each value, then each pair, then the rest.

The urgent cases get these four rounds before any other does. Nothing here reads a clock, so the
same history gives the same choice.
"""

from collections.abc import Callable, Iterable, Sequence, Set
from typing import NamedTuple

from npuflow.scheduling.budget.capacity import Capacity
from npuflow.scheduling.budget.cover import cover
from npuflow.suites.coverage import SIZES, Function

_LEAST_COST_S = 1e-4
_TIE = 0.25
"""Costs within this share of each other are a tie, which the case that has waited longer wins."""
_SKIP_FACTOR = 1000
"""A test that skips is quick and covers nothing, so it must not pass for a bargain."""


class Urgency(NamedTuple):
    """What the history and the user's changes say of the cases."""

    required: Sequence[int]
    """These are taken at any cost."""
    urgent: Sequence[Set[int]]
    """The most urgent kind first."""
    runs_missed: Sequence[int]
    """By case, how many runs there have been since its last."""
    last_run_s: Sequence[float]
    skipping: Set[int]
    """The cases that were skipped in their last run."""


def choose(capacity: Capacity, functions: Sequence[Function], urgency: Urgency) -> dict[int, int]:
    """The chosen cases, each with the number of its round."""
    return _Chooser(capacity, functions, urgency).rounds()


class _Chooser:
    def __init__(self, capacity: Capacity, functions: Sequence[Function], urgency: Urgency):
        self._capacity = capacity
        self._functions = functions
        self._urgency = urgency
        self._round = 0
        self._costs_s = [
            max(_LEAST_COST_S, capacity.cost_s(case)) for case in range(len(urgency.runs_missed))
        ]
        for case in urgency.skipping:
            self._costs_s[case] *= _SKIP_FACTOR

    def rounds(self) -> dict[int, int]:
        for case in self._urgency.required:
            self._capacity.take(case, self._round, at_any_cost=True)
        everything = set(self._capacity.short_enough())
        for cases in (*(urgent & everything for urgent in self._urgency.urgent), everything):
            for size in SIZES:
                cases = self._still_possible(cases)
                self._cover(cases, size)
                self._round += 1
            self._take(self._capacity, sorted(self._still_possible(cases), key=self._stalest))
            self._round += 1
        return self._capacity.chosen

    def _still_possible(self, cases: Iterable[int]) -> set[int]:
        capacity = self._capacity
        return {c for c in cases if c not in capacity.chosen and capacity.has_room_for(c)}

    def _cover(self, cases: Set[int], size: int) -> None:
        """Where the time runs out, waiting counts for more. Or else the same cheap cases would win
        in every run, and the others would never have their turn."""
        costs_s, missed = self._costs_s, self._urgency.runs_missed

        def picks(cost: Callable[[int], float]) -> list[int]:
            return cover(self._functions, size, cases, self._capacity.chosen, cost)

        if not cases:
            return
        trial = self._capacity.trial()
        all_fit = self._take(trial, picks(lambda c: costs_s[c] * (1 + _TIE / (1 + missed[c]))))
        if all_fit or len({missed[case] for case in cases}) == 1:
            self._capacity = trial
        else:
            self._take(self._capacity, picks(lambda c: costs_s[c] / (1 + missed[c])))

    def _take(self, capacity: Capacity, cases: Iterable[int]) -> bool:
        """Take each that fits. Return whether all did."""
        refused = [case for case in cases if not capacity.take(case, self._round)]
        return not refused

    def _stalest(self, case: int) -> tuple[float, float, int]:
        return self._urgency.last_run_s[case], self._costs_s[case], case
