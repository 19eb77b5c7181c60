"""summary.md, for CI pages. Its size is bounded, whatever the number of cases and failures."""

import re
from collections.abc import Iterable, Iterator, Sequence

from npuflow.records.events import Outcome
from npuflow.records.record import CaseRecord, Record
from npuflow.reports import results
from npuflow.reports.explanation import Explanation, advice_text, change_lines, figure_lines
from npuflow.reports.logs import log_tail
from npuflow.reports.text import duration, listed, one_line

_ROWS = 30
_TAILS = 5
_TAIL_BYTES = 2000
_MARKUP = re.compile(r"[\\`*_\[\]|~$#!]|[<>&@]|(?<=\w):(?=//|\w+:)|(?<=www)\.")
_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}  # Prefect's V1 UI decodes few others
# Narrower than _MARKUP, so that a name such as layer_norm[rows=5] and its log's path do not match.
_CHANGED_BY_MARKDOWN = re.compile(
    r"[\\`*<&@\n\r]|(?<!\w)_|~.*~|\]\(|://|www\.|^[^\w/]|^\d+[.)](?!\S)", re.IGNORECASE
)


def summary_markdown(record: Record, explanation: Explanation) -> str:
    start = record.start
    facts = [start.host, start.card_kind, f"{start.started_at:%Y-%m-%d %H:%M %Z}".strip()]
    if start.commit:
        facts.append(f"commit {start.commit[:12]}")
    blocks = [
        f"## {escaped(start.suite)}: {results.verdict(record)}",
        f"**{escaped(results.headline(record), 600)}**",
        escaped(" · ".join(facts)),
        *_failures(record),
        *_section("Quarantined cards", _quarantined(record)),
        *_section("Flaky and leaky", _shaky(record)),
        *_schedule(explanation),
        *_section("Advice", [advice_text(explanation, item) for item in explanation.advice]),
        *_section("Against history", change_lines(explanation.changes)),
        *_section("Notices", [notice.message for notice in record.notices]),
    ]
    return "\n\n".join(blocks) + "\n"


def failure_rows(record: Record) -> list[dict[str, str | list[str]]]:
    """A row for each failed case, for a table artifact of Prefect's."""
    rows = []
    for case in record.failures:
        stage = results.telling_stage(case)
        rows.append(
            {
                "case": one_line(case.case.id),
                "outcome": results.OUTCOME_WORDS[case.outcome],
                "why": results.why(case),
                "attempts": str(len(case.attempts)),
                "took": duration(results.wall_s(case.last_attempt)),
                "log": str(results.log_path(record, stage)) if stage else "",
                "repeat": results.repeat_command(record, case),
            }
        )
    return [{column: _cell(text) for column, text in row.items()} for row in rows]


def _cell(text: str) -> str | list[str]:
    """Prefect's V1 UI renders a string as Markdown and HTML, and its V2 UI would show escapes.

    Both show a list as text: V2 as its one item, and V1 as JSON.
    """
    return [text] if _CHANGED_BY_MARKDOWN.search(text) else text


def escaped(text: str, limit: int = 300) -> str:
    """One line that Markdown shows as it is, in a table's cell too."""
    return _MARKUP.sub(lambda mark: _ENTITIES.get(mark[0], f"\\{mark[0]}"), one_line(text, limit))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([escaped(cell, 200) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def _more(total: int) -> list[str]:
    return [f"{total - _ROWS:,} more are in report.html."] if total > _ROWS else []


def _section(title: str, lines: Sequence[str]) -> list[str]:
    items = "\n".join(f"- {escaped(line, 500)}" for line in lines[:_ROWS])
    return [f"### {title}", items, *_more(len(lines))] if lines else []


def _failures(record: Record) -> Iterator[str]:
    failures = results.failures_by_news(record)
    if not failures:
        return
    yield "### Failures"
    yield table(
        ["Case", "Why", "Took"],
        (
            [case.case.id, results.why(case), duration(results.wall_s(case.last_attempt))]
            for case in failures[:_ROWS]
        ),
    )
    yield from _more(len(failures))
    for case in failures[:_TAILS]:
        yield from _evidence(record, case)


def _evidence(record: Record, case: CaseRecord) -> Iterator[str]:
    stage = results.telling_stage(case)
    tail = log_tail(results.log_path(record, stage), 15, _TAIL_BYTES) if stage else ""
    repeat = one_line(results.repeat_command(record, case), 1000)
    if tail or repeat:
        yield f"#### {escaped(case.case.id)}"
    if tail:
        yield _fenced(tail)
    if repeat:
        yield f"Repeat it with:\n\n{_fenced(repeat)}"


def _quarantined(record: Record) -> list[str]:
    lines = []
    for card, event in record.quarantined.items():
        victims = results.victims(record, card)
        blame = f" It is blamed for {listed(victims, 5)}." if victims else ""
        lines.append(f"Card {card}, after {duration(event.at_s)}: {event.reason}.{blame}")
    return lines


def _shaky(record: Record) -> list[str]:
    return [
        f"Case {id} {results.why(case)}"
        for id, case in record.cases.items()
        if case.outcome in (Outcome.FLAKY, Outcome.LEAKY)
    ]


def _schedule(explanation: Explanation) -> list[str]:
    return _section("Time", figure_lines(explanation) if explanation.run.timeline.spans else [])
