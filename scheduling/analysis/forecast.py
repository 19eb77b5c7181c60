"""What a plan comes to on the dispatcher, and what other strategies or more hardware would."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Self

from npuflow.scheduling.bounds import Bound, lower_bound
from npuflow.scheduling.ordering.auto import MAX_SIMULATED_CASES
from npuflow.scheduling.ordering.classic import ClassicOrders
from npuflow.scheduling.ordering.strategies import STRATEGIES, Strategy, make_plan
from npuflow.scheduling.simulator import makespan, simulate
from npuflow.scheduling.timeline import Timeline
from npuflow.scheduling.workload import RUN, Estimate, Plan, Pools, Workload
from npuflow.suites.frozen import frozen

_MORE_CARDS_AND_JOBS = ((1, 0), (2, 0), (0, 4), (0, 8), (2, 4))
_LEAST_GAIN = 0.05


@frozen()
class Forecast:
    strategy: Strategy
    pools: Pools
    plan: Plan
    timeline: Timeline
    bound: Bound
    card_idle_s: float
    """Summed over all card slots, from the start of the run to its end."""

    @classmethod
    def of(cls, strategy: Strategy, workload: Workload, pools: Pools, plan: Plan) -> Self:
        timeline = simulate(workload, pools, plan)
        busy_s = sum(
            (span.end_s - span.start_s) * workload.slots_taken(span.case, pools)
            for span in timeline.spans
            if span.slots
        )
        idle_s = max(0.0, pools.cards * pools.slots * timeline.makespan_s - busy_s)
        return cls(strategy, pools, plan, timeline, lower_bound(workload, pools), idle_s)

    @property
    def makespan_s(self) -> float:
        return self.timeline.makespan_s


@frozen()
class Alternatives:
    """Plans for the same cases and timings as the `chosen` one."""

    chosen: Forecast
    workload: Workload
    timings: Mapping[str, Estimate]
    listed: Sequence[str]
    frontload_count: int

    def strategies(self) -> Iterator[tuple[Forecast, float]]:
        """Each with presmoke's dependency violation in seconds. `fixed` needs a schedule file."""
        chosen = self.chosen
        classic = ClassicOrders(self.workload, chosen.pools.jobs, self.timings)
        for strategy in STRATEGIES:
            if strategy == chosen.strategy:
                forecast = chosen
            elif strategy != "fixed" or self.listed:
                forecast = self._forecast(strategy, chosen.pools)
            else:
                continue
            yield forecast, classic.score(forecast.plan.order).violation_us / 1e6

    def more_hardware(self) -> Iterator[Forecast]:
        """Each planned afresh. Stages are taken to last as long as they do now."""
        pools = self.chosen.pools
        for cards, jobs in _MORE_CARDS_AND_JOBS:
            if pools.cards or not cards:
                more = replace(pools, cards=pools.cards + cards, jobs=pools.jobs + jobs)
                yield self._forecast(self.chosen.strategy, more)

    def gain_from_splitting(self) -> float:
        """The share of the makespan that cutting the sequences would save, if it is worth telling.

        With no timings, all tests are taken to be equally long.
        """
        chosen, workload, whole_s = self.chosen, self.workload, self.chosen.makespan_s
        if not workload.sequences or workload.splittable:
            return 0.0
        if not whole_s:
            workload = workload.with_nominal_times()
            whole_s = makespan(workload, chosen.pools, chosen.plan)
        split, pools = workload.with_split_sequences(), chosen.pools
        if len(split) > MAX_SIMULATED_CASES and not any(map(any, (split.needs, split.groups))):
            end_s = _evenly_spread_s(split, pools)
        elif (end_s := lower_bound(split, pools).seconds) <= (1 - _LEAST_GAIN) * whole_s:
            end_s = makespan(split, pools, self._plan(chosen.strategy, split, pools))
        gain = 1 - end_s / whole_s
        return gain if gain >= _LEAST_GAIN else 0.0

    def _forecast(self, strategy: Strategy, pools: Pools) -> Forecast:
        plan = self._plan(strategy, self.workload, pools)
        return Forecast.of(strategy, self.workload, pools, plan)

    def _plan(self, strategy: Strategy, workload: Workload, pools: Pools) -> Plan:
        return make_plan(
            strategy,
            workload,
            pools,
            timings=self.timings,
            listed=self.listed,
            frontload_count=self.frontload_count,
        )


def _evenly_spread_s(workload: Workload, pools: Pools) -> float:
    """So many independent runs leave no gaps worth a simulation."""
    runs_s = [times[RUN] for times in workload.seconds]
    work_s = sum(run_s * workload.slots_taken(case, pools) for case, run_s in enumerate(runs_s))
    return max(work_s / (pools.cards * pools.slots or pools.cpu_slots), *runs_s)
