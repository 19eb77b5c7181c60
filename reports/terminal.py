"""What a terminal shows at the end of a run. Its length is bounded, whatever the run's size."""

from collections import Counter
from collections.abc import Iterator

from npuflow.records.logs import log_excerpt
from npuflow.records.outcomes import Outcome
from npuflow.records.record import Record
from npuflow.reports import results
from npuflow.reports.commands import next_steps, rerun_command
from npuflow.reports.explanation import Explanation, summary_lines
from npuflow.reports.problems import Problem, by_history, tally
from npuflow.reports.scope import scope_lines
from npuflow.reports.text import Line, metrics_text
from npuflow.suites.text import counted, listed, one_line

_IN_FULL = 10
"""Problems, with their logs and commands. As many again get one line each."""
_ROWS = 5
"""Of any other list."""


def closing_lines(record: Record, explanation: Explanation) -> Iterator[Line]:
    """Each problem and what to do about it, where the time went, and last the verdict."""
    problems = explanation.problems
    if len(record.failures) > 1:
        yield Line()
        yield Line(f"{tally(problems)}.", "bold red")
    for problem in problems[:_IN_FULL]:
        yield Line()
        yield from _problem(record, problem)
    yield Line()
    if problems[_IN_FULL:]:
        yield from map(_brief, problems[_IN_FULL : 2 * _IN_FULL])
        if rest := sum(len(problem.cases) for problem in problems[2 * _IN_FULL :]):
            yield Line(f"The report has {counted(rest, 'more failed case')}.", "bold red")
        yield Line()
    if log := results.failed_prepare_log(record):
        yield from _quoted(log_excerpt(log))
    for event in record.quarantined.values():
        yield Line(one_line(f"Card {event.card} was quarantined: {event.reason}"), "red")
    yield from _repeats(explanation)
    yield from _metrics(explanation)
    yield from map(Line, summary_lines(explanation))
    if command := rerun_command(record):
        yield Line(f"After a fix, run again what did not pass: {command}")
    yield Line(f"Report: {record.folder / 'report.html'}")
    if reason := results.red_without_failure(record):
        yield Line(one_line(f"The run is red: {reason}.", limit=1000), "bold red")
    yield from (Line(text, "yellow") for text in scope_lines(record))
    yield Line(_verdict(record, explanation), "bold red" if record.exit_code else "bold green")


def _problem(record: Record, problem: Problem) -> Iterator[Line]:
    case, *others = problem.cases
    stage = results.last_stage(case)
    # A tool that names the error has printed its own account of it.
    is_told = bool(stage and stage.error)
    if others or is_told:
        yield Line(problem.title, "bold red")
    if not is_told:
        yield Line(f"FAILED {one_line(case.case.id)}: {results.why(case)}", "bold red")
    tests = results.failed_tests(case)
    yield from (Line(f"  test {results.test_text(test)}", "red") for test in tests[:_ROWS])
    if tests[_ROWS:]:
        yield Line(f"  and {counted(len(tests) - _ROWS, 'more failed test')}", "red")
    facts = list(problem.facts.items())
    if stage and stage.logged and not is_told:
        log = results.log_path(record, stage)
        yield from _quoted(log_excerpt(log, stage))
        facts.append(("log", str(log)))
    history = results.history_text(record.start, case.case)
    facts += [("history", history), *next_steps(record, case).items()]
    for own, ids in list(by_history(record, others).items())[:_ROWS]:
        if own != history or "in" not in problem.facts:
            note = f" ({own})" if own and own != history else ""
            facts.append(("also", listed(ids, _ROWS) + note))
    facts.append(("blocks", listed([case.case.id for case in problem.blocked], _ROWS)))
    yield from (Line(f"  {label}: {text}") for label, text in facts if text)


def _brief(problem: Problem) -> Line:
    names = listed([case.case.id for case in problem.cases], 1)
    error = f": {one_line(problem.error, 120)}" if problem.error else ""
    values = f" (only with {words})" if (words := problem.facts.get("only with")) else ""
    return Line(f"FAILED {names}: {results.why(problem.cases[0])}{error}{values}", "red")


def _quoted(text: str) -> Iterator[Line]:
    return (Line(f"  | {line}") for line in text.splitlines())


def _repeats(explanation: Explanation) -> Iterator[Line]:
    for repeat in explanation.repeats[:_IN_FULL]:
        style = "red" if repeat.total.failures else ""
        yield Line(f"Failure rate of {one_line(repeat.case)}: {repeat.total}", style)
        for card, rate in repeat.by_card.items() if repeat.total.failures else ():
            yield Line(f"  card {card}: {rate}", "red" if rate.failures else "")
    if rest := explanation.repeats[_IN_FULL:]:
        yield Line(f"The report has the rates of {counted(len(rest), 'more case')}.")


def _metrics(explanation: Explanation) -> Iterator[Line]:
    measured = explanation.measured
    for case in measured[:_ROWS]:
        yield Line(one_line(f"Metrics of {case.case.id}: {metrics_text(case.metrics)}"))
    if rest := measured[_ROWS:]:
        yield Line(f"The report has the metrics of {counted(len(rest), 'more case')}.")


def _verdict(record: Record, explanation: Explanation) -> str:
    outcomes = Counter(explanation.counts)
    counts, not_run = record.summary, outcomes[Outcome.NOT_RUN]
    marks = ", ".join(f"{outcomes[o]} {o}" for o in (Outcome.FLAKY, Outcome.LEAKY) if outcomes[o])
    passed = f"{counts['PASS']} passed" + (f" ({marks})" if marks else "")
    line = f"{passed}, {counts['FAIL']} failed, {counts['SKIP'] - not_run} skipped"
    if reason := results.nothing_to_run(record):
        line = f"nothing to run. {reason}"
    return one_line(f"{record.start.suite}: {line}" + (f", {not_run} not run" if not_run else ""))
