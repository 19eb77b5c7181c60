"""The page of `npuflow history --html`: one file that needs no network."""

from collections.abc import Collection
from dataclasses import asdict

from npuflow.history.runs import Viewpoint
from npuflow.history.table import OUTCOMES, Table
from npuflow.history.trends import BranchRuns, Course
from npuflow.reports.templating import ENVIRONMENT, as_script_data
from npuflow.reports.text import compact_json
from npuflow.suites.text import printable

MOST_PLOTTED_RESULTS = 300_000
"""A large suite's cases are plotted over its latest runs only, so that the page stays small."""


def history_page(table: Table, names: Collection[str], viewpoint: Viewpoint, title: str) -> str:
    runs = BranchRuns(table, viewpoint)
    plotted = runs.latest(max(2, MOST_PLOTTED_RESULTS // (len(names) or 1)))
    courses: dict[Course, int] = {}
    cases = [
        (
            printable(name),
            courses.setdefault(course, len(courses)),
            runs.milliseconds(number, plotted),
            list(runs.metrics(number, plotted).items()) if course.has_metrics else (),
            list(runs.trends(number, course)),
        )
        for name, number, course in runs.cases()
        if name in names
    ]
    data = {
        "outcomes": OUTCOMES,
        "runs": [asdict(row.run) for row in runs.rows],
        "courses": [course._asdict() | {"outcomes": list(course.outcomes)} for course in courses],
        "cases": cases,
    }
    return ENVIRONMENT.get_template("history.html.j2").render(
        heading=title,
        is_red=any(course.now == "failing" for course in courses),
        data=as_script_data([compact_json(data)]),
    )
