"""Annotations for GitHub Actions, which it reads from a step's output as workflow commands."""

from collections.abc import Iterator

from npuflow.records.record import Record
from npuflow.reports import results
from npuflow.reports.commands import repeat_command
from npuflow.reports.explanation import Explanation, drift_text
from npuflow.reports.problems import Problem
from npuflow.suites.text import counted, for_terminal, listed, one_line

_LIMIT = 10
"""GitHub shows no more annotations of one level for a step."""


def annotations(record: Record, explanation: Explanation) -> Iterator[str]:
    """An error for each problem, and a warning for each metric that drifted."""
    suite = record.start.suite
    errors = [_described(record, problem) for problem in explanation.problems[: _LIMIT + 1]]
    if reason := results.red_without_failure(record):
        errors.insert(0, (f"{suite} did not pass", reason))
    if len(errors) > _LIMIT:
        count = counted(len(record.failures), "case")
        errors[_LIMIT - 1 :] = [(f"{suite}: {count} failed in all", "report.html lists them.")]
    for title, message in errors:
        yield _command("error", title, message)
    for drift in explanation.changes.drifts[:_LIMIT]:
        yield _command("warning", f"{suite}: a metric drifted", drift_text(drift))


def _described(record: Record, problem: Problem) -> tuple[str, str]:
    case, ids = problem.cases[0], [case.case.id for case in problem.cases]
    tests = [results.test_text(test) for test in results.failed_tests(case)[:5]]
    repeat = repeat_command(record, case)
    lines = [
        f"{listed(ids, 10)}: {results.why(case)}",
        *(tests or [problem.error]),
        *(f"{label.capitalize()}: {text}" for label, text in problem.facts.items()),
        results.history_text(record.start, case.case),
        repeat and f"Repeat it with: {repeat}",
    ]
    return f"{listed(ids, 1)} failed", "\n".join(filter(None, lines))


def _command(level: str, title: str, message: str) -> str:
    title = _escaped(one_line(title)).replace(":", "%3A").replace(",", "%2C")
    return f"::{level} title={title}::{_escaped(message)}"


def _escaped(text: str) -> str:
    return for_terminal(text).replace("%", "%25").replace("\n", "%0A")
