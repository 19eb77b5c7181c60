"""`npuflow bisect`"""

import json
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from npuflow.cli.options import RunFlags, notify
from npuflow.runner.bisect.bisection import BisectAnswer, Bisection, ignored_options
from npuflow.runner.bisect.ends import range_of
from npuflow.runner.bisect.target import target_of
from npuflow.runner.options import RunOptions
from npuflow.runner.selection.suite_lookup import tool_suite
from npuflow.sources.registry import load_suite
from npuflow.suites.errors import InputError
from npuflow.suites.text import counted, one_line

_CANDIDATES_SHOWN = 30


def bisect(
    suite: Path,
    case: str,
    /,
    *tool_args: str,
    good: str | None = None,
    bad: str | None = None,
    link: list[Path] | None = None,
    python: str | None = None,
    as_json: Annotated[bool, Parameter(name="--json")] = False,
    options: RunFlags = None,
    no_prefect: Annotated[bool, Parameter(show=False)] = False,
) -> int:
    """Find the commit that broke a case.

    Each commit is built in a worktree of its own, so your checkout stays as it is. The same command
    continues after an interruption. Exits 0 if it finds one commit, and 1 if it cannot.

    Parameters
    ----------
    suite
        A suite file, its folder, a presmoke tree, a CMake build folder, or a pytest project.
    case
        The name of the case.
    tool_args
        After `--`: pytest's or CTest's own arguments.
    good
        A commit at which the case passes. By default, that of its last pass in the history.
    bad
        A commit at which it fails. By default, that of its latest failure, or else HEAD.
    link
        A file or folder that git does not track, and that each worktree should link to.
    python
        The Python that runs a pytest suite.
    as_json
        Print the answer as JSON.
    """
    options = options or RunOptions()
    for name in ignored_options(options):
        notify(f"--{name.replace('_', '-')} has no effect on a bisect.")
    if not case.strip():
        raise InputError("Name the case: npuflow bisect SUITE CASE")
    opened = tool_suite(suite, case, tool_args, python) or load_suite(suite)
    target = target_of(opened, link or ())
    between = range_of(opened, target.top, case, good, bad, options, notify)
    answer = Bisection(target, case, between, options, _progress).run()
    print(json.dumps(_document(answer)) if as_json else _text(case, answer))
    return 0 if answer.first_bad else 1


def _progress(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _document(answer: BisectAnswer) -> dict[str, object]:
    return {
        "first_bad": answer.first_bad and answer.first_bad.hash,
        "candidates": [commit.hash for commit in answer.candidates],
        "flaky": answer.flaky,
        "reason": answer.reason,
        "builds": answer.builds,
        "rounds": answer.rounds,
        "report": answer.report and str(answer.report),
    }


def _text(case: str, answer: BisectAnswer) -> str:
    if commit := answer.first_bad:
        lines = [
            f"The first bad commit of {one_line(case)} is {commit.hash}",
            f"  {one_line(commit.subject)} ({one_line(commit.author)})",
            answer.reason,
        ]
    else:
        lines = [answer.reason]
        if count := len(answer.candidates):
            lines.append(f"{counted(count, 'commit')} could be the first bad one:")
            lines += (f"  {commit}" for commit in answer.candidates[:_CANDIDATES_SHOWN])
        if count > _CANDIDATES_SHOWN:
            lines.append(f"  and {count - _CANDIDATES_SHOWN:,} later ones, which --json lists")
    return "\n".join([*lines, f"Report: {answer.report}"] if answer.report else lines)
