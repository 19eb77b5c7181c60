"""The result of one case, in npuflow's own words. It is what report.json stores."""

from dataclasses import asdict
from typing import Any, TypedDict

from npuflow.records.outcomes import Ending, Outcome, Status
from npuflow.records.record import CaseRecord, Record, StageRecord
from npuflow.reports import results
from npuflow.reports.commands import repeat_command
from npuflow.reports.device_use import peak_bytes
from npuflow.reports.text import rounded
from npuflow.suites.case import Stage


class StepReport(TypedDict):
    command: str
    kind: str
    stage: Stage
    rc: int
    start_s: float
    duration_s: float
    wait_s: float
    card: str | None
    timeout: bool
    peak_bytes: int


class AttemptReport(TypedDict):
    failing_step: str | None
    duration_s: float
    card: str | None
    log_file: str
    stage_log_files: list[str]
    steps: list[StepReport]


class EarlierAttempt(AttemptReport):
    attempt: int
    ending: Ending
    reason: str
    detail: str
    rc: int
    inconclusive: bool
    blamed_card: str | None


class OptionalFields(TypedDict, total=False):
    tests: list[dict[str, Any]]
    metrics: dict[str, float]
    device_memory_bytes: int
    blocked_by: str
    repeat_of: str
    chosen_because: str
    failing_since: str | None
    last_good: str | None
    flaky_rate: float | None
    repeat_command: str


class CaseResult(AttemptReport, OptionalFields):
    """The fields of an attempt are those of the one that decided the result."""

    id: str
    status: Status
    outcome: Outcome
    reason: str
    detail: str
    rc: int | None
    tags: list[str]
    cards: float
    earlier_attempts: list[EarlierAttempt]


def case_result(record: Record, case: CaseRecord) -> CaseResult:
    last = case.last_attempt
    earlier = [attempt for attempt in case.attempts if attempt != last]
    return {
        "id": case.case.id,
        "status": case.status,
        "outcome": case.outcome,
        "reason": case.reason,
        "detail": results.why(case),
        "rc": results.case_rc(case),
        "tags": list(case.case.tags),
        "cards": case.case.cards,
        **_attempt(record, case, last),
        "earlier_attempts": [_earlier(record, case, stages) for stages in earlier],
        **_optional_fields(record, case),
    }


def _optional_fields(record: Record, case: CaseRecord) -> OptionalFields:
    planned, result = case.case, OptionalFields()
    if tests := case.tests:
        result["tests"] = list(map(asdict, tests))
    if metrics := case.metrics:
        result["metrics"] = metrics
    if size := peak_bytes(case):
        result["device_memory_bytes"] = size
    if case.ended and case.ended.blocked_by:
        result["blocked_by"] = case.ended.blocked_by
    if planned.repeat_of:
        result["repeat_of"] = planned.repeat_of
    if planned.chosen_because:
        result["chosen_because"] = planned.chosen_because
    if case.status == "FAIL":
        result["failing_since"] = results.failing_since(record.start, planned)
        result["last_good"] = planned.last_good
        result["flaky_rate"] = planned.flaky_rate
        result["repeat_command"] = repeat_command(record, case)
    return result


def _earlier(record: Record, case: CaseRecord, stages: list[StageRecord]) -> EarlierAttempt:
    last = stages[-1]
    blamed = (card for stage in stages for card in stage.cards if card in case.blamed_cards)
    return {
        "attempt": last.attempt,
        "ending": last.ending,
        "reason": last.reason,
        "detail": results.stage_text(last),
        "rc": results.stage_rc(last),
        "inconclusive": last.inconclusive,
        "blamed_card": next(blamed, None),
        **_attempt(record, case, stages),
    }


def _attempt(record: Record, case: CaseRecord, stages: list[StageRecord]) -> AttemptReport:
    logs = results.log_paths(record, stages)
    failing = results.failing_step(stages[-1] if stages else None)
    return {
        "failing_step": failing.command if failing else None,
        "duration_s": rounded(results.wall_s(stages)),
        "card": next((stage.card for stage in stages if stage.card is not None), None),
        "log_file": logs[-1] if logs and stages[-1].logged else "",
        "stage_log_files": logs,
        "steps": [step for stage in stages for step in _steps(record, case, stage)],
    }


def _steps(record: Record, case: CaseRecord, stage: StageRecord) -> list[StepReport]:
    steps: list[StepReport] = []
    for step in stage.steps:
        waited = stage.stage is Stage.RUN and not steps
        steps.append(
            {
                "command": step.command,
                "kind": step.kind,
                "stage": stage.stage,
                "rc": step.rc,
                "start_s": rounded(step.start_s),
                "duration_s": rounded(step.duration_s),
                "wait_s": rounded(wait_s(record, case, stage)) if waited else 0.0,
                "card": stage.card,
                "timeout": step.timed_out,
                "peak_bytes": step.peak_bytes,
            }
        )
    return steps


def wait_s(record: Record, case: CaseRecord, stage: StageRecord) -> float:
    """For its card, once its earlier stages and its prerequisites had ended."""
    start_s, ready_s = stage.steps[0].start_s, 0.0
    for earlier in case.stages:
        if earlier is stage:
            break
        ready_s = results.command_times(earlier)[1]
    for name in case.case.needs + case.case.after:
        ended = record.cases[name].ended if name in record.cases else None
        if ended and ready_s < ended.at_s <= start_s:
            ready_s = ended.at_s
    return max(0.0, start_s - ready_s)
