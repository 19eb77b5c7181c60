"""The flow of an `npuflow run`, whose runner is the command itself."""

from collections.abc import Callable
from typing import Any

from prefect import State, flow, get_run_logger

from npuflow.flows import FLOW_NAME
from npuflow.flows.journal_follower import JournalFollower
from npuflow.flows.run_control import RunnerStatus
from npuflow.server.api import Api


@flow(name=FLOW_NAME, validate_parameters=False)
def command_run(
    suite: str, api: Api, status: Callable[[], RunnerStatus], embedded: bool
) -> State[Any]:
    """A suite that was started from the command line."""
    follower = JournalFollower(api, status)
    state = follower.follow(suite).state
    # An embedded server ends with us, and would drop what it has not stored by then.
    if embedded and not follower.tasks.await_recorded(follower.tasks.started):
        get_run_logger().warning("The server has not stored every task's state.")
    return state
