"""Run a suite from inside a flow. The runner is a child process, which never imports Prefect."""

import os
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from uuid import UUID

from prefect import get_run_logger
from prefect.runtime import deployment, flow_run

from npuflow.flows.journal_follower import JournalFollower, announce
from npuflow.flows.run_control import RunnerChannel, RunnerControl, RunnerStatus
from npuflow.flows.run_page import RunPage
from npuflow.processes.children import end_child, start_child
from npuflow.processes.signals import send_signal
from npuflow.records.logs import log_tail
from npuflow.runner.flow.messages import End, Order, Signal
from npuflow.server.api import Api, current_api
from npuflow.server.settings import callers_environ
from npuflow.suites.errors import NpuflowError
from npuflow.suites.text import one_line

_EXIT_S = 10.0
_OUTAGE_S = 1800.0


@contextmanager
def run_in_child(order: Order, announced: bool = True) -> Iterator[RunnerStatus]:
    """Call it in a flow. Faults come back in the status, and are not raised.

    The run is over in the block, and no other run can take its results folder yet.
    """
    with tempfile.NamedTemporaryFile(prefix="npuflow-runner-") as output:
        channel: RunnerChannel
        runner, channel = start_child(
            "npuflow.runner.flow.child", environ=callers_environ(os.environ), output=output.file
        )
        try:
            channel.send(order)
            channel.send(Signal.READY)
            with current_api() as api:
                interrupt = partial(send_signal, runner, signal.SIGTERM)
                control = RunnerControl(channel, api, UUID(flow_run.id), interrupt)
                try:
                    follower = JournalFollower(current_page(api), lambda: control.status, _OUTAGE_S)
                    status = follower.follow(suite_name(order.suite), control.cancel, announced)
                finally:
                    control.cancel()
                    control.close()
            yield status
        finally:
            if end_child(runner, channel, _EXIT_S) > 0:
                get_run_logger().error("The runner failed:\n%s", log_tail(Path(output.name)))


def current_page(api: Api) -> RunPage:
    """Call it in a flow that a worker or another flow has started."""
    ref = flow_run.parameters.get("ref")
    at = f" @{one_line(str(ref), 60)}" if ref else ""
    return RunPage(api, UUID(flow_run.id), f"{deployment.name or 'subflow'}{at}")


def refused(suite: Path, error: NpuflowError, announced: bool = True) -> RunnerStatus:
    """The end of a run that cannot begin."""
    status = RunnerStatus(None, None, End(error.exit_code, str(error)))
    if announced:
        announce(suite_name(suite), status)
    return status


def suite_name(suite: Path) -> str:
    """What to call a suite that has not been read: its default name."""
    return one_line((suite.parent if suite.is_file() else suite).name, 100)
