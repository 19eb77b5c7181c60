"""Reorder short cases so that those which build together also run and verify together.

When builds run ahead of the cards, a priority for runs shuffles a long queue, and the members of
any batch lie far apart in one stage or another.
"""

from collections.abc import Sequence
from dataclasses import replace

from npuflow.scheduling.simulator import simulate
from npuflow.scheduling.timeline import Timeline
from npuflow.scheduling.workload import RUN, Plan, Pools, Workload

_ENDINGS = (0.03, 0.1, 0.25, 1.0)
"""The shares of the cases, counted from the end, that keep the plan's own order of runs."""
_ROUNDING_S = 1e-9


def lined_up(
    workload: Workload, pools: Pools, plan: Plan, short: Sequence[bool]
) -> tuple[Plan, Timeline]:
    """A plan that ends no later, and its timeline. Only `short` cases trade places."""
    timeline = simulate(workload, pools, plan)
    # The order of the runs says where sequences are cut, and they run together already.
    short = [is_short and case not in workload.sequences for case, is_short in enumerate(short)]
    if plan.run_order is None or not any(short):
        # Runs follow the builds already, and the order may be one that the user asked for.
        return plan, timeline
    as_planned = _by_run(timeline, short)
    as_ready = _by_run(simulate(workload, pools, Plan(plan.order)), short)
    for share in _ENDINGS:
        ending = as_planned[int(len(as_planned) * (1 - share)) :]
        late = set(ending)
        line = [case for case in as_ready if case not in late] + ending
        trial = replace(
            plan,
            order=_refilled(plan.order, short, line),
            run_order=_refilled(plan.run_order, short, line),
            verify_order=plan.verify_order and _refilled(plan.verify_order, short, line),
        )
        tried = simulate(workload, pools, trial)
        if tried.makespan_s <= timeline.makespan_s + _ROUNDING_S:
            return trial, tried
    return plan, timeline


def _by_run(timeline: Timeline, short: Sequence[bool]) -> list[int]:
    """The short cases by the start of their run, or of their first stage if they have no run."""
    position: dict[int, int] = {}
    for index, span in enumerate(timeline.spans):
        if short[span.case] and (span.stage == RUN or span.case not in position):
            position[span.case] = index
    return sorted(position, key=position.__getitem__)


def _refilled(order: Sequence[int], short: Sequence[bool], line: Sequence[int]) -> list[int]:
    in_line = iter(line)
    return [next(in_line) if short[case] else case for case in order]
