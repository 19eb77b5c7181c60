"""report.json: presmoke's report, with more."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from npuflow.records.record import CaseRecord, Record, StageRecord
from npuflow.records.report_version import REPORT_VERSION
from npuflow.reports import results
from npuflow.reports.commands import repeat_command
from npuflow.reports.explanation import Explanation
from npuflow.reports.health_document import health_document, rounded
from npuflow.reports.repeats import Rate
from npuflow.scheduling.analysis.timeline_index import Pool
from npuflow.suites.case import Stage, Variant
from npuflow.suites.quantities import split_ids

Document = dict[str, Any]


def report_document(record: Record, explanation: Explanation) -> Document:
    document = _document(record, explanation)
    return document | {"results": list(document["results"])}


def report_json(record: Record, explanation: Explanation) -> Iterator[str]:
    """In pieces, with a line for each result. Python indents JSON many times more slowly."""
    yield from _lines(_document(record, explanation), depth=2)
    yield "\n"


def _lines(value: object, depth: int, indent: str = "\n") -> Iterator[str]:
    if not (depth and value and isinstance(value, dict | list | Iterator)):
        yield json.dumps(value)
        return
    if isinstance(value, dict):
        brackets, items = "{}", ((f"{json.dumps(key)}: ", item) for key, item in value.items())
    else:
        brackets, items = "[]", (("", item) for item in value)
    yield brackets[0]
    for number, (label, item) in enumerate(items):
        yield f"{',' if number else ''}{indent}  {label}"
        yield from _lines(item, depth - 1, f"{indent}  ")
    yield indent + brackets[1]


def _document(record: Record, explanation: Explanation) -> Document:
    """Its results are made one at a time, as they are read."""
    start = record.start
    run, indexed = explanation.run, explanation.health.indexed
    waits_s = {
        id(stage): span.start_s - ready_s
        for stage, span, ready_s in zip(
            run.stages, run.timeline.spans, indexed.ready_s, strict=True
        )
        if stage.stage is Stage.RUN
    }
    variants = {id: results.variant_of(record, case) for id, case in record.cases.items()}
    archs = [variant.arch for variant in variants.values()] or [start.card_kind]
    modes = split_ids(str(start.settings.get("modes") or ""))
    cases = sorted(record.cases.values(), key=lambda c: (c.case.name, variants[c.case.id].mode))
    return {
        "schema_version": REPORT_VERSION,
        "suite": start.suite,
        "run_id": start.run_id,
        "host": start.host,
        "commit": start.commit,
        "commit_problem": start.commit_problem,
        "branch": start.branch,
        "dirty": start.dirty,
        "kind": start.kind,
        "changed_since": start.changed_since,
        "device": start.device,
        "schedule": start.schedule,
        "dry_run": start.dry_run,
        "shard": start.shard and {"number": start.shard.number, "count": start.shard.count},
        "exit_code": record.exit_code,
        "stop_reason": record.stop.reason if record.stop else None,
        "summary": record.summary,
        "outcomes": results.outcome_counts(record),
        "host_arch": start.settings.get("arch") or archs[0],
        "modes": modes or list(dict.fromkeys(variant.mode for variant in variants.values())),
        "started_at": start.started_at.isoformat(timespec="seconds"),
        "finished_at": record.finished_at.isoformat(timespec="seconds"),
        "resumed_at": [item.resumed_at.isoformat(timespec="seconds") for item in record.resumes],
        "benched_cards": [
            {
                "card": card,
                "at_s": rounded(event.at_s),
                "reason": event.reason,
                "victims": results.victims(record, card),
            }
            for card, event in record.quarantined.items()
        ],
        "notices": [notice.message for notice in record.notices],
        "problems": [
            {
                "error": problem.error,
                "cases": [case.case.id for case in problem.cases],
                "blocked": [case.case.id for case in problem.blocked],
            }
            for problem in explanation.problems
        ],
        "repeats": [
            {
                "case": repeat.case,
                **_rate(repeat.total),
                "cards": [{"card": card, **_rate(rate)} for card, rate in repeat.by_card.items()],
            }
            for repeat in explanation.repeats
        ],
        "results": (_result(record, case, variants[case.case.id], waits_s) for case in cases),
        "suggestions": [asdict(suggestion) for suggestion in start.suggestions],
        "npu_stats": None if start.dry_run else _npu_stats(explanation),
        "parallel_config": {
            "jobs": start.pools.jobs,
            "npu_slots": start.pools.slots,
            "make_jobs": start.settings.get("make_jobs"),
            "cpu_run_slots": start.pools.cpu_slots,
            "cpu_run_timeout": start.settings.get("cpu_run_timeout"),
            "werror": int(start.settings.get("werror") or 0),
        },
        "health": health_document(record, explanation),
    }


def _rate(rate: Rate) -> Document:
    return {"runs": rate.runs, "failures": rate.failures, "failure_rate": rounded(rate.share)}


def _result(
    record: Record, case: CaseRecord, variant: Variant, waits_s: dict[int, float]
) -> Document:
    *earlier, last = case.attempts or [[]]
    return {
        "example": case.case.name,
        "arch": variant.arch,
        "mode": variant.mode,
        "status": case.status,
        "outcome": case.outcome,
        "reason": case.reason,
        "detail": results.why(case),
        "rc": results.case_rc(case),
        "source": "case-runner" if case.case.variant else "suite",
        "id": case.case.id,
        "tags": list(case.case.tags),
        "cards": case.case.cards,
        **_attempt(record, last, waits_s),
        **_extras(record, case),
        "earlier_attempts": [
            {
                "attempt": attempt[-1].attempt,
                "ending": attempt[-1].ending,
                "reason": attempt[-1].reason,
                "detail": results.stage_text(attempt[-1]),
                "rc": results.stage_rc(attempt[-1]),
                "inconclusive": attempt[-1].inconclusive,
                "blamed_card": next(
                    (card for s in attempt for card in s.cards if card in case.blamed_cards), None
                ),
                **_attempt(record, attempt, waits_s),
            }
            for attempt in earlier
        ],
    }


def _extras(record: Record, case: CaseRecord) -> Document:
    """The fields that only some results have."""
    planned = case.case
    extras: Document = {
        "tests": [
            {"name": t.name, "status": t.status, "duration_s": t.duration_s, "message": t.message}
            for t in case.tests
        ],
        "metrics": case.metrics,
        "blocked_by": case.ended and case.ended.blocked_by,
        "repeat_of": planned.repeat_of,
        "chosen_because": planned.chosen_because,
    }
    extras = {name: value for name, value in extras.items() if value}
    if case.status == "FAIL":
        extras |= {
            "failing_since": results.failing_since(record.start, planned),
            "last_good": planned.last_good,
            "flaky_rate": planned.flaky_rate,
            "repeat_command": repeat_command(record, case),
        }
    return extras


def _attempt(record: Record, stages: list[StageRecord], waits_s: dict[int, float]) -> Document:
    logs = results.log_paths(record, stages)
    failing = results.failing_step(stages[-1] if stages else None)
    return {
        "failing_step": failing.command if failing else None,
        "duration_s": rounded(results.wall_s(stages)),
        "card": next((stage.card for stage in stages if stage.card is not None), None),
        "log_file": logs[-1] if logs and stages[-1].logged else "",
        "stage_log_files": logs,
        "steps": [
            {
                "command": step.command,
                "kind": step.kind,
                "stage": stage.stage,
                "rc": step.rc,
                "start_s": rounded(step.start_s),
                "duration_s": rounded(step.duration_s),
                "wait_s": 0.0 if index else rounded(waits_s.get(id(stage), 0.0)),
                "npu_slot": stage.card is not None,
                "card": stage.card,
                "timeout": step.timed_out,
                "peak_bytes": step.peak_bytes,
            }
            for stage in stages
            for index, step in enumerate(stage.steps)
        ],
    }


def _npu_stats(explanation: Explanation) -> Document:
    """Sums over the slots that take runs: those of the cards, or else those of the CPU pool."""
    health, timeline = explanation.health, explanation.run.timeline
    pools = explanation.run.pools
    if Pool.CPU in health.pools and Pool.CARDS not in health.pools:
        model, pool, width = "pipeline-cpu", Pool.CPU, pools.cpu_slots
    else:
        runs = any(Stage.RUN in case.case.stages for case in explanation.run.cases)
        model, pool = "pipeline" if runs else "build-only", Pool.CARDS
        width = pools.cards * pools.slots if runs else 0
    busy = [lane.busy_s for lane in explanation.lanes if lane.pool is pool]
    busy += [0.0] * (width - len(busy))
    idle = [timeline.makespan_s - busy_s for busy_s in busy]
    return {
        "slots": width,
        "queue_model": model,
        "idle_s": rounded(sum(idle)),
        "busy_s": rounded(sum(busy)),
        "max_slot_idle_s": rounded(max(idle, default=0.0)),
        "max_slot_busy_s": rounded(max(busy, default=0.0)),
        "utilization": rounded(health.pools[pool].utilization if pool in health.pools else 0.0),
    }
