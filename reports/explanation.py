"""Why a run took as long as it did, and what to change."""

import time
from functools import cached_property
from math import isfinite

from npuflow.records.record import Record
from npuflow.reports.changes import Changes, Drift, changes_against_history
from npuflow.reports.device_use import DeviceUse, device_load, device_use
from npuflow.reports.lanes import lanes_of
from npuflow.reports.observation import observe
from npuflow.reports.problems import Problem, problems_of
from npuflow.reports.repeats import repeats_of
from npuflow.reports.results import is_quiet, outcome_counts
from npuflow.reports.text import figure, size
from npuflow.scheduling.analysis.advice import Advice, Change, advise
from npuflow.scheduling.analysis.critical_path import Wait
from npuflow.scheduling.analysis.health import assess
from npuflow.scheduling.analysis.run_conditions import Cause, Loss
from npuflow.scheduling.analysis.timeline_index import PoolKind
from npuflow.suites.case import STAGES
from npuflow.suites.text import counted, duration, listed, one_line

CAUSE_WORDS = {
    Cause.BUILD: "waiting for a build",
    Cause.PREREQUISITE: "waiting for a prerequisite",
    Cause.OTHER_FLOW: "held by another flow",
    Cause.STARTING: "waiting for Prefect or a health query",
    Cause.GATHERING: "gathering cards for a wide case",
    Cause.LOCK: "waiting for a lock",
    Cause.SEQUENCE: "waiting for tests that run in order",
    Cause.UNUSED_SHARE: "shares not in use",
    Cause.WORKER_START: "starting a worker",
    Cause.CHECKING: "checking a failure",
    Cause.HAND_OFF: "hand-off",
    Cause.SUSPENDED: "under suspicion",
    Cause.QUARANTINED: "quarantined",
    Cause.NOTHING_LEFT: "nothing left",
}
LOSS_WORDS = {
    Loss.TIMEOUT: "timeouts",
    Loss.RETRY: "repeated attempts",
    Loss.INTERRUPTED: "interrupted stages",
}
WAIT_WORDS = {
    Wait.NOTHING: "",
    Wait.OWN_STAGE: "its own stage",
    Wait.PREREQUISITE: "a prerequisite",
    Wait.CARD: "the card",
    Wait.WORKER: "a worker",
    Wait.MEMORY: "memory",
    Wait.LOCK: "a lock",
}
POOL_WORDS = {
    PoolKind.CARDS: "cards",
    PoolKind.CPU: "CPU run slots",
    PoolKind.BUILD: "build workers",
    PoolKind.VERIFY: "verify workers",
}
_BOUND_WORDS = {
    "group": "a group, whose runs share one card",
    "lock": "a lock, whose runs take turns",
    "sequence": "tests that run in order",
}
_ADVICE = {
    Change.TIMEOUTS: "Fixing the hang in {cases} {saves}.",
    Change.RETRIES: "Not having to repeat {cases} {saves}.",
    Change.STAGE: "Halving the {stage} of {cases} {saves}.",
    Change.FIX_CARDS: "Fixing the {quarantined} {saves}.",
    Change.JOBS: "--jobs {new} instead of {old} {saves}, if there are CPUs to spare.",
    Change.CARDS: "{new} cards instead of {old} {saves}.",
    Change.SHARE_CARDS: (
        "The cards were mostly idle. {new} cases on each instead of {old} {saves}, if there are "
        "CPUs to spare: try --npu-slots auto."
    ),
    Change.CPU_SLOTS: "{new} CPU run slots instead of {old} {saves}, if there are CPUs to spare.",
    Change.MEMORY: "Lifting the memory budget of {budget} {saves}.",
    Change.GROUPS: "Letting the runs of each group use any card {saves}.",
    Change.ORDER: "A better order {saves}. --schedule auto plans one once it has timings.",
    Change.SPLIT_FILES: "Letting a file's tests use several cards {saves}: try --split-files.",
    Change.PREPARE: "Not having to wait for the `prepare` commands {saves}.",
    Change.SETUP: "Not having to wait for locks, test lists or Prefect at the start {saves}.",
    Change.STARTING: "Not having to wait for Prefect or the cards' health queries {saves}.",
    Change.OTHER_FLOW: "Not having to wait for cards that another flow held {saves}.",
}


class Explanation:
    """What the reports share, worked out once."""

    def __init__(self, record: Record, has_just_ended: bool = False) -> None:
        self._record = record
        self._has_just_ended = has_just_ended
        self.notable = [case for case in record.cases.values() if not is_quiet(case)]
        """All but the quiet passes."""
        self.counts = outcome_counts(self.notable, len(record.cases) - len(self.notable))
        self.measured = [case for case in self.notable if case.metrics]
        self.start = record.start
        run = self.run = observe(record)
        self.health = assess(
            run.workload, run.pools, run.timeline, run.circumstances, run.plan.batches
        )
        self.lanes = lanes_of(run, self.health)
        self.device = device_use(record, run)
        self.changes = changes_against_history(record)
        self.repeats = repeats_of(record, self.notable)
        advice = self._advise()
        self.advice = [item for item in advice if item.change is not Change.FEWER_CARDS]
        """The changes that save time, the largest first."""
        self.spare_cards = sum(a.old - a.new for a in advice if a.change is Change.FEWER_CARDS)
        """The run would have taken about as long without this many."""

    @cached_property
    def total_s(self) -> float:
        """How long the user waited. If the run has just ended, that is until this is first read."""
        total_s = self.start.setup_s + max(self._record.now_s, self.health.makespan_s)
        if self._has_just_ended:
            total_s += max(0.0, time.time() - self._record.finished_at.timestamp())
        return total_s

    @cached_property
    def problems(self) -> list[Problem]:
        """This reads the logs of the failures."""
        return problems_of(self._record)

    def _advise(self) -> list[Advice]:
        start, run, end = self.start, self.run, self._record.end
        if not end or end.stop:  # Part of a run says little about the whole.
            return []
        return advise(
            self.health,
            run.pools,
            run.plan,
            run.circumstances.losses,
            quarantined=len(self._record.quarantined),
            may_reorder=start.schedule != "auto" or start.predicted_s is None,
            setup_s=start.setup_s,
            prepare_s=start.prepare_s,
            device=device_load(self.device, run),
        )


