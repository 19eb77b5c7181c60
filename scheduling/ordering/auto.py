"""The default strategy: draft some plans, take the soundest, and improve it by local search.

Effort is counted in simulations and never by the clock, so the same input gives the same plan.
Past `MAX_SIMULATED_CASES / _MIN_SIMULATIONS` cases there is no search, and the best draft stands.
"""

from collections.abc import Sequence
from math import inf, isqrt
from random import Random

from npuflow.scheduling.bounds import lower_bound
from npuflow.scheduling.graph import priorities
from npuflow.scheduling.ordering.candidates import Candidates, Weights, descending
from npuflow.scheduling.ordering.classic import ClassicOrders
from npuflow.scheduling.ordering.pieces import contracted, expanded, pieces_of
from npuflow.scheduling.ordering.search import Search
from npuflow.scheduling.simulator import makespan
from npuflow.scheduling.workload import Plan, Pools, Workload

MAX_SIMULATED_CASES = 100_000
"""About a second of planning."""
SIMULATED_CASES_PER_SECOND = 4_000
"""Of the suite's own length, so that planning stays a few percent of a short suite."""
MAX_IDLE_MIN_SIZE = 16_000
"""Size times workers. Past it, `npu-idle-min` alone would take longer than the whole search."""

_GOOD_ENOUGH = 1.001
_QUICK_SEARCH = MAX_SIMULATED_CASES // 20
"""A search of fewer simulated cases ends before another process could start."""
_TOO_LARGE_TO_COMPARE = MAX_SIMULATED_CASES // 2
_MAX_DRAFTS = 40
_FINALISTS = 4
_MIN_SIMULATIONS = 50
_BACKFILL_COST = 3
"""How much slower a simulation is when runs differ in size."""

_LONG_TESTS = (inf, 0.1, 0.02)
"""The shares of the bound from which a test is cut out of a splittable sequence, to go early."""
_WORTH_A_CUT = 1.01


def auto_plan(workload: Workload, pools: Pools, classic: ClassicOrders) -> Plan:
    """On paper it ends no later than any classic plan that it is given the time to try."""
    if workload.sequences:
        return _plan_by_pieces(workload, pools)
    if _is_a_heap_of_runs(workload):
        return _longest_first(workload)
    bound_s = lower_bound(workload, pools).seconds
    if not bound_s or len(workload) == 1:
        return _untimed(workload, [1] * len(workload))
    return _searched(workload, pools, bound_s, _classic_plans(workload, pools, classic))


def first_draft(workload: Workload, pools: Pools) -> Plan | None:
    """A plan to start with, a hundred times sooner than `auto_plan`. None if that is quick."""
    is_quick = workload.sequences or _is_a_heap_of_runs(workload)
    bound_s = 0.0 if is_quick else lower_bound(workload, pools).seconds
    if not bound_s or _simulations(workload, bound_s) * _cost(workload) < _QUICK_SEARCH:
        return None
    plans = Candidates(workload, pools, bound_s).plans([Weights()])
    if len(plans) == 1:
        return plans[0]
    return min(plans, key=lambda plan: makespan(workload, pools, plan))


def _is_a_heap_of_runs(workload: Workload) -> bool:
    """Too many to search, and with nothing but their lengths to tell them apart."""
    if len(workload) <= _TOO_LARGE_TO_COMPARE or workload.locks or workload.has_mixed_sizes:
        return False
    only_runs = set(workload.has_stage) == {(False, True, False)}
    return only_runs and not any(map(any, (workload.needs, workload.after, workload.groups)))


def _longest_first(workload: Workload) -> Plan:
    order = descending(workload.seconds)
    return Plan(order, order, order)


