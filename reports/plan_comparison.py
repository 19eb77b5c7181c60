"""A run against its plan."""

from collections.abc import Sequence
from heapq import nlargest
from typing import NamedTuple

from npuflow.reports.explanation import Explanation
from npuflow.reports.lanes import uses_cards
from npuflow.scheduling.analysis.health import ScheduleHealth, assess
from npuflow.scheduling.simulator import simulate
from npuflow.suites.case import STAGES, Stage

_ALWAYS_PLAYED = 5000
_CASES_PER_S = 50
"""With more cases for each second of the run, the user would notice the wait for the simulator."""


class Miss(NamedTuple):
    case: str
    stage: Stage
    planned_s: float
    took_s: float


def planned_health(explanation: Explanation) -> ScheduleHealth | None:
    """The plan, played again from its estimates. None if it knew no timing, or is too large."""
    run = explanation.run
    if run.bundles is not None:
        return None
    if len(run.cases) > max(_ALWAYS_PLAYED, _CASES_PER_S * explanation.health.makespan_s):
        return None
    if explanation.start.predicted_s is None or (uses_cards(run) and not run.cards):
        return None
    timeline = simulate(run.workload, run.pools, run.plan)
    return assess(run.workload, run.pools, timeline) if timeline.makespan_s else None


def largest_misses(explanation: Explanation, limit: int) -> list[Miss]:
    """The stages whose time was furthest from their estimate."""
    planned, work = explanation.run.workload, explanation.health.work
    misses = (
        Miss(id, STAGES[stage], planned.seconds[case][stage], work.seconds[case][stage])
        for case, id in enumerate(planned.ids)
        for stage, began in enumerate(work.has_stage[case])
        if began
    )
    return nlargest(limit, misses, key=lambda miss: abs(miss.took_s - miss.planned_s))


def progress(ends_s: Sequence[float], points: int = 200) -> list[tuple[float, int]]:
    """Times, each with the number of cases that had ended by then."""
    curve = [(at_s, count) for count, at_s in enumerate(sorted(ends_s), 1)]
    return [(0.0, 0), *curve[:: len(curve) // points + 1], *curve[-1:]]
