"""The part of report.html that says what went wrong."""

from collections.abc import Iterator

from npuflow.records.logs import log_excerpt
from npuflow.records.record import Record
from npuflow.reports import results
from npuflow.reports.commands import next_steps
from npuflow.reports.markup import Content, Markup, tag
from npuflow.reports.page_parts import (
    badge,
    button,
    case_links,
    log_href,
    more,
    section,
    table,
)
from npuflow.reports.problems import Problem
from npuflow.reports.repeats import Repeat
from npuflow.suites.text import counted, duration

_PROBLEMS = 100
"""The table of cases has all failures."""
_IN_SIGHT = 8
_ROWS = 50
_LOG_LINES, _LOG_BYTES = 30, 8 * 1024


def alerts(record: Record) -> Iterator[Markup]:
    if reason := results.red_without_failure(record):
        code = f" {reason}. Its exit code is {record.exit_code}."
        log = results.failed_prepare_log(record)
        excerpt = _log(log_excerpt(log, None, _LOG_LINES, _LOG_BYTES)) if log else None
        yield tag("div.alert", tag("b", "This run did not pass:"), code, excerpt)
    if reason := results.nothing_to_run(record):
        yield tag("div.alert", tag("b", "There was nothing to run."), f" {reason}")
    for card, event in record.quarantined.items():
        victims = results.victims(record, card)
        yield tag(
            "div.alert",
            tag("b", f"Card {card} was quarantined"),
            f" after {duration(event.at_s)}: {event.reason}.",
            bool(victims) and [" It is blamed for ", case_links(victims, 12), "."],
        )


def failures_section(record: Record, problems: list[Problem]) -> Content:
    if not problems:
        return None
    blocks = [
        _problem(record, problem, number, is_open=number == 0 or len(problems) <= 3)
        for number, problem in enumerate(problems[:_PROBLEMS])
    ]
    if rest := problems[_PROBLEMS:]:
        in_table = tag("a", "table of cases", href="#cases")
        blocks.append(tag("p.more", f"{len(rest):,} more are in the ", in_table, "."))
    if rest := problems[_IN_SIGHT:]:
        summary = tag("summary.more", counted(len(rest), "more problem"))
        blocks[_IN_SIGHT:] = [tag("details.rest", summary, blocks[_IN_SIGHT:])]
    return section("failures", "Failures", len(record.failures), tag("div.panel.flush", blocks))


def _problem(record: Record, problem: Problem, number: int, is_open: bool) -> Markup:
    case, *others = problem.cases
    attempts, stage = len(case.attempts), results.last_stage(case)
    summary = tag(
        "summary",
        badge(case.outcome, results.OUTCOME_WORDS[case.outcome]),
        tag("b", case.case.id),
        bool(others) and tag("b", f"and {len(others):,} more in the same way"),
        results.is_new(case) and badge("new", "new"),
        tag("span.why", results.why(case), attempts > 1 and f", on attempt {attempts}"),
    )
    body: list[Content] = []
    for history, ids in list(problem.by_history(record).items())[:_IN_SIGHT]:
        if others:
            body.append(tag("p", case_links(ids, 12), history and tag("span.soft", f": {history}")))
        elif history:
            body.append(tag("p.soft", f"{history[0].upper()}{history[1:]}."))
    if others:
        body.append(
            tag("p", tag("a", "Show them in the table", href="#cases", data_problem=number))
        )
    if problem.blocked:
        blocked = case_links([own.case.id for own in problem.blocked], 12)
        body.append(tag("p", "This blocked ", blocked, "."))
    if tests := [(test.name, test.message) for test in results.failed_tests(case)]:
        body += (
            table({"Failed test": ".name", "Message": ".lines"}, tests[:_ROWS]),
            more(len(tests), _ROWS),
        )
    if stage:
        log = results.log_path(record, stage)
        body.append(_log(log_excerpt(log, stage, _LOG_LINES, _LOG_BYTES) or "(no output)"))
    if stage and stage.logged:
        body.append(tag("p", tag("a.log", "Whole log", href=log_href(record, stage.log))))
    for purpose, command in next_steps(record, case).items():
        label, copy = tag("span.soft", purpose.capitalize()), button("Copy")
        body.append(tag("p.command", label, tag("code", command), copy))
    return tag("details.failure", summary, tag("div.body", body), open=is_open)


def _log(text: str) -> Markup:
    return tag("pre", text, tabindex=0)


def repeats_section(repeats: list[Repeat]) -> Content:
    """A row for each case, and a column for each card."""
    if not repeats:
        return None
    cards = list(dict.fromkeys(card for repeat in repeats for card in repeat.by_card))
    columns = {"Case": ".name", "Failed": ".figure"} | {f"Card {own}": ".figure" for own in cards}
    rows = (
        [
            tag("a.case", repeat.case, href="#cases", data_search=repeat.case),
            *(
                rate and tag("b.red" if rate.failures else "span.soft", str(rate))
                for rate in (repeat.total, *map(repeat.by_card.get, cards))
            ),
        ]
        for repeat in repeats[:_PROBLEMS]
    )
    content = tag("div.panel", table(columns, rows), more(len(repeats), _PROBLEMS))
    return section("rates", "Failure rates", None, content)
