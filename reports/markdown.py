"""summary.md, for CI pages. Its size is bounded, whatever the number of cases and failures."""

import re
from collections.abc import Iterable, Iterator, Sequence

from npuflow.records.logs import log_excerpt
from npuflow.records.outcomes import Outcome
from npuflow.records.record import Record
from npuflow.reports import results
from npuflow.reports.commands import next_steps
from npuflow.reports.explanation import Explanation, advice_text, change_lines, figure_lines
from npuflow.reports.problems import Problem, by_history, tally
from npuflow.reports.scope import scope_lines
from npuflow.reports.text import choice_lines, commit_text, metrics_text
from npuflow.suites.text import duration, listed, one_line

_ROWS = 30
_IN_FULL = 5
"""Problems, with their logs and commands."""
_LOG_BYTES = 2000
_MARKUP = re.compile(r"[\\`*_\[\]|~$#!]|[<>&@]|(?<=\w):(?=//|\w+:)|(?<=www)\.")
_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}  # Prefect's V1 UI decodes few others


def summary_markdown(record: Record, explanation: Explanation) -> str:
    start = record.start
    facts = [start.host, start.card_kind, f"{start.started_at:%Y-%m-%d %H:%M %Z}".strip()]
    blocks = [
        f"## {escaped(start.suite)}: {results.verdict(record)}",
        f"**{escaped(results.headline(record, explanation.counts), 600)}**",
        *(escaped(line, 600) for line in scope_lines(record)),
        escaped(" · ".join(filter(None, [*facts, commit_text(start)]))),
        *_failures(record, explanation.problems),
        *_failure_rates(explanation),
        *_section("Quarantined cards", _quarantined(record)),
        *_section("Flaky and leaky", _remarks(explanation, Outcome.FLAKY, Outcome.LEAKY)),
        *_section("Passed with a remark", _remarks(explanation, Outcome.PASSED)),
        *_metrics(explanation),
        *_section("Time", figure_lines(explanation)),
        *_section("Advice", [advice_text(explanation, item) for item in explanation.advice]),
        *_section("Against history", change_lines(explanation.changes)),
        *_section("Why these cases", choice_lines(start.cases, _ROWS - 1)),
        *_section("Notices", [notice.message for notice in record.notices]),
    ]
    if log := results.failed_prepare_log(record):
        blocks.insert(3, _fenced(log_excerpt(log, limit_bytes=_LOG_BYTES)))
    return "\n\n".join(blocks) + "\n"


def escaped(text: str, limit: int = 300) -> str:
    """One line that Markdown shows as it is, in a table's cell too."""
    return _MARKUP.sub(lambda mark: _ENTITIES.get(mark[0], f"\\{mark[0]}"), one_line(text, limit))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([escaped(cell, 200) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def _more(total: int, shown: int = _ROWS) -> list[str]:
    return [f"{total - shown:,} more are in report.html."] if total > shown else []


def _section(title: str, lines: Sequence[str]) -> list[str]:
    items = "\n".join(f"- {escaped(line, 500)}" for line in lines[:_ROWS])
    return [f"### {title}", items, *_more(len(lines))] if lines else []


def _table_section(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    return [f"### {title}", table(header, rows[:_ROWS]), *_more(len(rows))] if rows else []


def _failures(record: Record, problems: list[Problem]) -> Iterator[str]:
    """First a line for each problem, and then the first problems in full."""
    if problems:
        yield f"### {tally(problems)}"
        numbered = enumerate(problems[:_ROWS], 1)
        yield "\n".join(f"{n}. {escaped(_in_short(problem), 500)}" for n, problem in numbered)
        yield from _more(len(problems))
    for number, problem in enumerate(problems[:_IN_FULL], 1):
        yield f"#### Problem {number}: {escaped(listed([c.case.id for c in problem.cases], 1))}"
        yield from _evidence(record, problem)


def _in_short(problem: Problem) -> str:
    values = problem.facts.get("only with")
    return f"{problem.title} (only with {values})" if values else problem.title


def _evidence(record: Record, problem: Problem) -> Iterator[str]:
    case, *others = problem.cases
    facts = [results.why(case), *(f"{label}: {text}" for label, text in problem.facts.items())]
    for history, ids in list(by_history(record, problem.cases).items())[:_IN_FULL]:
        facts.append(": ".join(filter(None, [listed(ids) if others else "", history])))
    yield "\n".join(f"- {escaped(fact, 500)}" for fact in facts if fact)
    if tests := [[test.name, test.message] for test in results.failed_tests(case)]:
        yield table(["Failed test", "Message"], tests[:10])
        yield from _more(len(tests), shown=10)
    stage = results.last_stage(case)
    if stage and (log := log_excerpt(results.log_path(record, stage), stage, 15, _LOG_BYTES)):
        yield _fenced(log)
    if problem.blocked:
        yield f"This blocked {escaped(listed([own.case.id for own in problem.blocked], 5))}."
    for purpose, command in next_steps(record, case).items():
        if len(command) <= _LOG_BYTES:
            yield f"{purpose.capitalize()} it with:\n\n{_fenced(command)}"


def _failure_rates(explanation: Explanation) -> list[str]:
    rows = [
        [repeat.case, place, str(rate)]
        for repeat in explanation.repeats
        for place, rate in {"all": repeat.total, **repeat.by_card}.items()
        if repeat.total.failures or place == "all"
    ]
    return _table_section("Failure rates", ["Case", "Card", "Failed"], rows)


def _metrics(explanation: Explanation) -> list[str]:
    rows = [[case.case.id, metrics_text(case.metrics)] for case in explanation.measured]
    return _table_section("Metrics", ["Case", "Metrics"], rows)


def _quarantined(record: Record) -> list[str]:
    lines = []
    for card, event in record.quarantined.items():
        victims = results.victims(record, card)
        blame = f" It is blamed for {listed(victims, 5)}." if victims else ""
        lines.append(f"Card {card}, after {duration(event.at_s)}: {event.reason}.{blame}")
    return lines


def _remarks(explanation: Explanation, *outcomes: Outcome) -> list[str]:
    return [
        f"{case.case.id}: {why}"
        for case in explanation.notable
        if case.outcome in outcomes and (why := results.why(case))
    ]
