"""What the scripts of report.html draw and list. Rows are arrays, which keeps the page small."""

import json
import os
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

from npuflow.records.events import Ending
from npuflow.records.logs import log_excerpt
from npuflow.records.record import CaseRecord, Record, StageRecord
from npuflow.reports import results
from npuflow.reports.commands import around_flags, selection
from npuflow.reports.explanation import CAUSE_WORDS, Explanation
from npuflow.reports.lanes import Lane, lanes_of
from npuflow.reports.observation import command_times
from npuflow.reports.text import TICK_STEPS_S, metrics_text
from npuflow.scheduling.analysis.health import ScheduleHealth
from npuflow.suites.case import STAGES
from npuflow.suites.text import one_line, printable

_LOGS_BYTES = 4 * 2**20
"""For the excerpts of all failures together."""
_LOG_BYTES = 8 * 1024

_compact = json.JSONEncoder(separators=(",", ":")).encode


def page_json(
    record: Record, explanation: Explanation, timelines: Mapping[str, ScheduleHealth]
) -> Iterator[str]:
    """In pieces."""
    run = explanation.run
    row_of = {id: row for row, id in enumerate(record.cases)}
    rows = [row_of[id] for id in run.workload.ids]
    log_bytes = min(_LOG_BYTES, _LOGS_BYTES // max(1, len(record.failures)))

    def timeline(health: ScheduleHealth) -> dict[str, Any]:
        lanes = explanation.lanes if health is explanation.health else lanes_of(run, health)
        return {"makespan": health.makespan_s, "lanes": [_lane(own, health, rows) for own in lanes]}

    general = {
        "stages": STAGES,
        "causes": CAUSE_WORDS,
        "outcomes": list(results.OUTCOME_WORDS.items()),
        "tickSteps": TICK_STEPS_S,
        "repeat": around_flags(record.start),
        "problems": [[row_of[c.case.id] for c in own.cases] for own in explanation.problems],
        "timelines": {name: timeline(health) for name, health in timelines.items()},
    }
    yield f'{{"general":{_compact(general)},"cases":['
    for row, case in enumerate(record.cases.values()):
        extras = _extras(record, case, row_of, log_bytes)
        yield ("," if row else "") + _compact([*_case(record, case), extras])
    yield "]}"


def log_href(record: Record, log: str) -> str:
    """Relative, so that the folder can be moved or served; and never with a scheme."""
    relative = os.path.relpath(log, record.folder) if log.startswith("/") else log
    return f"./{quote(os.fsencode(relative))}"


def _lane(lane: Lane, health: ScheduleHealth, rows: list[int]) -> dict[str, Any]:
    spans = health.indexed.timeline.spans
    strips = [
        {
            "top": top,
            "share": share,
            "bars": [
                [*_times(start_s, end_s), look, rows[case], spans[span].stage, int(critical)]
                for span, case, start_s, end_s, look, critical, _ in bars
            ],
        }
        for top, share, bars in lane.strips()
    ]
    return {
        "label": printable(lane.label),
        "pool": lane.pool,
        "busy": lane.busy_s / health.makespan_s,
        "strips": strips,
        "idle": [[*_times(start_s, end_s), cause] for _, cause, start_s, end_s in lane.idle],
    }


def _times(start_s: float, end_s: float) -> tuple[float, float]:
    return round(start_s, 4), round(end_s, 4)


def _case(record: Record, case: CaseRecord) -> list[Any]:
    planned, planned_s = case.case, None
    if (estimate := planned.estimate) and record.start.predicted_s is not None:
        seconds = zip(STAGES, (estimate.build_s, estimate.run_s, estimate.verify_s), strict=True)
        planned_s = round(sum(own for stage, own in seconds if stage in planned.stages), 3)
    stages = [_stage(record, stage) for stage in case.stages]
    name, why = printable(planned.id), results.why(case)
    return [name, case.outcome, why, planned_s, planned.cards, selection(case), stages]


def _stage(record: Record, stage: StageRecord) -> list[Any]:
    detail = "" if stage.ending is Ending.PASSED else printable(stage.detail or stage.ending)
    return [
        *(STAGES.index(stage.stage), stage.attempt, stage.card, *_times(*command_times(stage))),
        f"{detail} (this attempt does not count)" if stage.inconclusive else detail,
        stage.peak_bytes,
        log_href(record, stage.log) if stage.logged else "",
    ]


def _extras(
    record: Record, case: CaseRecord, row_of: Mapping[str, int], log_bytes: int
) -> dict[str, Any]:
    """What only some cases have."""
    planned, stage = case.case, results.last_stage(case)
    extras: dict[str, Any] = {
        "tags": ", ".join(map(one_line, planned.tags)),
        "repeat": planned.repeat and around_flags(record.start, case),
        "chosen": printable(planned.chosen_because),
        "metrics": printable(metrics_text(case.metrics)),
        "tests": [[one_line(t.name), t.status, one_line(t.message)] for t in case.tests],
    }
    if case.status == "FAIL":
        extras["history"] = results.history_text(record.start, planned)
        if stage and stage.logged:
            extras["excerpt"] = log_excerpt(results.log_path(record, stage), stage, 30, log_bytes)
    extras = {name: value for name, value in extras.items() if value}
    if (cause := record.cause_of(case)) is not case:
        extras["cause"] = row_of[cause.case.id]
    return extras
