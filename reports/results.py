"""The facts of one case, or of the whole run, that every report tells in the same way."""

import shlex
from collections import Counter
from pathlib import Path

from npuflow.records.events import Outcome, StepResult
from npuflow.records.record import CaseRecord, Record, StageRecord
from npuflow.reports.text import one_line
from npuflow.suites.case import Variant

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
    if record.stop:
        return "Stopped" if record.end else "Unfinished"
    if record.exit_code:
        return "Failed"
    return "Dry run" if record.start.dry_run else "Passed"


def red_without_failure(record: Record) -> str | None:
    """Why the run is red, where its failed cases do not say so."""
    if record.stop:
        return record.stop.reason
    if record.exit_code and not record.failures:
        unfinished = any(case.ended is None for case in record.cases.values())
        return "some cases have no result" if unfinished else "no case passed"
    return None


def outcome_counts(record: Record) -> dict[Outcome, int]:
    counts = Counter(case.outcome for case in record.cases.values())
    return {outcome: counts[outcome] for outcome in OUTCOME_WORDS if counts[outcome]}


def tally(record: Record) -> str:
    """Such as "2 failed, 18 passed"."""
    counts = outcome_counts(record).items()
    return ", ".join(f"{count:,} {OUTCOME_WORDS[outcome]}" for outcome, count in counts)


def headline(record: Record) -> str:
    reason = red_without_failure(record)
    cause = f" ({one_line(reason)})" if reason else ""
    return f"{verdict(record)}{cause}: {tally(record) or 'no cases'}."


def failures_by_news(record: Record) -> list[CaseRecord]:
    """Those that passed last time come first."""
    return sorted(record.failures, key=lambda case: case.case.last_status != "PASS")


def variant_of(record: Record, case: CaseRecord) -> Variant:
    """Outside presmoke trees, the kind of card stands for the arch."""
    mode = "npu" if case.case.uses_card else "cpu"
    return case.case.variant or Variant(record.start.card_kind, mode)


def telling_stage(case: CaseRecord) -> StageRecord | None:
    """The stage whose log says most: the one at which the last attempt stopped."""
    return case.stages[-1] if case.stages else None


def log_path(record: Record, stage: StageRecord) -> Path:
    return record.folder.absolute() / stage.log


def failing_step(stage: StageRecord | None) -> StepResult | None:
    return stage.steps[-1] if stage and stage.failed and stage.steps else None


def stage_rc(stage: StageRecord) -> int:
    """A stage can fail though its command exited 0, as on a fatal log marker."""
    step = failing_step(stage)
    return (step.rc if step else 0) or int(stage.failed)


def case_rc(case: CaseRecord) -> int | None:
    """None for a case that was never tried. As in presmoke, a blocked one has 0."""
    stage = telling_stage(case)
    if case.outcome is Outcome.NOT_RUN:
        return None
    if stage is None and case.status == "SKIP":
        return 0 if case.outcome is Outcome.BLOCKED else None
    return (stage_rc(stage) if stage else 0) or int(case.status == "FAIL")


def wall_s(attempt: list[StageRecord]) -> float:
    """From the first stage's start to the last one's end, with the waits between them."""
    return attempt[-1].end_s - attempt[0].start_s if attempt else 0.0


def stage_text(stage: StageRecord) -> str:
    """Such as "run on card 3: killed by SIGSEGV"."""
    place = stage.stage if stage.card is None else f"{stage.stage} on card {stage.card}"
    return one_line(f"{place}: {stage.detail or stage.reason or stage.ending}")


def why(case: CaseRecord) -> str:
    """One line on a result that is not a plain pass."""
    stage = telling_stage(case)
    if case.outcome is Outcome.FLAKY:
        return f"passed on attempt {len(case.attempts)}, after {stage_text(case.own_failures[-1])}"
    if case.outcome is Outcome.LEAKY:
        leaked = sum(stage.leaked for stage in case.last_attempt)
        return f"left {leaked} process{'es' * (leaked > 1)} behind"
    if stage and stage.failed and case.status == "FAIL":
        return stage_text(stage)
    if stage and case.outcome is Outcome.NOT_RUN:
        return f"stopped after {stage_text(stage)}" if stage.steps else stage_text(stage)
    return one_line(case.reason)


def repeat_command(record: Record, case: CaseRecord) -> str:
    """Empty if the record does not know how the run was started."""
    command, name = record.start.repeat_command, case.case.name
    selection = [f"--exact-filter={name}"] if name.startswith("-") else ["--exact-filter", name]
    return shlex.join([*command, *selection]) if command else ""


def victims(record: Record, card: str) -> list[str]:
    """The cases whose failures are blamed on a quarantined card."""
    return [id for id, case in record.cases.items() if card in case.blamed_cards]