def _searched(workload: Workload, pools: Pools, bound_s: float, rivals: Sequence[Plan]) -> Plan:
    rng = Random(0)
    simulations = _simulations(workload, bound_s)
    search = Search(workload, pools, simulations, rng)

    draws = min(2 * isqrt(simulations) - 2, _MAX_DRAFTS)
    weights = [Weights(), *(Weights.drawn(rng) for _ in range(draws))]
    search.simulations_left -= len(weights)  # A draft costs about as much as a simulation.
    drafts = Candidates(workload, pools, bound_s).plans(weights)
    if len(drafts) == 1 and not rivals and simulations < _MIN_SIMULATIONS:
        return drafts[0]
    tried = [(search.on_paper(plan), plan) for plan in (*drafts, *rivals)]
    rivals_s = min((end_s for end_s, _ in tried[len(drafts) :]), default=inf)

    ranked = sorted(tried, key=lambda pair: pair[0])
    if simulations < _MIN_SIMULATIONS:
        return ranked[0][1]
    finalists = [search.scored(plan, s) for s, plan in ranked[: _FINALISTS + simulations // 150]]
    soundest = min(finalists, key=lambda scored: scored.expected_s)
    best = search.improved(soundest, bound_s * _GOOD_ENOUGH)
    return best.plan if best.makespan_s <= rivals_s else ranked[0][1]


def _plan_by_pieces(workload: Workload, pools: Pools) -> Plan:
    """Of the ways to cut the sequences, take the coarsest that ends about as soon as any."""
    is_timed = any(map(any, workload.seconds))
    bound_s = lower_bound(workload, pools).seconds if is_timed and workload.splittable else inf
    # Only the finest cutting is made where there is no time to simulate the others.
    shares = _LONG_TESTS if len(workload) <= _TOO_LARGE_TO_COMPARE else _LONG_TESTS[-1:]
    cuttings = [pieces_of(workload, long_s) for long_s in {s * bound_s: 0 for s in shares}]
    plans = []
    for pieces in {len(pieces): pieces for pieces in cuttings}.values():
        model = contracted(workload, pieces)
        if is_timed:
            plan = _quickly_searched(model, pools)
        else:
            side_by_side = max(pools.cards * pools.slots, 1) > 1 or not all(model.cards)
            plan = _untimed(model, [len(piece) if side_by_side else 1 for piece in pieces])
        plans.append(expanded(workload, pieces, model, plan))
    if len(plans) == 1 or len(workload) * len(plans) > _TOO_LARGE_TO_COMPARE:
        return plans[-1]
    ends_s = [makespan(workload, pools, plan) for plan in plans]
    return next(p for p, s in zip(plans, ends_s, strict=True) if s <= min(ends_s) * _WORTH_A_CUT)


def _quickly_searched(model: Workload, pools: Pools) -> Plan:
    """The model is too rough to be worth a search for the last percent.

    On shared cards it is rougher still, since it knows nothing of memory.
    """
    bound_s = lower_bound(model, pools).seconds
    plan = Candidates(model, pools, bound_s).plans([Weights()])[0]
    if pools.slots > 1 or makespan(model, pools, plan) <= bound_s * _WORTH_A_CUT:
        return plan
    return _searched(model, pools, bound_s, ())


def _size(workload: Workload) -> int:
    """In cases, with two edges counted as one."""
    return len(workload) + sum(map(len, (*workload.needs, *workload.after))) // 2


def _cost(workload: Workload) -> int:
    """Of one simulation, in plain cases."""
    return _size(workload) * (_BACKFILL_COST if workload.has_mixed_sizes else 1)


def _simulations(workload: Workload, bound_s: float) -> int:
    size = _cost(workload)
    # A small suite has few orders worth trying, and is the one whose start a user waits for.
    useful = min(len(workload) ** 3 // 40, int(bound_s * SIMULATED_CASES_PER_SECOND / size))
    return min(max(useful, 2 * _MIN_SIMULATIONS), MAX_SIMULATED_CASES // size)


def _classic_plans(workload: Workload, pools: Pools, classic: ClassicOrders) -> list[Plan]:
    if len(workload) > _TOO_LARGE_TO_COMPARE:
        return []
    if workload.has_mixed_sizes and _size(workload) * _MIN_SIMULATIONS > MAX_SIMULATED_CASES:
        return []  # They take no account of sizes, and are slow to simulate.
    strategies = ["default", "fixed", "build-desc", "frontload-build-desc"]
    if _size(workload) * min(pools.jobs, len(workload)) <= MAX_IDLE_MIN_SIZE:
        strategies.append("npu-idle-min")
    orders = dict.fromkeys(tuple(classic.order(strategy)) for strategy in strategies)
    return [Plan(order) for order in orders]


def _untimed(workload: Workload, tests: Sequence[int]) -> Plan:
    """Cases that others wait for, by the stages behind them. Then the widest, then by `tests`."""
    counted = workload.with_seconds(workload.has_stage)
    awaited = zip(priorities(counted), workload.dependents, workload.followers, strict=True)
    behind = [stages if any(waiting) else 0 for stages, *waiting in awaited]
    order = descending(list(zip(behind, (c or 1 for c in workload.cards), tests, strict=True)))
    return Plan(order, order, order)
