"""The facts of one case, or of the whole run, that every report tells in the same way."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from npuflow.records.events import RunStarted
from npuflow.records.layout import LOGS, PREPARE_LOG
from npuflow.records.outcomes import InnerTest, Outcome, StepResult
from npuflow.records.planned import PlannedCase
from npuflow.records.record import CaseRecord, Record, StageRecord
from npuflow.reports.text import percent
from npuflow.suites.text import one_line

OUTCOME_WORDS = {
    Outcome.FAILED: "failed",
    Outcome.TIMED_OUT: "timed out",
    Outcome.XPASSED: "passed unexpectedly",
    Outcome.NOT_RUN: "not run",
    Outcome.BLOCKED: "blocked",
    Outcome.FLAKY: "flaky",
    Outcome.LEAKY: "leaky",
    Outcome.PASSED: "passed",
    Outcome.XFAILED: "failed as expected",
    Outcome.SKIPPED: "skipped",
}
"""The most pressing first."""


def verdict(record: Record) -> str:
    if not record.end:
        return "Unfinished"
    if record.end.stop:
        return "Stopped"
    if record.exit_code:
        return "Failed"
    if not record.cases:
        return "Nothing to run"
    return "Dry run" if record.start.dry_run else "Passed"


def red_without_failure(record: Record) -> str | None:
    """Why the run is red, where its failed cases do not say so."""
    if record.stop:
        return record.stop.reason
    if record.exit_code and not record.failures:
        if any(case.ended is None for case in record.cases.values()):
            return "some cases have no result"
        return "no repeat passed" if record.summary["PASS"] else "no case passed"
    return None


def outcome_counts(cases: Iterable[CaseRecord], more_passes: int = 0) -> dict[Outcome, int]:
    counts = Counter(case.outcome for case in cases)
    counts[Outcome.PASSED] += more_passes
    return {outcome: counts[outcome] for outcome in OUTCOME_WORDS if counts[outcome]}


def headline(record: Record, counts: Mapping[Outcome, int] | None = None) -> str:
    if reason := nothing_to_run(record):
        return f"{verdict(record)}. {one_line(reason)}"
    cause = f" ({one_line(red)})" if (red := red_without_failure(record)) else ""
    counts = counts or outcome_counts(record.cases.values())
    tally = ", ".join(f"{count:,} {OUTCOME_WORDS[outcome]}" for outcome, count in counts.items())
    return f"{verdict(record)}{cause}: {tally or 'no cases'}."


def nothing_to_run(record: Record) -> str:
    """Why a green run has no cases, as when no change affects one; empty for any other run."""
    if record.cases or record.exit_code:
        return ""
    since = record.start.changed_since
    return f"No change since {since} affects a case." if since else "No case was selected."


def failed_prepare_log(record: Record) -> Path | None:
    """Before the first stage, only `prepare` stops a run with the exit code of a failure."""
    if not record.stop or record.exit_code != 1 or any(c.stages for c in record.cases.values()):
        return None
    log = record.folder / LOGS / PREPARE_LOG
    return log if log.is_file() else None


def is_quiet(case: CaseRecord) -> bool:
    """Whether it is one run that passed with nothing to tell.

    Most tests of a large suite are, so the reports have a short way for them.
    """
    ended, planned = case.ended, case.case
    if not ended or ended.outcome != "passed" or ended.reason or len(case.stages) != 1:
        return False
    stage = case.stages[0]
    if stage.logged or stage.leaked or stage.tests or stage.metrics or len(stage.steps) != 1:
        return False
    is_plain = not (planned.variant or planned.repeat_of or planned.repeat)
    return is_plain and planned.stages == ("run",) and planned.name.isprintable()


def metric_rows(cases: Iterable[CaseRecord]) -> list[tuple[str, str, float, float | None]]:
    """For the page: the case, the name, the value and the usual value of each metric."""
    return [
        (case.case.id, name, value, case.case.usual_metrics.get(name))
        for case in cases
        for name, value in case.metrics.items()
    ]


def is_new(case: CaseRecord) -> bool:
    return (case.case.last_status, case.status) == ("PASS", "FAIL")


def failing_since(start: RunStarted, planned: PlannedCase) -> str | None:
    """For a case that failed, the commit of the first in its row of failures, if that is known."""
    is_first = planned.last_status != "FAIL" and not start.dirty
    return planned.failing_since or (start.commit if is_first else None)


def history_text(start: RunStarted, planned: PlannedCase) -> str:
    """For a case that failed: since when, when it last passed, and how flaky it is."""
    parts = []
    if planned.failing_since:
        parts.append(f"failing since commit {planned.failing_since[:12]}")
    elif planned.last_status == "FAIL":
        parts.append("it failed last time too")
    elif start.commit:
        changes = " with uncommitted changes" if start.dirty else ""
        parts.append(f"failing since this run, at commit {start.commit[:12]}{changes}")
    elif planned.last_status == "PASS":
        parts.append("it passed last time")
    if planned.last_good:
        parts.append(f"last good commit {planned.last_good[:12]}")
    if planned.flaky_rate is not None:
        parts.append(f"flaky in {percent(planned.flaky_rate)} of recent runs")
    return "; ".join(parts)


def failed_tests(case: CaseRecord) -> list[InnerTest]:
    return [test for test in case.tests if test.status == "FAIL"]


def test_text(test: InnerTest) -> str:
    return one_line(f"{test.name}: {test.message}" if test.message else test.name)


def last_stage(case: CaseRecord) -> StageRecord | None:
    """The stage whose log says most: the one at which the deciding attempt stopped."""
    return case.last_attempt[-1] if case.stages else None


def log_path(record: Record, stage: StageRecord) -> Path:
    return record.folder.absolute() / stage.log


def log_paths(record: Record, stages: list[StageRecord]) -> list[str]:
    """Of those that made a log. They are text, since `Path` is slow for 50,000 cases."""
    folder = os.path.abspath(record.folder)  # noqa: PTH100
    return [os.path.join(folder, stage.log) for stage in stages if stage.logged]  # noqa: PTH118


def failing_step(stage: StageRecord | None) -> StepResult | None:
    return stage.steps[-1] if stage and stage.failed and stage.steps else None


def stage_rc(stage: StageRecord) -> int:
    """A stage can fail though its command exited 0, as on a fatal log marker."""
    step = failing_step(stage)
    return (step.rc if step else 0) or int(stage.failed)


def case_rc(case: CaseRecord) -> int | None:
    """None for a case that was never tried. As in presmoke, a blocked one has 0."""
    stage = last_stage(case)
    if case.ended is None:
        return None
    if stage is None and case.status == "SKIP":
        return 0 if case.outcome is Outcome.BLOCKED else None
    return (stage_rc(stage) if stage else 0) or int(case.status == "FAIL")


def command_times(stage: StageRecord) -> tuple[float, float]:
    """When the stage's commands began and ended. What surrounds them is our own cost."""
    if not stage.steps:
        return min(stage.start_s + stage.worker_start_s, stage.end_s), stage.end_s
    start_s, end_s = stage.steps[0].start_s, stage.steps[-1].start_s + stage.steps[-1].duration_s
    if stage.start_s <= start_s <= end_s <= stage.end_s:
        return start_s, end_s
    start_s = min(max(stage.start_s, start_s), stage.end_s)
    return start_s, max(start_s, min(stage.end_s, end_s))


