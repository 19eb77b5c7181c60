"""Why a run took as long as it did, and what to change."""

from dataclasses import dataclass

from npuflow.records.record import Record
from npuflow.reports.changes import Changes, changes_against_history
from npuflow.reports.observation import Observation, observe
from npuflow.reports.text import counted, duration, listed, one_line, size
from npuflow.scheduling.analysis.advice import Advice, Change, advise
from npuflow.scheduling.analysis.health import Health, assess
from npuflow.scheduling.analysis.run_conditions import Cause, Loss
from npuflow.scheduling.analysis.timeline_index import Pool
from npuflow.suites.case import STAGES

CAUSE_WORDS = {
    Cause.BUILD: "waiting for a build",
    Cause.PREREQUISITE: "waiting for a prerequisite",
    Cause.OTHER_FLOW: "held by another flow",
    Cause.STARTING: "waiting for Prefect or a health query",
    Cause.HAND_OFF: "hand-off",
    Cause.SUSPENDED: "under suspicion",
    Cause.QUARANTINED: "quarantined",
    Cause.NOTHING_LEFT: "nothing left",
}
_NEW = {
    "gathering": "gathering cards for a wide case",
    "lock": "waiting for a lock",
    "sequence": "waiting for tests that run in order",
    "unused_share": "shares not in use",
}
CAUSE_WORDS |= {cause: _NEW[cause] for cause in Cause if cause in _NEW}
LOSS_WORDS = {
    Loss.TIMEOUT: "timeouts",
    Loss.RETRY: "repeated attempts",
    Loss.INTERRUPTED: "interrupted stages",
}
POOL_WORDS = {
    Pool.CARDS: "cards",
    Pool.CPU: "CPU run slots",
    Pool.BUILD: "build workers",
    Pool.VERIFY: "verify workers",
}


@dataclass(frozen=True, slots=True)
class Explanation:
    run: Observation
    health: Health
    advice: list[Advice]
    changes: Changes
    predicted_s: float | None


def measure(record: Record) -> tuple[Observation, Health]:
    run = observe(record)
    return run, assess(run.workload, run.pools, run.timeline, run.circumstances, run.plan.batches)


def explain(record: Record) -> Explanation:
    run, health = measure(record)
    start, advice = record.start, []
    if not record.stop:  # Part of a run says little about the whole.
        advice = advise(
            health,
            run.pools,
            run.plan,
            run.circumstances.losses,
            quarantined=len(record.quarantined),
            may_reorder=start.schedule != "auto" or start.predicted_s is None,
        )
    return Explanation(run, health, advice, changes_against_history(record), start.predicted_s)


def summary_lines(explanation: Explanation) -> list[str]:
    """A few lines of plain text; none if no stage ran."""
    if not explanation.run.timeline.spans:
        return []
    return [
        *figure_lines(explanation),
        *(f"Advice: {advice_text(explanation, item)}" for item in explanation.advice[:2]),
        *change_lines(explanation.changes),
    ]


def figure_lines(explanation: Explanation) -> list[str]:
    health = explanation.health
    planned = f" (planned: {duration(planned_s)})" if (planned_s := explanation.predicted_s) else ""
    busy = (f"{POOL_WORDS[pool]} {use.utilization:.0%}" for pool, use in health.pools.items())
    lines = [
        f"Took {duration(health.makespan_s)}{planned}. The minimum for this work is "
        f"{duration(health.bound.seconds)}, set by {bound_text(explanation)}.",
        f"Busy: {', '.join(busy)}.",
    ]
    if (cards := health.pools.get(Pool.CARDS)) and health.makespan_s:
        idle = [
            f"{seconds / health.makespan_s:.0%} {CAUSE_WORDS[cause]}"
            for cause, seconds in sorted(cards.idle_s.items(), key=lambda item: -item[1])
            if seconds >= 0.01 * health.makespan_s
        ]
        if idle:
            lines[-1] += f" Cards idle: {', '.join(idle)}."
    for pool, use in health.pools.items():
        lost = [
            f"{duration(seconds * use.width)} to {LOSS_WORDS[loss]}"
            for loss, seconds in use.lost_s.items()
            if seconds > 0.01 * health.makespan_s
        ]
        if lost:
            lines.append(f"The {POOL_WORDS[pool]} lost {', '.join(lost)}.")
    if spills := explanation.run.timeline.spills:
        waited = duration(sum(spill.end_s - spill.start_s for spill in spills))
        lines.append(f"{counted(len(spills), 'build')} waited for memory, {waited} in all.")
    return lines


def change_lines(changes: Changes) -> list[str]:
    lines = []
    if changes.newly_failing:
        lines.append(f"Newly failing: {listed(changes.newly_failing)}.")
    if changes.fixed:
        lines.append(f"Passing again: {listed(changes.fixed)}.")
    if changes.slower:
        slower = [
            f"{one_line(item.case, 60)} ({item.stage} {duration(item.took_s)}, "
            f"usually {duration(item.usual_s)})"
            for item in changes.slower
        ]
        lines.append(f"Slower: {listed(slower, 2)}.")
    return lines


def bound_text(explanation: Explanation) -> str:
    """What sets the minimum."""
    bound = explanation.health.bound
    if bound.resource == "group":
        return "a group, whose runs share one card"
    if bound.resource != "chain":
        return f"the {POOL_WORDS[Pool(bound.resource)]}"
    names = [one_line(explanation.run.workload.ids[case], 80) for case in bound.chain]
    if len(names) == 1:
        return f"the longest case, {names[0]}"
    shown = names if len(names) <= 4 else [names[0], f"{len(names) - 2} more", names[-1]]
    return f"the chain {' > '.join(shown)}"


def advice_text(explanation: Explanation, advice: Advice) -> str:
    ids, old, new = explanation.run.workload.ids, advice.old, advice.new
    saves = f"would save {duration(max(advice.saves_s, 0.0))}"
    cases = listed(list(dict.fromkeys(ids[span.case] for span in advice.spans)))
    match advice.change:
        case Change.TIMEOUTS:
            return f"Fixing the hang in {cases} {saves}."
        case Change.RETRIES:
            return f"Not having to repeat {cases} {saves}."
        case Change.STAGE:
            span = advice.spans[0]
            took = duration(span.end_s - span.start_s)
            return f"Halving the {took} {STAGES[span.stage]} of {cases} {saves}."
        case Change.FIX_CARDS:
            return f"Fixing the {counted(new - old, 'quarantined card')} {saves}."
        case Change.JOBS:
            return f"--jobs {new} instead of {old} {saves}, if there are CPUs to spare."
        case Change.CARDS:
            return f"{new} cards instead of {old} {saves}."
        case Change.CPU_SLOTS:
            return f"{new} CPU run slots instead of {old} {saves}, if there are CPUs to spare."
        case Change.MEMORY:
            budget = size(explanation.run.pools.memory_bytes or 0)
            return f"Lifting the memory budget of {budget} {saves}."
        case Change.GROUPS:
            return f"Letting the runs of each group use any card {saves}."
        case Change.ORDER:
            return f"A better order {saves}. --schedule auto plans one once it has timings."
        case Change.FEWER_CARDS:
            cost = f"only {duration(-advice.saves_s)}" if advice.saves_s < -0.05 else "no"
            return f"With {counted(new, 'card')} instead of {old}, it would take {cost} longer."
    return f"Less time on {advice.change} {saves}."
