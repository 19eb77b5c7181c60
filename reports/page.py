"""report.html: one file that needs no network."""

from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING

from npuflow.records.record import Record, StageRecord
from npuflow.reports import explanation as words
from npuflow.reports import results, text
from npuflow.reports.explanation import Explanation
from npuflow.reports.logs import log_tail
from npuflow.reports.page_data import log_href, page_data
from npuflow.reports.plan_comparison import largest_misses, planned_health, progress
from npuflow.reports.timeline_svg import COLOURS, IDLE_COLOURS
from npuflow.scheduling.analysis.critical_path import Wait
from npuflow.suites.case import STAGES

if TYPE_CHECKING:
    from jinja2 import Template

FAILURES_SHOWN = 100
"""With their logs. The table of cases has them all."""

_WAIT_WORDS = {
    **dict.fromkeys(Wait, "a lock"),
    Wait.NOTHING: "",
    Wait.OWN_STAGE: "its own stage",
    Wait.PREREQUISITE: "a prerequisite",
    Wait.CARD: "the card",
    Wait.WORKER: "a worker",
    Wait.MEMORY: "memory",
}


def report_html(record: Record, explanation: Explanation) -> Iterator[str]:
    """In pieces."""
    planned = planned_health(explanation)
    run = explanation.run

    def tail(stage: StageRecord) -> str:
        return log_tail(results.log_path(record, stage), 40, 8 * 1024)

    return _template().generate(
        record=record,
        start=record.start,
        explanation=explanation,
        run=run,
        health=explanation.health,
        ids=run.workload.ids,
        failures=results.failures_by_news(record),
        data=page_data(record, explanation, planned),
        planned=planned,
        misses=largest_misses(explanation, 6) if planned else [],
        planned_progress=progress(planned.course.ended_s) if planned else [],
        actual_progress=progress([case.ended.at_s for case in run.cases if case.ended]),
        tail=tail,
        log_href=log_href,
    )


@cache
def _template() -> "Template":
    # Not at the top: `run` imports this module before its first case, and Jinja is slow to load.
    from jinja2 import Environment, FunctionLoader, StrictUndefined
    from markupsafe import Markup

    def source(name: str) -> str:
        return files("npuflow.reports").joinpath("templates", name).read_text(encoding="utf-8")

    environment = Environment(
        loader=FunctionLoader(source),
        autoescape=True,
        undefined=StrictUndefined,
        optimized=False,  # The page is rendered once, so optimizing it costs more than it saves.
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: text.printable(value) if type(value) is str else value,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {
        "duration": text.duration,
        "size": text.size,
        "clock": text.clock,
        "counted": text.counted,
        "listed": text.listed,
        "percent": "{:.0%}".format,
        "number": "{:,}".format,
    }
    environment.globals |= {
        "inline": lambda name: Markup(source(name)),
        "results": results,
        "words": words,
        "ticks": text.ticks,
        "STAGES": STAGES,
        "WAIT_WORDS": _WAIT_WORDS,
        "COLOURS": COLOURS,
        "IDLE_COLOURS": IDLE_COLOURS,
        "FAILURES_SHOWN": FAILURES_SHOWN,
    }
    return environment.get_template("report.html.j2")
