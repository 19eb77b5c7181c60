"""`npuflow debug`"""

from typing import Annotated

from cyclopts import Parameter

from npuflow.cli.options import RunFlags, SuitePath, notify
from npuflow.records.events import Event, Notice, StageStarted
from npuflow.records.logs import log_excerpt
from npuflow.runner.debug import Prepared, prepare_case, run_on_terminal
from npuflow.runner.options import RunOptions
from npuflow.runner.results.recorder import Listener
from npuflow.runner.selection.suite_lookup import tool_suite
from npuflow.suites.errors import InputError

_NOT_HERE = ("resume", "rerun_failed", "shard", "repeat", "until_fail", "dry_run", "changed_since")


class _Progress(Listener):
    """It names each stage as it starts, and no result: a debug session has no verdict."""

    def hear(self, event: Event) -> None:
        if isinstance(event, StageStarted):
            notify(f'Starting the {event.stage} of "{event.case}".')
        elif isinstance(event, Notice):
            notify(event.message)


def debug(
    suite: SuitePath,
    case: Annotated[str, Parameter(help="The name of one case.")],
    /,
    *tool_args: Annotated[str, Parameter(help="After `--`: pytest's or CTest's own arguments.")],
    wrapper: Annotated[
        str | None, Parameter(help='What goes in front of the program, such as "gdb --args".')
    ] = None,
    shell: Annotated[
        bool, Parameter(help="Open a shell with the case's folder and variables instead.")
    ] = False,
    python: Annotated[str | None, Parameter(help="The Python that runs a pytest suite.")] = None,
    options: RunFlags = None,
    no_prefect: Annotated[bool, Parameter(show=False)] = False,
) -> int:
    """Build one case and what it needs, lock its cards, and run it on your terminal.

    There is no timeout, and nothing enters the history. The exit code is the command's own.
    """
    options = options or RunOptions()
    if given := [name for name in (*_NOT_HERE, "budget") if getattr(options, name)]:
        raise InputError(f"--{given[0].replace('_', '-')} does not work with debug. Leave it out.")
    target = tool_suite(suite, case, tool_args, python) or suite
    prepared = prepare_case(target, case, options, _Progress(), notify)
    if not prepared.is_ready:
        _say_why_not(prepared)
        return prepared.record.exit_code or 1
    return run_on_terminal(prepared, options.priority, wrapper, shell, notify)


def _say_why_not(prepared: Prepared) -> None:
    record = prepared.record
    for case in record.cases.values():
        if case.ended and case.status != "PASS":
            notify(f'"{case.case.id}" did not pass: {case.reason}')
        if case.status == "FAIL":
            log = record.folder / case.stages[-1].log
            notify(f"From {log}:\n{log_excerpt(log)}")
    notify(f"The case was not started{f': {record.stop.reason}' if record.stop else ''}.")
