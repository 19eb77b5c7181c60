"""What a set of cases takes of each pool, and whether a time limit leaves room for one more."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from copy import copy
from typing import Self

from npuflow.scheduling.workload import RUN, SERIAL, Pools, Workload

_ROUNDING = 1 + 1e-9


class Capacity:
    """It adds up work, and so ignores the gaps that a real order leaves."""

    def __init__(
        self,
        workload: Workload,
        pools: Pools,
        limit_s: float,
        companions: Mapping[int, Sequence[int]],
    ) -> None:
        self.chosen: dict[int, int] = {}
        """Each with the round in which it was taken."""
        self._workload = workload
        self._pools = pools
        self._limit_s = limit_s * _ROUNDING
        self._companions = companions
        self._used_s: defaultdict[Hashable, float] = defaultdict(float)
        self._refused: set[tuple[int, ...]] = set()
        """Lists of prerequisites for which there is no room."""

    def trial(self) -> Self:
        """A copy, in which cases can be taken without any effect here."""
        other = copy(self)
        other.chosen, other._used_s = self.chosen.copy(), self._used_s.copy()
        other._refused = self._refused.copy()
        return other

    def short_enough(self) -> list[int]:
        """The cases that could end in time with their prerequisites, if nothing else ran."""
        workload = self._workload
        lengths_s = list(map(sum, workload.seconds))
        for case in workload.topological_order if any(workload.needs) else ():
            lengths_s[case] += max((lengths_s[other] for other in workload.needs[case]), default=0)
        return [case for case, length_s in enumerate(lengths_s) if length_s <= self._limit_s]

    def cost_s(self, case: int) -> float:
        return sum(seconds for _, seconds in self._of_pools(case))

    def has_room_for(self, case: int) -> bool:
        """For the case itself, whatever it needs."""
        return all(self._used_s[what] + s <= self._limit_s for what, s in self._demands(case))

    def take(self, case: int, round_: int, *, at_any_cost: bool = False) -> bool:
        """Take the case with all that it needs, or take nothing."""
        if case in self.chosen:
            return True
        needed = (*self._workload.needs[case], *self._companions.get(case, ()))
        if needed in self._refused:
            return False
        taken: set[int] = set()
        more_s: defaultdict[Hashable, float] = defaultdict(float)
        if not self._add_up(needed, taken, more_s, at_any_cost):
            self._refused.add(needed)
            return False
        if not self._add_up([case], taken, more_s, at_any_cost):
            return False
        for what, seconds in more_s.items():
            self._used_s[what] += seconds
        self.chosen.update(dict.fromkeys(taken, round_))
        return True

    def _add_up(
        self,
        cases: Sequence[int],
        taken: set[int],
        more_s: defaultdict[Hashable, float],
        at_any_cost: bool,
    ) -> bool:
        stack = list(cases)
        while stack:
            if (case := stack.pop()) in taken or case in self.chosen:
                continue
            taken.add(case)
            for what, seconds in self._demands(case):
                more_s[what] += seconds
                if self._used_s[what] + more_s[what] > self._limit_s and not at_any_cost:
                    return False
            stack += (*self._workload.needs[case], *self._companions.get(case, ()))
        return True

    def _of_pools(self, case: int) -> Iterator[tuple[Hashable, float]]:
        """For how long it would take up each whole pool."""
        workload, pools = self._workload, self._pools
        build_s, run_s, verify_s = workload.seconds[case]
        if build_s:
            yield "build", build_s / pools.jobs
        if verify_s:
            yield "verify", verify_s / pools.jobs
        on_cards = workload.cards[case] > 0
        slots = max(1, pools.cards * pools.slots) if on_cards else pools.cpu_slots
        is_serial = SERIAL in workload.locks.get(case, ())
        share = 1 if is_serial else min(1, workload.slots_taken(case, pools) / slots)
        yield "cards" if on_cards else "cpu", run_s * share

    def _demands(self, case: int) -> Iterator[tuple[Hashable, float]]:
        workload = self._workload
        yield from self._of_pools(case)
        run_s = workload.seconds[case][RUN]
        if (group := workload.groups[case]) and workload.cards[case]:
            yield ("group", group), run_s * min(1, workload.cards[case]) / self._pools.slots
        for name in workload.locks.get(case, ()):
            yield ("lock", name), run_s
        if (sequence := workload.sequences.get(case)) and sequence not in workload.splittable:
            yield ("sequence", sequence), run_s
