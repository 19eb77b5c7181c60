"""The page of `npuflow history --html`: one file that needs no network."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from operator import add
from typing import Any

from npuflow.history.overview import Overview
from npuflow.history.past import Pasts
from npuflow.history.runs import Viewpoint
from npuflow.history.samples import Past
from npuflow.history.table import METRICS_BIT, OUTCOME_BITS, OUTCOMES, STAGE_BITS, Row, Table
from npuflow.reports.templating import ENVIRONMENT, as_script_data

MOST_PLOTTED_RESULTS = 300_000
"""A large suite's cases are plotted over its latest runs only, so that the page stays small."""

_LETTERS = bytes(ord("a") + (mark & OUTCOME_BITS) for mark in range(256))


def history_page(table: Table, overview: Overview, viewpoint: Viewpoint, title: str) -> str:
    pasts = Pasts(table, viewpoint)
    rows = [pasts.rows[index] for index in reversed(pasts.comparison.branch_runs)]
    columns = {column.case_id: column for column in table.columns(rows)}
    cases = [case for case in overview.cases if case.name in columns]
    plotted = rows[-max(2, MOST_PLOTTED_RESULTS // (len(table.case_ids) or 1)) :]
    times = [_milliseconds(row, len(table.case_ids)) for row in plotted]
    measured = [row.metrics if max(row.marks) & METRICS_BIT else {} for row in plotted]

    def about(name: str, past: Past) -> dict[str, Any]:
        _, number, marks = columns[name]
        return {
            "name": name,
            "outcomes": marks.translate(_LETTERS).decode(),
            "status": past.last_status,
            "since": past.failing_since,
            "good": past.last_good,
            "flaky": past.flaky_rate,
            "ms": [run[number] for run in times],
            "metrics": _series([run.get(number, {}) for run in measured]) if any(measured) else [],
        }

    data = {
        "outcomes": OUTCOMES,
        "runs": [asdict(row.run) for row in rows],
        "cases": [about(case.name, case.past) for case in cases],
    }
    return ENVIRONMENT.get_template("history.html.j2").render(
        heading=title,
        is_red=any(case.past.last_status == "FAIL" for case in cases),
        data=as_script_data([json.dumps(data, separators=(",", ":"))]),
    )


def _milliseconds(row: Row, width: int) -> list[int]:
    """By case number, the time of the stages that passed. Zero stands for none."""
    kinds = set(row.marks)
    total: Sequence[int] = [0] * width
    for stage, bit in enumerate(STAGE_BITS):
        if any(mark & bit for mark in kinds):
            own = row.microseconds(stage)
            total = [*map(add, total, own), *total[len(own) :]]
    return [-(-microseconds // 1000) for microseconds in total]


def _series(runs: Sequence[Mapping[str, float]]) -> list[tuple[str, list[float | None]]]:
    names = dict.fromkeys(name for metrics in runs for name in metrics)
    return [(name, [metrics.get(name) for metrics in runs]) for name in names]