def explain(record: Record) -> Explanation:
    return Explanation(record)


def summary_lines(explanation: Explanation) -> list[str]:
    return [
        *figure_lines(explanation),
        *(f"Advice: {advice_text(explanation, item)}" for item in explanation.advice[:2]),
        *change_lines(explanation.changes),
    ]


def figure_lines(explanation: Explanation) -> list[str]:
    """None if no stage ran."""
    health = explanation.health
    if not explanation.run.timeline.spans:
        return []
    busy = (f"{POOL_WORDS[pool]} {use.utilization:.0%}" for pool, use in health.pools.items())
    planned = f" (planned: {duration(s)})" if (s := explanation.start.predicted_s) else ""
    parts = parts_text(explanation)
    lines = [
        f"Took {duration(explanation.total_s)}{f': {parts}' if parts else ''}{planned}. "
        f"The minimum for this work is {duration(health.bound.seconds)}, "
        f"set by {bound_text(explanation)}.",
        f"Busy: {', '.join(busy)}.",
    ]
    if (cards := health.pools.get(PoolKind.CARDS)) and health.makespan_s:
        idle = [
            f"{seconds / health.makespan_s:.0%} {CAUSE_WORDS[cause]}"
            for cause, seconds in sorted(cards.idle_s.items(), key=lambda item: -item[1])
            if seconds >= 0.01 * health.makespan_s
        ]
        if idle:
            lines[-1] += f" Cards idle: {', '.join(idle)}."
    if words := _device_text(explanation.device):
        lines.append(words)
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
    if explanation.spare_cards:
        lines.append(spare_text(explanation))
    return lines


def _device_text(device: DeviceUse) -> str:
    sentences = []
    if device.held_s:
        worked = f"{duration(device.worked_s)} of the {duration(device.held_s)} that they were held"
        share = device.worked_s / device.held_s
        sentences.append(f"The cards really worked for {worked} ({share:.0%}).")
    for name, peak_bytes in device.hungriest[:1]:
        sentences.append(f"{one_line(name, 100)} took the most of a card: {size(peak_bytes)}.")
    return " ".join(sentences)


def parts_text(explanation: Explanation) -> str:
    """What the total is made of; empty if the cases took nearly all of it."""
    start, total_s, cases_s = explanation.start, explanation.total_s, explanation.health.makespan_s
    parts = {
        "to start": start.setup_s - start.prepare_s,
        "for prepare": start.prepare_s,
        "for the cases": cases_s,
        "to finish": total_s - start.setup_s - cases_s,
    }
    shown = [f"{duration(s)} {what}" for what, s in parts.items() if s > 0.01 * total_s]
    return ", ".join(shown) if cases_s < 0.99 * total_s else ""


def spare_text(explanation: Explanation) -> str:
    cards = explanation.run.pools.cards
    enough = counted(cards - explanation.spare_cards, "card")
    return f"With {enough} instead of {cards}, it would take about as long."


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
    lines += (f"Warning: {drift_text(drift)}" for drift in changes.drifts[:5])
    if rest := changes.drifts[5:]:
        lines.append(f"Warning: {counted(len(rest), 'more metric')} drifted.")
    return lines


def drift_text(drift: Drift) -> str:
    share = f" ({drift.share:+.0%})" if isfinite(drift.share) else ""
    what = f"{one_line(drift.metric, 100)} of {one_line(drift.case, 100)}"
    return f"{what} drifted to {figure(drift.value)}{share}. It is usually {figure(drift.usual)}."


def bound_text(explanation: Explanation) -> str:
    """What sets the minimum."""
    bound = explanation.health.bound
    if bound.resource in _BOUND_WORDS:
        return _BOUND_WORDS[bound.resource]
    if bound.resource != "chain":
        return f"the {POOL_WORDS[PoolKind(bound.resource)]}"
    names = [one_line(name, 80) for name in explanation.run.names(bound.chain)]
    if len(names) == 1:
        return f"the longest case, {names[0]}"
    shown = names if len(names) <= 4 else [names[0], f"{len(names) - 2} more", names[-1]]
    return f"the chain {' > '.join(shown)}"


def advice_text(explanation: Explanation, advice: Advice) -> str:
    run, first = explanation.run, next(iter(advice.spans), None)
    return _ADVICE[advice.change].format(
        saves=f"would save {duration(advice.saves_s)}",
        cases=listed(run.names(dict.fromkeys(span.case for span in advice.spans))),
        stage=first and f"{duration(first.end_s - first.start_s)} {STAGES[first.stage]}",
        old=advice.old,
        new=advice.new,
        quarantined=counted(advice.new - advice.old, "quarantined card"),
        budget=size(run.pools.memory_bytes or 0),
    )
