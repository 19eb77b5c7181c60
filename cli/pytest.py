"""`npuflow pytest`"""

from pathlib import Path
from typing import Annotated

from cyclopts import Group, Parameter

from npuflow.cli.options import NoPrefect, RunFlags, notify
from npuflow.cli.run import shown_run
from npuflow.runner.options import RunOptions
from npuflow.sources.project.source import project_suite
from npuflow.sources.pytest.arguments import needs_terminal
from npuflow.sources.pytest.settings import Isolation
from npuflow.suites.errors import InputError

_OWN = Parameter(group=Group("pytest", sort_key=-1))
_BAD_INPUT = (4, 5)  # pytest's own statuses


def pytest(
    *pytest_args: Annotated[str, Parameter(help="pytest's own arguments. Put them after --.")],
    python: Annotated[
        str | None, _OWN, Parameter(help="The Python that runs the tests. It needs only pytest.")
    ] = None,
    isolate: Annotated[
        Isolation | None, _OWN, Parameter(help="Give each file, or each test, a fresh process.")
    ] = None,
    split_files: Annotated[
        bool, _OWN, Parameter(help="Let several workers share a file's tests.")
    ] = False,
    cwd: Annotated[
        Path | None, _OWN, Parameter(help="The folder to start pytest in. By default this one.")
    ] = None,
    plan: Annotated[bool, _OWN, Parameter(help="Show the plan, and run nothing.")] = False,
    options: RunFlags = None,
    no_prefect: NoPrefect = False,
) -> int | None:
    """Run a pytest suite on the cards, each test as a case.

    For example: npuflow pytest --cards 0,1 -- tests/ -m "not slow"
    """
    folder = (cwd or Path()).resolve()
    if not folder.is_dir():
        raise InputError(f"--cwd {cwd}: no such folder. Name the one that you run pytest in.")
    suite = project_suite(
        folder, pytest_args, python=python, isolate=isolate, split_files=split_files
    )
    if plan:
        from npuflow.cli.plan import show_plan  # off the path to the first case

        show_plan(suite, options or RunOptions())
        return None
    if needs_terminal(pytest_args):
        from npuflow.runner.debug import run_on_all_cards

        settings = suite.entries[0].settings
        words = (settings.program, "-m", "pytest", *settings.args)
        status = run_on_all_cards(suite, words, options or RunOptions(), notify)
        return InputError.exit_code if status in _BAD_INPUT else min(status, 1)
    with shown_run(suite, options or RunOptions(), no_prefect) as record:
        return record.exit_code
