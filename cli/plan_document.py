"""The object that `npuflow plan --json` prints, and from which the plain view is drawn."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from npuflow.reports.scope import budget_text, coverage_fields, covered_by_plan
from npuflow.runner.planning.plan import RunPlan
from npuflow.runner.setup import RunSetup
from npuflow.scheduling.analysis.forecast import Alternatives, Forecast
from npuflow.scheduling.batching.task_costs import (
    MOST_CASES,
    overhead_s,
    task_count,
    tasks_saved,
    window_count,
)
from npuflow.scheduling.timeline import Span
from npuflow.suites.case import STAGES

SCHEMA_VERSION = 1

Document = dict[str, Any]


def plan_document(
    setup: RunSetup, planned: RunPlan, others: Alternatives, *, compare: bool, what_if: bool
) -> Document:
    chosen, cases = others.chosen, planned.cases
    document = {
        "schema_version": SCHEMA_VERSION,
        "suite": setup.suite.name,
        **_figures(chosen),
        "bound_chain": [cases[case].name for case in chosen.bound.chain],
        **_tasks(planned, chosen),
        "timed_cases": sum(case.id in planned.timings for case in cases),
        "left_out": planned.budget.left_out if planned.budget else 0,
        "skipped": dict(planned.skipped),
        "order": [cases[case].name for case in planned.plan.order],
    }
    if planned.budget:
        covered = covered_by_plan(cases)
        document["coverage"] = coverage_fields(covered, planned.budget.whole)
        document["budget"] = budget_text(planned.budget, covered)
    if gain := others.gain_from_splitting():
        document["split_files_saves"] = _rounded(gain)
    if compare:
        document["compare"] = [
            _figures(forecast) | {"violation_s": violation_s}
            for forecast, violation_s in others.strategies()
        ]
    if what_if:
        document["what_if"] = [_figures(forecast) for forecast in others.more_hardware()]
    return document


def json_pieces(document: Document, planned: RunPlan, chosen: Forecast) -> Iterator[str]:
    """With the timeline, which is too large to be held as objects."""
    yield json.dumps(document).removesuffix("}") + ', "timeline": ['
    for number, span in enumerate(chosen.timeline.spans):
        yield (", " if number else "") + json.dumps(_row(span, planned.setup, planned))
    yield "]}\n"


def _figures(forecast: Forecast) -> Document:
    return {
        "strategy": forecast.strategy,
        "cards": forecast.pools.cards,
        "npu_slots": forecast.pools.slots,
        "jobs": forecast.pools.jobs,
        "makespan_s": _rounded(forecast.makespan_s),
        "lower_bound_s": _rounded(forecast.bound.seconds),
        "bound_resource": forecast.bound.resource,
        "card_idle_s": _rounded(forecast.card_idle_s),
    }


def _tasks(planned: RunPlan, chosen: Forecast) -> Document:
    batches = planned.plan.batches
    if len(planned.workload) > MOST_CASES:
        tasks = window_count(planned.workload, chosen.pools.cards, chosen.makespan_s)
    else:
        tasks = task_count(planned.workload, batches)
    saved: Counter[str] = Counter()
    for batch in batches:
        saved[batch.mode] += tasks_saved(planned.workload, batch)
    return {
        "tasks": tasks,
        "batches": len(batches),
        "tasks_saved": saved.total(),
        "tasks_saved_by_mode": dict(saved.most_common()),
        "overhead_s": _rounded(overhead_s(tasks, chosen.makespan_s)),
    }


def _row(span: Span, setup: RunSetup, planned: RunPlan) -> Document:
    case = planned.cases[span.case]
    cards = dict.fromkeys(setup.card_ids[slot // setup.pools.slots] for slot in span.slots)
    return {
        "case": case.name,
        **({"arch": case.variant.arch, "mode": case.variant.mode} if case.variant else {}),
        "stage": STAGES[span.stage],
        "card": ",".join(cards) or None,
        "start_s": _rounded(span.start_s),
        "end_s": _rounded(span.end_s),
    }


def _rounded(seconds: float) -> float:
    return round(seconds, 6)
