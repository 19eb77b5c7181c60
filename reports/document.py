"""report.json: presmoke's report, with more."""

from dataclasses import asdict
from typing import Any

from npuflow.records.record import CaseRecord, Record, StageRecord
from npuflow.records.report_version import REPORT_VERSION
from npuflow.reports import results
from npuflow.reports.explanation import Explanation
from npuflow.reports.health_document import health_document, rounded
from npuflow.scheduling.analysis.timeline_index import Pool
from npuflow.suites.case import Stage
from npuflow.suites.quantities import split_ids

Document = dict[str, Any]


def report_document(record: Record, explanation: Explanation) -> Document:
    start = record.start
    run, course = explanation.run, explanation.health.course
    waits_s = {
        id(stage): span.start_s - ready_s
        for stage, span, ready_s in zip(run.stages, run.timeline.spans, course.ready_s, strict=True)
        if stage.stage is Stage.RUN
    }
    rows = [_result(record, case, waits_s) for case in record.cases.values()]
    modes = split_ids(str(start.settings.get("modes") or ""))
    return {
        "schema_version": REPORT_VERSION,
        "suite": start.suite,
        "run_id": start.run_id,
        "host": start.host,
        "commit": start.commit,
        "device": start.device,
        "schedule": start.schedule,
        "dry_run": start.dry_run,
        "shard": start.shard and {"number": start.shard.number, "count": start.shard.count},
        "exit_code": record.exit_code,
        "stop_reason": record.stop.reason if record.stop else None,
        "summary": record.summary,
        "outcomes": results.outcome_counts(record),
        "host_arch": start.settings.get("arch") or (rows[0]["arch"] if rows else start.card_kind),
        "modes": modes or list(dict.fromkeys(row["mode"] for row in rows)),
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
        "results": sorted(rows, key=lambda row: (row["example"], row["mode"])),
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


def _result(record: Record, case: CaseRecord, waits_s: dict[int, float]) -> Document:
    variant = results.variant_of(record, case)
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
        **_attempt(record, last, waits_s),
        "earlier_attempts": [
            {
                "attempt": attempt[-1].attempt,
                "ending": attempt[-1].ending,
                "reason": attempt[-1].reason,
                "detail": results.stage_text(attempt[-1]),
                "rc": results.stage_rc(attempt[-1]),
                "blamed_card": next((s.card for s in attempt if s.card in case.blamed_cards), None),
                **_attempt(record, attempt, waits_s),
            }
            for attempt in earlier
        ],
    }


def _attempt(record: Record, stages: list[StageRecord], waits_s: dict[int, float]) -> Document:
    logs = [str(results.log_path(record, stage)) for stage in stages]
    failing = results.failing_step(stages[-1] if stages else None)
    return {
        "failing_step": failing.command if failing else None,
        "duration_s": rounded(results.wall_s(stages)),
        "card": next((stage.card for stage in stages if stage.card is not None), None),
        "log_file": logs[-1] if logs else "",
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
    busy = [0.0] * width
    for span, own_pool, lane in zip(
        timeline.spans, health.course.pools, health.course.lanes, strict=True
    ):
        if own_pool is pool:
            busy[lane] += span.end_s - span.start_s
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
