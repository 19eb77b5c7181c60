"""What the scripts of report.html draw and list. Rows are arrays, which keeps the page small."""

import os
from typing import Any
from urllib.parse import quote

from npuflow.records.events import Ending
from npuflow.records.record import CaseRecord, Record, StageRecord
from npuflow.reports import results
from npuflow.reports.explanation import CAUSE_WORDS, Explanation
from npuflow.reports.lanes import Lane, lanes_of
from npuflow.reports.observation import command_times
from npuflow.reports.text import TICK_STEPS_S, printable
from npuflow.scheduling.analysis.health import Health
from npuflow.suites.case import STAGES


def page_data(record: Record, explanation: Explanation, planned: Health | None) -> dict[str, Any]:
    run = explanation.run
    row_of = {id: row for row, id in enumerate(record.cases)}
    rows = [row_of[id] for id in run.workload.ids]

    def timeline(health: Health) -> dict[str, Any]:
        spans = health.course.timeline.spans

        def lane(lane: Lane) -> dict[str, Any]:
            return {
                "label": printable(lane.label),
                "pool": lane.pool,
                "bars": [
                    [
                        *_times(bar.start_s, bar.end_s),
                        *(bar.look, rows[bar.case], spans[bar.span].stage, int(bar.critical)),
                    ]
                    for bar in lane.bars
                ],
                "idle": [[*_times(start, end), cause] for _, cause, start, end in lane.idle],
            }

        return {"makespan": health.makespan_s, "lanes": list(map(lane, lanes_of(run, health)))}

    return {
        "stages": STAGES,
        "causes": CAUSE_WORDS,
        "outcomes": list(results.OUTCOME_WORDS.items()),
        "tickSteps": TICK_STEPS_S,
        "cases": [_case(record, case) for case in record.cases.values()],
        "timelines": {
            name: timeline(health)
            for name, health in {"actual": explanation.health, "plan": planned}.items()
            if health and health.makespan_s
        },
    }


def log_href(record: Record, stage: StageRecord) -> str:
    """Relative, so that the folder can be moved or served; and never with a scheme."""
    log = os.path.relpath(stage.log, record.folder) if stage.log.startswith("/") else stage.log
    return f"./{quote(log)}"


def _times(start_s: float, end_s: float) -> tuple[float, float]:
    return round(start_s, 4), round(end_s, 4)


def _case(record: Record, case: CaseRecord) -> list[Any]:
    estimate = case.case.estimate if record.start.predicted_s is not None else None
    planned_s = None
    if estimate:
        seconds = zip(STAGES, (estimate.build_s, estimate.run_s, estimate.verify_s), strict=True)
        planned_s = round(sum(own for stage, own in seconds if stage in case.case.stages), 3)
    stages = [
        [
            *(STAGES.index(stage.stage), stage.attempt, stage.card),
            *_times(*command_times(stage)),
            "" if stage.ending is Ending.PASSED else printable(stage.detail or stage.ending),
            *(stage.peak_bytes, log_href(record, stage)),
        ]
        for stage in case.stages
    ]
    return [printable(case.case.id), case.outcome, results.why(case), planned_s, stages]
