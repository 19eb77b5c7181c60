"""The end of a run: each failure and how to repeat it, where the time went, and the verdict."""

import shlex
from collections import Counter

from rich.console import Console
from rich.text import Text

from npuflow.records.events import Outcome
from npuflow.records.record import CaseRecord, Record
from npuflow.reports.explanation import Explanation, closing_lines
from npuflow.reports.logs import log_tail
from npuflow.reports.text import one_line

_FAILURES_IN_FULL = 25


def print_closing(console: Console, record: Record, explanation: Explanation) -> None:
    def say(text: str = "", style: str = "") -> None:
        console.print(Text(text, style), soft_wrap=True)

    for number, case in enumerate(record.failures):
        last = case.stages[-1]
        where = f" on card {last.card}" if last.card else ""
        what = f"{last.stage}{where}: {last.detail}" if last.failed else case.reason
        say()
        say(one_line(f"FAILED {case.case.id}: {what}"), "bold red")
        if number < _FAILURES_IN_FULL:
            for line in log_tail(record.folder / last.log).splitlines():
                say(f"  | {line}")
        say(f"  log:    {record.folder / last.log}")
        say(f"  repeat: {_repeat(record, case)}")
    say()
    for benched in record.benched.values():
        say(one_line(f"Card {benched.card} was benched: {benched.reason}"), "red")
    for line in closing_lines(explanation):
        say(line)
    say(f"Report: {record.folder / 'report.html'}")
    if record.stop:
        say(one_line(f"The run ended early: {record.stop.reason}."), "bold red")
    elif record.exit_code and not record.failures:
        say("No case passed.", "bold red")
    say(verdict(record), "bold red" if record.exit_code else "bold green")


def verdict(record: Record) -> str:
    outcomes = Counter(case.outcome for case in record.cases.values())
    counts, not_run = record.summary, outcomes[Outcome.NOT_RUN]
    marks = ", ".join(f"{outcomes[o]} {o}" for o in (Outcome.FLAKY, Outcome.LEAKY) if outcomes[o])
    passed = f"{counts['PASS']} passed" + (f" ({marks})" if marks else "")
    line = f"{passed}, {counts['FAIL']} failed, {counts['SKIP'] - not_run} skipped"
    return one_line(f"{record.start.suite}: {line}" + (f", {not_run} not run" if not_run else ""))


def _repeat(record: Record, case: CaseRecord) -> str:
    name = case.case.name
    selection = [f"--exact-filter={name}"] if name.startswith("-") else ["--exact-filter", name]
    return shlex.join([*record.start.repeat_command, *selection])
