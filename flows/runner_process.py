"""Run a suite from inside a flow that a worker started."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prefect import State, get_run_logger

from npuflow.flows.artifacts import announce, final_state
from npuflow.flows.suite_flow import follow_runner
from npuflow.processes.children import end_child, start_child
from npuflow.records.home import home
from npuflow.records.layout import file_name
from npuflow.records.record import Record
from npuflow.reports.logs import log_tail
from npuflow.reports.text import one_line
from npuflow.runner.checkout import remove_checkout
from npuflow.runner.options import RunOptions
from npuflow.runner.retention import DEFAULT_KEEP, kept_results
from npuflow.suites.errors import NpuflowError

_EXIT_S = 10.0


@dataclass(frozen=True, slots=True)
class Deployed:
    state: State[Any]
    """For the flow to return. Completed only if the suite passed."""
    exit_code: int
    record: Record | None
    """None if the run never began: a failed fetch, a bad suite file, no card."""


def run_deployed(
    suite: Path,
    options: RunOptions,
    *,
    ref: str | None,
    series: str = "runs",
    keep: int = DEFAULT_KEEP,
    announced: bool = True,
) -> Deployed:
    """Call it in a flow. Faults come back in the result, and are not raised.

    The run gets a dated folder in `options.results`/`series`, by default under NPUFLOW_HOME, and
    `keep` of those stay. Unless `announced`, it emits no event, as befits a part of a larger run.
    """
    suite = suite.expanduser().absolute()
    root = (options.results or home() / "results").expanduser() / file_name(series)
    try:
        with kept_results(root, keep) as folder:
            options = options.model_copy(update={"results": folder})
            deployed = _run_child(suite, options, ref, announced)
            # The command that repeats a failure, a flaky one too, points into the worktree.
            cases = deployed.record.cases.values() if deployed.record else ()
            if deployed.exit_code == 0 and not any(case.own_failures for case in cases):
                remove_checkout(folder)
            return deployed
    except NpuflowError as error:
        return refused(suite, error, announced)


def refused(suite: Path, error: NpuflowError, announced: bool = True) -> Deployed:
    """The result of a run that cannot begin."""
    state = final_state(None, error.exit_code, str(error))
    if announced:
        announce(_name(suite), None, error.exit_code, state)
    return Deployed(state, error.exit_code, None)


def _run_child(suite: Path, options: RunOptions, ref: str | None, announced: bool) -> Deployed:
    with tempfile.NamedTemporaryFile(prefix="npuflow-runner-") as output:
        runner, channel = start_child("npuflow.runner.child", output=output.file)
        try:
            channel.send(
                {"suite": str(suite), "ref": ref, "options": options.model_dump(mode="json")}
            )
            channel.wait()
            return Deployed(
                *follow_runner(
                    channel, _name(suite), announced=announced, interrupt=runner.terminate
                )
            )
        finally:
            if end_child(runner, channel, _EXIT_S) > 0:
                get_run_logger().error("The runner failed:\n%s", log_tail(Path(output.name)))


def _name(suite: Path) -> str:
    """What events call a suite that could not be read: its default name."""
    return one_line((suite.parent if suite.is_file() else suite).name, 100)
