"""The flow of an `npuflow run`, whose runner is the command itself."""

from collections.abc import Callable
from typing import Any

from prefect import State, flow, get_run_logger

from npuflow.flows.journal_follower import JournalFollower
from npuflow.flows.run_control import FLOW_NAME, RunnerStatus
from npuflow.server.api import Api
from npuflow.server.private_api import run_flow


def run_command_flow(
    flow_run: dict[str, Any],
    suite: str,
    api: Api,
    status: Callable[[], RunnerStatus],
    embedded: bool,
) -> None:
    @flow(name=FLOW_NAME)
    def command_run() -> State[Any]:
        follower = JournalFollower(api, status)
        state = follower.follow(suite).state
        # An embedded server ends with us, and would drop what it has not stored by then.
        if embedded and not follower.tasks.await_recorded(follower.tasks.started):
            get_run_logger().warning("The server has not stored every task's state.")
        return state

    run_flow(command_run, flow_run, await_server=not embedded)
