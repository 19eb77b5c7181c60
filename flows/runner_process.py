"""Run a suite from inside a flow. The runner is a child process, which never imports Prefect."""

import os
import signal
import tempfile
from functools import partial
from pathlib import Path
from uuid import UUID

from prefect import get_run_logger
from prefect.runtime import flow_run

from npuflow.flows.artifacts import announce, final_state
from npuflow.flows.journal_follower import Followed, JournalFollower
from npuflow.flows.run_control import RunnerChannel, RunnerControl
from npuflow.processes.children import end_child, start_child
from npuflow.processes.signals import send_signal
from npuflow.records.logs import log_tail
from npuflow.runner.flow.messages import Order, Signal
from npuflow.server.api import current_api
from npuflow.server.settings import callers_environ
from npuflow.suites.errors import NpuflowError
from npuflow.suites.text import one_line

_EXIT_S = 10.0
_OUTAGE_S = 1800.0


def run_in_child(order: Order, announced: bool = True) -> Followed:
    """Call it in a flow. Faults come back in the result, and are not raised."""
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
                    follower = JournalFollower(api, lambda: control.status, _OUTAGE_S)
                    return follower.follow(_name(order.suite), control.cancel, announced)
                finally:
                    control.cancel()
                    control.close()
        finally:
            if end_child(runner, channel, _EXIT_S) > 0:
                get_run_logger().error("The runner failed:\n%s", log_tail(Path(output.name)))


def refused(suite: Path, error: NpuflowError, announced: bool = True) -> Followed:
    """The result of a run that cannot begin."""
    state = final_state(None, error.exit_code, str(error))
    if announced:
        announce(_name(suite), None, error.exit_code, state)
    return Followed(state, error.exit_code, None)


def _name(suite: Path) -> str:
    """What events call a suite that could not be read: its default name."""
    return one_line((suite.parent if suite.is_file() else suite).name, 100)
