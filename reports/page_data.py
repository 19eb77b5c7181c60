"""What the scripts of report.html draw and list. Rows are arrays, which keeps the page small."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import count, islice
from operator import attrgetter
from typing import Any
from urllib.parse import quote

from npuflow.records.logs import log_excerpt
from npuflow.records.outcomes import Ending, Outcome
from npuflow.records.planned import PlannedCase
from npuflow.records.record import CaseRecord, Record, StageRecord
from npuflow.reports import results
from npuflow.reports.commands import around_flags, selection
from npuflow.reports.explanation import CAUSE_WORDS, Explanation
from npuflow.reports.lanes import Lane, lanes_of
from npuflow.reports.observation import Observation
from npuflow.reports.problems import error_line
from npuflow.reports.text import TICK_STEPS_S, compact_json, metrics_text
from npuflow.scheduling.analysis.health import ScheduleHealth
from npuflow.suites.case import STAGES, Definition
from npuflow.suites.text import one_line, printable

_LOGS_BYTES = 4 * 2**20
"""For the excerpts of all failures together."""
_LOG_BYTES = 8 * 1024
_ROWS_AT_ONCE = 1000
_NO_DEFINITION = Definition()
_sample = attrgetter("start_s", "at_s", "used_bytes", "total_bytes", "busy")


def page_json(
    record: Record, explanation: Explanation, timelines: Mapping[str, ScheduleHealth]
) -> Iterator[str]:
    """In pieces."""
    run, rows = explanation.run, _CaseRows(record, explanation)
    row_numbers = [rows.numbers[id] for id in run.workload.ids]

    def timeline(health: ScheduleHealth) -> dict[str, Any]:
        lanes = explanation.lanes if health is explanation.health else lanes_of(run, health)
        drawn = [_lane(lane, run, health, row_numbers) for lane in lanes]
        return {"makespan": health.makespan_s, "lanes": drawn}

    general = {
        "stages": STAGES,
        "causes": CAUSE_WORDS,
        "outcomes": list(results.OUTCOME_WORDS.items()),
        "failing": [outcome for outcome in Outcome if outcome.status == "FAIL"],
        "tickSteps": TICK_STEPS_S,
        "repeat": around_flags(record.start),
        "problems": [[rows.numbers[c.case.id] for c in own.cases] for own in explanation.problems],
        "timelines": {name: timeline(health) for name, health in timelines.items()},
        "samples": {own.card: list(map(_sample, own.samples)) for own in explanation.device.cards},
    }
    yield f'{{"general":{compact_json(general)},"cases":['
    remaining, separator = map(rows.row, record.cases.values()), ""
    while some := list(islice(remaining, _ROWS_AT_ONCE)):
        yield separator + compact_json(some)[1:-1]
        separator = ","
    yield f'],"groups":{compact_json(rows.groups())}}}'


def log_href(record: Record, log: str) -> str:
    """Relative, so that the folder can be moved or served; and never with a scheme."""
    relative = os.path.relpath(log, record.folder) if log.startswith("/") else log
    return f"./{quote(os.fsencode(relative))}"


def _lane(lane: Lane, run: Observation, health: ScheduleHealth, rows: list[int]) -> dict[str, Any]:
    def bar(span: int, case: int, start_s: float, end_s: float, look: str, critical: bool) -> Any:
        stage = health.indexed.timeline.spans[span].stage
        return [*_times(start_s, end_s), look, rows[case], stage, int(critical), run.size(case)]

    return {
        "label": printable(lane.label),
        "pool": lane.pool,
        "card": lane.card,
        "slot": lane.slot,
        "busy": lane.busy_s / health.makespan_s,
        "strips": [
            {"top": top, "share": share, "bars": [bar(*own[:-1]) for own in bars]}
            for top, share, bars in lane.strips()
        ],
        "idle": [[*_times(start_s, end_s), cause] for _, cause, start_s, end_s in lane.idle],
    }


def _times(start_s: float, end_s: float) -> tuple[float, float]:
    return round(start_s, 4), round(end_s, 4)


class _CaseRows:
    """What many cases have in common is a group, which their rows name by its number."""

    def __init__(self, record: Record, explanation: Explanation) -> None:
        self._record = record
        named = {*explanation.run.workload.ids, *(case.case.id for case in explanation.notable)}
        self.numbers = {id: row for row, id in enumerate(record.cases) if id in named}
        """The rows of the cases that something refers to."""
        self._groups: dict[tuple[Any, ...], int] = defaultdict(count().__next__)
        self._errors = {
            case.case.id: error
            for problem in explanation.problems
            for case, error in zip(problem.cases, problem.errors, strict=True)
        }
        self._log_bytes = min(_LOG_BYTES, _LOGS_BYTES // max(1, len(self._errors)))

    def row(self, case: CaseRecord) -> list[Any]:
        planned = case.case
        where = planned.definition or _NO_DEFINITION
        key = where.file, where.function, planned.tags, planned.cards, planned.chosen_because
        group, planned_s = self._groups[key], planned.estimate and self._planned_s(planned)
        if results.is_quiet(case) and _is_easily_quoted(planned):
            return [planned.name, group, planned_s, *_place(case.stages[0])]
        stages = [self._stage(stage) for stage in case.stages]
        result = case.outcome, results.why(case)
        return [printable(planned.id), group, planned_s, *result, stages, self._extras(case)]

    def groups(self) -> list[dict[str, Any]]:
        """Once all rows are made."""
        return [
            {
                "path": printable("::".join(filter(None, (file, function)))),
                "tags": ", ".join(map(one_line, tags)),
                "cards": cards,
                "chosen": printable(chosen),
            }
            for file, function, tags, cards, chosen in self._groups
        ]

    def _planned_s(self, planned: PlannedCase) -> float | None:
        estimate = planned.estimate
        if not estimate or self._record.start.predicted_s is None:
            return None
        if planned.stages == ("run",):
            return round(estimate.run_s, 3)
        seconds = zip(STAGES, (estimate.build_s, estimate.run_s, estimate.verify_s), strict=True)
        return round(sum(own for stage, own in seconds if stage in planned.stages), 3)

    def _stage(self, stage: StageRecord) -> list[Any]:
        detail = "" if stage.ending is Ending.PASSED else printable(stage.detail or stage.ending)
        return [
            *_place(stage),
            STAGES.index(stage.stage),
            stage.attempt,
            f"{detail} (it was run again)" if stage.inconclusive else detail,
            log_href(self._record, stage.log) if stage.logged else "",
        ]

    def _extras(self, case: CaseRecord) -> dict[str, Any]:
        """What only some cases have."""
        record, planned, stage = self._record, case.case, results.last_stage(case)
        extras: dict[str, Any] = {
            "attempt": stage and stage.attempt,
            "selection": not _is_easily_quoted(planned) and selection(case),
            "repeat": planned.repeat and around_flags(record.start, case),
            "metrics": printable(metrics_text(case.metrics)),
            "tests": [[one_line(t.name), t.status, one_line(t.message)] for t in case.tests],
        }
        if error := self._errors.get(planned.id):
            extras["error"] = error_line(error, lines=10)
            extras["history"] = results.history_text(record.start, planned)
            if stage and stage.logged:
                log = results.log_path(record, stage)
                extras["excerpt"] = log_excerpt(log, stage, 30, self._log_bytes)
        extras = {name: value for name, value in extras.items() if value}
        if (cause := record.cause_of(case)) is not case:
            extras["cause"] = self.numbers[cause.case.id]
        return extras


def _is_easily_quoted(planned: PlannedCase) -> bool:
    """Whether the script can make the flag that selects the case."""
    name = planned.name
    is_plain = name.isprintable() and name[0] != "-" and "##[" not in name
    return is_plain and not planned.variant and not planned.repeat_of


def _place(stage: StageRecord) -> tuple[Any, ...]:
    start_s, end_s = results.command_times(stage)
    peak_bytes = stage.steps[0].peak_bytes if len(stage.steps) == 1 else stage.peak_bytes
    memory = peak_bytes, stage.device_memory_bytes
    return round(start_s, 4), round(end_s, 4), stage.card, stage.slot, *memory
