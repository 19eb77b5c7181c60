"""After a nightly, bisect the cases that have newly failed."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from npuflow.records.record import Record
from npuflow.reports.changes import changes_against_history
from npuflow.reports.markdown import escaped
from npuflow.runner.bisect.bisection import BisectAnswer, Bisection, Range
from npuflow.runner.bisect.commits import Commit, first_parents, resolve
from npuflow.runner.bisect.target import target_of
from npuflow.runner.options import RunOptions
from npuflow.sources.registry import load_suite
from npuflow.suites.errors import InputError, NpuflowError
from npuflow.suites.messages import Notify
from npuflow.suites.text import duration, one_line

LOWEST_PRIORITY = -1000

_CANDIDATES_SHOWN = 10
_CASES_SHOWN = 100


def bisect_new_failures(
    suite: Path,
    record: Record,
    options: RunOptions,
    limit_s: float,
    notify: Notify,
    stopped: Callable[[], bool] = lambda: False,
) -> str:
    """The answers as Markdown, or "" if nothing newly failed. `suite` is in the user's clone."""
    failing = changes_against_history(record).newly_failing
    start, deadline_s = record.start, time.monotonic() + limit_s
    options = options.model_copy(update={"priority": LOWEST_PRIORITY, "results": None})
    answers: dict[str, BisectAnswer] = {}

    def is_over() -> bool:
        return stopped() or time.monotonic() >= deadline_s

    def bisect(case: str) -> BisectAnswer:
        good = record.cases[case].case.last_good
        if not good or not start.commit or start.dirty:
            raise InputError("Its last pass and this failure are not both at a known commit.")
        target = target_of(load_suite(suite))
        good = resolve(target.top, good, "The last good commit")
        if not (commits := first_parents(target.top, good, start.commit)):
            return BisectAnswer(
                "No commit came since it passed. It is flaky, or the machine has changed."
            )
        notify(f"Bisecting {one_line(case)}")
        between = Range(commits, good_is_recorded=True, bad_is_recorded=True)
        # Cases that break in one night mostly break at one commit.
        suspects = {answer.first_bad.hash for answer in answers.values() if answer.first_bad}
        return Bisection(
            target, case, between, options, notify, suspects=suspects, stopped=is_over
        ).run()

    for case in failing:
        if is_over():
            break
        try:
            answers[case] = bisect(case)
        except NpuflowError as error:
            answers[case] = BisectAnswer(str(error))
    return _markdown(answers, failing, limit_s) if failing else ""


def _markdown(answers: dict[str, BisectAnswer], failing: Sequence[str], limit_s: float) -> str:
    lines = ["# Which commit did it", ""]
    for case, answer in list(answers.items())[:_CASES_SHOWN]:
        found = f"The first bad commit is {_commit(answer.first_bad)}. " if answer.first_bad else ""
        lines.append(f"- **{escaped(case)}**: {found}{escaped(answer.reason, 1000)}")
        if answer.candidates and not answer.first_bad:
            lines += (f"  - {_commit(c)}" for c in answer.candidates[:_CANDIDATES_SHOWN])
            if (more := len(answer.candidates) - _CANDIDATES_SHOWN) > 0:
                lines.append(f"  - and {more:,} later commits")
    if rest := failing[min(len(answers), _CASES_SHOWN) :]:
        names = ", ".join(map(escaped, rest[:_CANDIDATES_SHOWN]))
        lines += [
            "",
            f"{len(rest):,} more have no answer here (the limit was {duration(limit_s)}), such as "
            f"{names}. Use `npuflow bisect` for those.",
        ]
    return "\n".join(lines) + "\n"


def _commit(commit: Commit) -> str:
    return f"`{commit.hash[:12]}` ({escaped(commit.subject)}, by {escaped(commit.author)})"
