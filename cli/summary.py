"""The end of a run: each failure and how to repeat it, where the time went, and the verdict."""

from collections import Counter

from rich.console import Console
from rich.text import Text

from npuflow.records.events import Outcome
from npuflow.records.record import Record
from npuflow.reports.explanation import Explanation, summary_lines
from npuflow.reports.logs import log_tail
from npuflow.reports.results import (
    log_path,
    red_without_failure,
    repeat_command,
    telling_stage,
    why,
)
from npuflow.reports.text import one_line

_FAILURES_IN_FULL = 25


def print_summary(console: Console, record: Record, explanation: Explanation) -> None:
    def say(text: str = "", style: str = "") -> None:
        console.print(Text(text, style), soft_wrap=True)

    for number, case in enumerate(record.failures):
        say()
        say(f"FAILED {one_line(case.case.id)}: {why(case)}", "bold red")
        if stage := telling_stage(case):
            log = log_path(record, stage)
            for line in log_tail(log).splitlines() if number < _FAILURES_IN_FULL else ():
                say(f"  | {line}")
            say(f"  log:    {log}")
        say(f"  repeat: {repeat_command(record, case)}")
    say()
    for quarantined in record.quarantined.values():
        say(one_line(f"Card {quarantined.card} was quarantined: {quarantined.reason}"), "red")
    for line in summary_lines(explanation):
        say(line)
    say(f"Report: {record.folder / 'report.html'}")
    if reason := red_without_failure(record):
        say(one_line(f"The run is red: {reason}.", limit=1000), "bold red")
    say(_verdict(record), "bold red" if record.exit_code else "bold green")


def _verdict(record: Record) -> str:
    outcomes = Counter(case.outcome for case in record.cases.values())
    counts, not_run = record.summary, outcomes[Outcome.NOT_RUN]
    marks = ", ".join(f"{outcomes[o]} {o}" for o in (Outcome.FLAKY, Outcome.LEAKY) if outcomes[o])
    passed = f"{counts['PASS']} passed" + (f" ({marks})" if marks else "")
    line = f"{passed}, {counts['FAIL']} failed, {counts['SKIP'] - not_run} skipped"
    return one_line(f"{record.start.suite}: {line}" + (f", {not_run} not run" if not_run else ""))