def wall_s(attempt: list[StageRecord]) -> float:
    """From the first stage's start to the last one's end, with the waits between them."""
    return attempt[-1].end_s - attempt[0].start_s if attempt else 0.0


def stage_text(stage: StageRecord) -> str:
    """Such as "run on card 3: killed by SIGSEGV"."""
    cards = f" on {'cards' if stage.cards[1:] else 'card'} {stage.card}" if stage.card else ""
    return one_line(f"{stage.stage}{cards}: {stage.detail or stage.reason or stage.ending}")


def why(case: CaseRecord) -> str:
    """One line on a result that is not a plain pass."""
    stage, outcome = last_stage(case), case.outcome
    if outcome is Outcome.FLAKY and case.own_failures:  # or else its own tool has run it again
        return f"passed on attempt {len(case.attempts)}, after {stage_text(case.own_failures[-1])}"
    if outcome is Outcome.LEAKY:
        leaked = sum(stage.leaked for stage in case.last_attempt)
        return f"left {leaked} {'process' if leaked == 1 else 'processes'} behind"
    if stage and stage.failed and case.status == "FAIL":
        return stage_text(stage)
    if stage and outcome is Outcome.NOT_RUN:
        return f"stopped after {stage_text(stage)}" if stage.steps else stage_text(stage)
    return one_line(case.reason)


def victims(record: Record, card: str) -> list[str]:
    """The cases whose failures are blamed on a quarantined card."""
    return [id for id, case in record.cases.items() if card in case.blamed_cards]
