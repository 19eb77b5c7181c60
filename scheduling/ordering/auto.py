"""The default strategy: draft some plans, take the soundest, and improve it by local search.

Effort is counted in simulations and never by the clock, so the same input gives the same plan.
"""

from dataclasses import replace
from math import isqrt
from random import Random

from npuflow.scheduling.bounds import lower_bound
from npuflow.scheduling.graph import priorities
from npuflow.scheduling.ordering.candidates import Drafter, Recipe, descending
from npuflow.scheduling.ordering.classic import ClassicOrders
from npuflow.scheduling.ordering.search import Search
from npuflow.scheduling.workload import Plan, Pools, Workload

MAX_SIMULATED_CASES = 100_000
"""About a second of planning."""
SIMULATED_CASES_PER_SECOND = 4_000
"""Of the suite's own length, so that planning stays a few percent of a short suite."""
MAX_IDLE_MIN_SIZE = 16_000
"""Size times workers. Past it, `npu-idle-min` alone would take longer than the whole search."""

_GOOD_ENOUGH = 1.001
_MAX_DRAFTS = 40
_FINALISTS = 4
_MIN_SIMULATIONS = 50


def auto_plan(workload: Workload, pools: Pools, classic: ClassicOrders) -> Plan:
    """On paper it ends no later than any classic plan that it is given the time to try."""
    bound_s = lower_bound(workload, pools).seconds
    if not bound_s or len(workload) == 1:
        return _awaited_first(workload)
    rng = Random(0)
    simulations = _simulations(workload, bound_s)
    search = Search(workload, pools, simulations, rng)

    drafter = Drafter(workload, pools, bound_s)
    draws = min(2 * isqrt(simulations) - 2, _MAX_DRAFTS)
    recipes = [Recipe(), *(Recipe.drawn(rng) for _ in range(draws))]
    search.simulations_left -= len(recipes)  # A draft costs about as much as a simulation.
    drafts = {tuple(plan.order): plan for plan in map(drafter.plan, recipes)}
    drafted = [(search.on_paper(plan), plan) for plan in drafts.values()]
    classics = [(search.on_paper(plan), plan) for plan in _classic_plans(workload, pools, classic)]

    ranked = sorted(drafted + classics, key=lambda tried: tried[0])
    if simulations < _MIN_SIMULATIONS:
        return ranked[0][1]
    finalists = [search.scored(plan, s) for s, plan in ranked[: _FINALISTS + simulations // 150]]
    soundest = min(finalists, key=lambda scored: scored.expected_s)
    best = search.improved(soundest, bound_s * _GOOD_ENOUGH)
    return best.plan if best.makespan_s <= min(s for s, _ in classics) else ranked[0][1]


def _size(workload: Workload) -> int:
    """In cases, with two edges counted as one."""
    return len(workload) + sum(map(len, (*workload.needs, *workload.after))) // 2


def _simulations(workload: Workload, bound_s: float) -> int:
    size = _size(workload)
    # A small suite has few orders worth trying, and is the one whose start a user waits for.
    useful = min(len(workload) ** 3 // 40, int(bound_s * SIMULATED_CASES_PER_SECOND / size))
    return min(max(useful, 2 * _MIN_SIMULATIONS), MAX_SIMULATED_CASES // size)


def _classic_plans(workload: Workload, pools: Pools, classic: ClassicOrders) -> list[Plan]:
    strategies = ["default", "fixed", "build-desc", "frontload-build-desc"]
    if _size(workload) * min(pools.jobs, len(workload)) <= MAX_IDLE_MIN_SIZE:
        strategies.append("npu-idle-min")
    orders = dict.fromkeys(tuple(classic.order(strategy)) for strategy in strategies)
    return [Plan(order) for order in orders]


def _awaited_first(workload: Workload) -> Plan:
    """With no timings: cases that others wait for, by the stages behind them, then the rest."""
    counted = replace(workload, seconds=list(workload.has_stage))
    awaited = zip(priorities(counted), workload.dependents, workload.followers, strict=True)
    order = descending([stages if any(waiting) else 0 for stages, *waiting in awaited])
    return Plan(order, order, order)
