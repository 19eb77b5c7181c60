"""Write every report of a run into its results folder."""

import json

from npuflow.records.record import Record
from npuflow.reports.atomic import write_atomically
from npuflow.reports.document import report_document
from npuflow.reports.explanation import Explanation, explain
from npuflow.reports.junit import junit_xml
from npuflow.reports.markdown import summary_markdown
from npuflow.reports.page import report_html
from npuflow.reports.tables import timings_tsv
from npuflow.reports.timeline_svg import timeline_svg
from npuflow.reports.trace import trace_json

REPORT_FILES = (
    "junit.xml",
    "report.json",
    "timings.tsv",
    "summary.md",
    "timeline.svg",
    "trace.json",
    "report.html",
)


def write_reports(record: Record, explanation: Explanation | None = None) -> None:
    """The files that hold the verdict come first, in case the disk fills on the way."""
    folder = record.folder
    write_atomically(folder / "junit.xml", junit_xml(record))
    explanation = explanation or explain(record)
    document = report_document(record, explanation)
    write_atomically(folder / "report.json", json.JSONEncoder(indent=2).iterencode(document))
    write_atomically(folder / "timings.tsv", timings_tsv(record))
    write_atomically(folder / "summary.md", summary_markdown(record, explanation))
    write_atomically(folder / "timeline.svg", timeline_svg(record, explanation))
    write_atomically(folder / "trace.json", trace_json(record, explanation))
    write_atomically(folder / "report.html", report_html(record, explanation))
