"""Add the results folder to a final state that Prefect wrote, for a crashed or cancelled run.

A worker writes Cancelled only after the flow's process has ended, and after its hooks. So that
process leaves this one behind.
"""

import sys
import time
from contextlib import suppress
from typing import Any
from uuid import UUID

import httpx

from npuflow.processes.channel import Channel
from npuflow.processes.children import start_child
from npuflow.server.api import Api, current_api, current_state, end_flow_run

_PATIENCE_S = 60.0
_LOOKS = 5  # `end_dead_runs` may end the run just before the worker does


def name_results(flow: object, flow_run: Any, state: Any) -> None:
    """A hook of Prefect's."""
    with suppress(httpx.HTTPError), current_api() as api:
        end_flow_run(api, flow_run.id, state.message or "It has crashed.")


def name_results_later(flow_run: UUID) -> None:
    with suppress(httpx.HTTPError), current_api() as api:
        if _is_cancelling(api, flow_run):
            _, channel = start_child(__name__)
            channel.send((dict(api.settings), flow_run))


def _is_cancelling(api: Api, flow_run: UUID) -> bool:
    state = current_state(api, flow_run)
    return bool(state and state["type"] == "CANCELLING")


def main() -> None:
    channel: Channel[None, tuple[dict[str, str], UUID]] = Channel(int(sys.argv[1]))
    if told := channel.wait():
        settings, flow_run = told
        channel.wait()  # until the flow's process has ended
        give_up_at = time.monotonic() + _PATIENCE_S
        with suppress(httpx.HTTPError), Api(settings) as api:
            while _is_cancelling(api, flow_run) and time.monotonic() < give_up_at:
                time.sleep(0.2)
            for _ in range(_LOOKS):
                end_flow_run(api, flow_run, "It was cancelled.")
                time.sleep(1)


if __name__ == "__main__":
    main()
