"""Write every report of a run into its results folder."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from npuflow.files.atomic import write_atomically
from npuflow.files.removal import remove
from npuflow.records.record import Record
from npuflow.suites.collector import collector_paused

if TYPE_CHECKING:
    from npuflow.reports.explanation import Explanation

REPORT_FILES = (
    "junit.xml",
    "report.json",
    "timings.tsv",
    "summary.md",
    "timeline.svg",
    "trace.json",
    "report.html",
)


def write_reports(
    record: Record, explanation: "Explanation | None" = None, *, has_just_ended: bool = False
) -> "Explanation":
    """junit.xml holds the verdict and comes first, in case the disk fills on the way.

    If the run `has_just_ended`, its user is still waiting, and its time includes the reports.
    """

    def write(name: str, text: str | Iterable[str]) -> None:
        if (record.folder / name).is_dir():  # A case left it. Anything else is simply replaced.
            remove(record.folder / name)
        write_atomically(record.folder / name, text)

    with collector_paused():
        # Not at the top: a run imports this module before its first case.
        from npuflow.reports import document, junit, markdown, tables, timeline_svg, trace
        from npuflow.reports.explanation import Explanation
        from npuflow.reports.page import report_html

        write("junit.xml", junit.junit_xml(record))
        explanation = explanation or Explanation(record, has_just_ended)
        write("timings.tsv", tables.timings_tsv(record))
        write("timeline.svg", timeline_svg.timeline_svg(record, explanation))
        write("trace.json", trace.trace_json(record, explanation))
        # These three state the total time, so they come last.
        write("report.json", document.report_json(record, explanation))
        write("summary.md", markdown.summary_markdown(record, explanation))
        write("report.html", report_html(record, explanation, REPORT_FILES))
    return explanation
