"""The last step of report.json: add the fields that presmoke's report has and ours does not."""

from dataclasses import asdict
from typing import Any

from npuflow.records.events import RunStarted
from npuflow.records.planned import PlannedCase
from npuflow.reports.case_result import CaseResult
from npuflow.reports.explanation import Explanation
from npuflow.reports.text import rounded
from npuflow.scheduling.analysis.timeline_index import PoolKind
from npuflow.suites.case import Stage
from npuflow.suites.quantities import split_ids


def mode_of(case: PlannedCase) -> str:
    if case.variant:
        return case.variant.mode
    return "npu" if case.cards else "cpu"


def with_case_fields(result: CaseResult, case: PlannedCase, start: RunStarted) -> dict[str, Any]:
    """Outside presmoke trees, the kind of card stands for the arch."""
    row: dict[str, Any] = {
        "example": case.name,
        "arch": case.variant.arch if case.variant else start.card_kind,
        "mode": mode_of(case),
        "source": "case-runner" if case.variant else "suite",
        **result,
    }
    for attempt in (row, *row["earlier_attempts"]):
        for step in attempt["steps"]:
            step["npu_slot"] = step["card"] is not None
    return row


def run_fields(explanation: Explanation) -> dict[str, Any]:
    start = explanation.start
    settings, archs = start.settings, (case.variant.arch for case in start.cases if case.variant)
    modes = split_ids(str(settings.get("modes") or ""))
    return {
        "host_arch": settings.get("arch") or next(archs, start.card_kind),
        "modes": modes or list(dict.fromkeys(map(mode_of, start.cases))),
        "suggestions": list(map(asdict, start.suggestions)),
        "npu_stats": None if start.dry_run else _npu_stats(explanation),
        "parallel_config": {
            "jobs": start.pools.jobs,
            "npu_slots": start.pools.slots,
            "make_jobs": settings.get("make_jobs"),
            "cpu_run_slots": start.pools.cpu_slots,
            "cpu_run_timeout": settings.get("cpu_run_timeout"),
            "werror": int(settings.get("werror") or 0),
        },
    }


def _npu_stats(explanation: Explanation) -> dict[str, Any]:
    """Sums over the slots that take runs: those of the cards, or else those of the CPU pool."""
    health, pools = explanation.health, explanation.run.pools
    if PoolKind.CPU in health.pools and PoolKind.CARDS not in health.pools:
        model, pool, width = "pipeline-cpu", PoolKind.CPU, pools.cpu_slots
    else:
        runs = any(Stage.RUN in case.case.stages for case in explanation.run.cases)
        model, pool = "pipeline" if runs else "build-only", PoolKind.CARDS
        width = pools.cards * pools.slots if runs else 0
    busy = [lane.busy_s for lane in explanation.lanes if lane.pool is pool]
    busy += [0.0] * (width - len(busy))
    return slot_stats(model, busy, health.makespan_s)


def slot_stats(model: str, busy_s: list[float], span_s: float) -> dict[str, Any]:
    """presmoke's `npu_stats`, from the busy time of each slot."""
    idle_s = [max(0.0, span_s - own_s) for own_s in busy_s]
    return {
        "slots": len(busy_s),
        "queue_model": model,
        "idle_s": rounded(sum(idle_s)),
        "busy_s": rounded(sum(busy_s)),
        "max_slot_idle_s": rounded(max(idle_s, default=0.0)),
        "max_slot_busy_s": rounded(max(busy_s, default=0.0)),
        "utilization": rounded(sum(busy_s) / (sum(busy_s) + sum(idle_s) or 1)),
    }
