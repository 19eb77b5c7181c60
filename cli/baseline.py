"""`npuflow baseline`"""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from npuflow.cli.options import SuitePath, notify
from npuflow.records.journal import read_record
from npuflow.records.record import Record
from npuflow.runner.execution.baseline import (
    baseline_path,
    check_pinnable,
    pin_metrics,
    read_baseline,
    write_baseline,
)
from npuflow.runner.execution.known_failures import pin_failures
from npuflow.sources.project.source import project_suite
from npuflow.sources.registry import load_suite
from npuflow.suites.errors import InputError
from npuflow.suites.messages import quoted_list
from npuflow.suites.suite import Suite
from npuflow.suites.text import counted, for_terminal


def baseline(
    suite: SuitePath = Path(),
    /,
    *,
    results: Annotated[Path, Parameter(name="--from", help="The results folder of a run.")],
    failures: Annotated[bool, Parameter(help="Pin its failures, and not its metrics.")] = False,
) -> None:
    """Pin a run's metrics, or its failures, in a file beside the suite, for you to commit.

    A case with a `metrics` rule then fails when it is worse than its pinned numbers. A known
    failure still runs, and does not fail the run as long as it fails in the same way.
    """
    record = read_record(results.absolute())
    check_pinnable(record)
    path = baseline_path(_suite_of(record, suite))
    pinned, cards = read_baseline(path), f"on {record.start.card_kind} cards"
    if failures:
        changes = pin_failures(record, pinned)
        if names := changes.unpinnable:
            notify(f"Not pinned, since no stage of theirs failed: {quoted_list(names)}.")
        if not (changes.added or changes.removed):
            print(for_terminal(f"That run has no failure to pin or to remove {cards}."))
            return
        removed = f", and removed {len(changes.removed):,} that passed" if changes.removed else ""
        done = f"Pinned {counted(len(changes.added), 'failure')} {cards}{removed}"
    else:
        done = f"Pinned the metrics of {counted(len(pin_metrics(record, pinned)), 'case')} {cards}"
    write_baseline(path, pinned)
    print(for_terminal(f"{done}. Commit {path}."))


def _suite_of(record: Record, path: Path) -> Suite:
    """`npuflow pytest` also runs in a folder that is no suite, or that has a suite file too."""
    name = record.start.suite
    is_pytest = record.start.repeat_command[1:2] == ("pytest",) and path.is_dir()
    suite = project_suite(path.resolve()) if is_pytest else load_suite(path)
    if suite.name != name:
        raise InputError(f'{record.folder}: that is a run of "{name}", and not of "{suite.name}".')
    return suite
