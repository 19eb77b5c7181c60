"""The flow of an `npuflow run`, whose runner is the command itself."""

from collections.abc import Callable
from typing import Any

from prefect import flow, get_run_logger

from npuflow.flows.journal_follower import JournalFollower
from npuflow.flows.run_control import COMMAND_LINE, RunnerStatus
from npuflow.flows.run_names import FLOW_NAME
from npuflow.flows.run_page import RunPage
from npuflow.server.private_api import run_flow


def run_command_flow(
    flow_run: dict[str, Any], page: RunPage, status: Callable[[], RunnerStatus]
) -> None:
    @flow(name=FLOW_NAME)
    def command_run() -> None:
        follower = JournalFollower(page, status)
        follower.follow(flow_run["name"].removesuffix(f" {COMMAND_LINE}"))
        # An embedded server ends with us, and would drop what it has not stored by then.
        if page.is_embedded and not follower.tasks.await_recorded(follower.tasks.started):
            get_run_logger().warning("The server has not stored every task's state.")

    run_flow(command_run, flow_run, await_server=not page.is_embedded)
