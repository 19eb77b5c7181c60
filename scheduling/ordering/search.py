"""Improve a plan on the real dispatcher, within a fixed number of simulations."""

from collections.abc import Iterator
from functools import cached_property
from math import exp
from random import Random
from typing import NamedTuple

from npuflow.scheduling.ordering.moves import deciding_spans, neighbour
from npuflow.scheduling.simulator import makespan, simulate
from npuflow.scheduling.workload import Plan, Pools, Seconds, Workload

NOISE = 0.2
"""How wrong an estimate is on a normal night, as the sigma of a log-normal factor."""
JITTER = 0.01
"""Even true estimates are this far off, which undoes a plan that hangs on a near tie."""

_PAPER_WEIGHT, _JITTER_WEIGHT, _NOISE_WEIGHT = 0.3, 0.2, 0.5
_SIDESTEP_SHARE = 0.2


class Scored(NamedTuple):
    plan: Plan
    makespan_s: float
    """On paper: if every estimate is exact."""
    expected_s: float
    """Blended with the makespans of nights on which they are not."""


class Search:
    def __init__(self, workload: Workload, pools: Pools, simulations: int, rng: Random) -> None:
        self.simulations_left = simulations
        self._workload = workload
        self._pools = pools
        self._rng = rng
        self._noisy_pairs = min(2 + simulations // 400, 8)

    def on_paper(self, plan: Plan) -> float:
        self.simulations_left -= 1
        return makespan(self._workload, self._pools, plan)

    def scored(self, plan: Plan, makespan_s: float) -> Scored:
        self.simulations_left -= len(self._nights)
        off_s = sum(
            weight * makespan(self._workload, self._pools, plan, night)
            for weight, night in self._nights
        )
        return Scored(plan, makespan_s, _PAPER_WEIGHT * makespan_s + off_s)

    def improved(self, best: Scored, good_enough_s: float) -> Scored:
        """Keep each move that is worse neither on paper nor in expectation."""
        deciding = None
        while self.simulations_left > 0 and max(best.makespan_s, best.expected_s) > good_enough_s:
            if deciding is None:
                self.simulations_left -= 1
                deciding = deciding_spans(simulate(self._workload, self._pools, best.plan))
            plan = neighbour(best.plan, self._workload.needs, deciding, self._rng)
            makespan_s = self.on_paper(plan)
            # Most moves change nothing on paper. Judging them all would use up the budget.
            sidestep = makespan_s == best.makespan_s and self._rng.random() < _SIDESTEP_SHARE
            if makespan_s < best.makespan_s or sidestep:
                tried = self.scored(plan, makespan_s)
                if tried.expected_s <= best.expected_s:
                    best, deciding = tried, None
        return best

    @cached_property
    def _nights(self) -> list[tuple[float, Seconds]]:
        """Every plan meets the same nights, so that their differences are the plans' own."""
        nights = [(_JITTER_WEIGHT / 2, night) for night in self._opposite_nights(JITTER)]
        for _ in range(self._noisy_pairs):
            weight = _NOISE_WEIGHT / (2 * self._noisy_pairs)
            nights += [(weight, night) for night in self._opposite_nights(NOISE)]
        return nights

    def _opposite_nights(self, sigma: float) -> Iterator[Seconds]:
        """Each stage is slow on one night and as fast on the other, so none is only ever lucky."""
        gauss = self._rng.gauss
        factors = [[exp(gauss(0, sigma)) for _ in range(3)] for _ in self._workload.ids]
        mean = exp(sigma**2 / 2)
        for sign in (1, -1):
            yield [
                (build_s * b**sign / mean, run_s * r**sign / mean, verify_s * v**sign / mean)
                for (build_s, run_s, verify_s), (b, r, v) in zip(
                    self._workload.seconds, factors, strict=True
                )
            ]
