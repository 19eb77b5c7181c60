"""`npuflow baseline`"""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from npuflow.cli.options import SuitePath
from npuflow.records.journal import read_record
from npuflow.runner.execution.baseline import baseline_path, pin
from npuflow.sources.registry import load_suite
from npuflow.suites.errors import InputError
from npuflow.suites.text import counted


def baseline(
    suite: SuitePath = Path(),
    /,
    *,
    results: Annotated[Path, Parameter(name="--from", help="The results folder of a run.")],
) -> None:
    """Pin a run's metrics in a file beside the suite, for you to commit.

    A case with a `metrics` rule then fails when it is worse than its pinned numbers.
    """
    loaded, record = load_suite(suite), read_record(results.absolute())
    if record.start.suite != loaded.name:
        raise InputError(
            f'{results}: that is a run of "{record.start.suite}", and not of "{loaded.name}".'
        )
    path = baseline_path(loaded.path)
    numbers = pin(record, path)
    cases = counted(len(numbers), "case")
    print(f"Pinned the metrics of {cases} on {record.start.card_kind} cards. Commit {path}.")
