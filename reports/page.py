"""report.html: one file that needs no network."""

from collections.abc import Iterable, Iterator
from functools import partial

from npuflow.records.layout import LOGS
from npuflow.records.logs import log_excerpt
from npuflow.records.record import Record
from npuflow.reports import explanation as words
from npuflow.reports import plan_comparison, problems, results, scope, text, timeline_svg
from npuflow.reports.commands import next_steps
from npuflow.reports.explanation import Explanation
from npuflow.reports.page_data import log_href, page_json
from npuflow.reports.templating import ENVIRONMENT, as_script_data
from npuflow.suites.case import STAGES

_TEMPLATE = ENVIRONMENT.get_template("report.html.j2")


def report_html(record: Record, explanation: Explanation, files: Iterable[str]) -> Iterator[str]:
    """In pieces. It links to the `files` beside it."""
    planned = plan_comparison.planned_health(explanation)
    timelines = {"actual": explanation.health, "plan": planned}
    drawn = {name: health for name, health in timelines.items() if health and health.makespan_s}
    return _TEMPLATE.generate(
        record=record,
        start=record.start,
        explanation=explanation,
        run=explanation.run,
        health=explanation.health,
        planned=planned,
        views=list(drawn),
        other_logs=_other_logs(record, explanation),
        data=as_script_data(page_json(record, explanation, drawn)),
        excerpt=partial(log_excerpt, lines=30, limit_bytes=8 * 1024),
        log_href=partial(log_href, record),
        next_steps=partial(next_steps, record),
        by_history=partial(problems.by_history, record),
        problems=problems,
        results=results,
        scope_lines=scope.scope_lines(record),
        words=words,
        text=text,
        plan_comparison=plan_comparison,
        timeline_svg=timeline_svg,
        files=files,
        STAGES=STAGES,
    )


def _other_logs(record: Record, explanation: Explanation) -> list[str]:
    """Those of `prepare`, of the probes, and of whatever else is no stage of a case."""
    of_stages = {stage.log for case in explanation.notable for stage in case.stages}
    logs = (str(log.relative_to(record.folder)) for log in (record.folder / LOGS).rglob("*.log"))
    return sorted(set(logs) - of_stages)
