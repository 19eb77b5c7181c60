"""Stop the flows that a worker has started, whether or not the worker is still there."""

import os
import signal
import time

from npuflow.processes.descendants import marked, variable_of
from npuflow.processes.signals import send_signal

WORKER_TOKEN = "NPUFLOW_WORKER_ID"
"""A random value in the worker's environment, which proves that a process descends from it."""

_STOP_S = 40.0  # for a flow to stop its commands, write its reports and tell the server


def stop_flows(token: str) -> None:
    """Each flow stops its own runner, which lacks the token and stops its commands."""

    def is_flow(pid: int) -> bool:
        return pid != os.getpid() and variable_of(pid, WORKER_TOKEN) == token

    told: set[int] = set()
    give_up_at = time.monotonic() + _STOP_S
    while left := [process for process in marked(is_flow) if is_flow(process.pid)]:
        for flow in left:
            if time.monotonic() > give_up_at:
                send_signal(flow, signal.SIGKILL)
            elif flow.pid not in told:
                send_signal(flow, signal.SIGTERM)
                told.add(flow.pid)
        time.sleep(0.1)
