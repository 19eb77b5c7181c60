"""Stop the flows that a worker has started, whether or not the worker is still there."""

import signal
import time

from npuflow.processes.descendants import Process, marked, variable_of
from npuflow.processes.signals import send_signal

WORKER_TOKEN = "NPUFLOW_WORKER_ID"
"""A random value in the worker's environment, which proves that a process descends from it."""

_STOP_S = 40.0  # for a flow to stop its commands, write its reports and tell the server


def stop_flows(worker: int, token: str) -> None:
    """Each flow stops its own runner, which has another session and stops its commands."""

    def flows() -> list[Process]:
        ours = marked(lambda pid: variable_of(pid, WORKER_TOKEN) == token)
        return [process for process in ours if process.session == worker != process.pid]

    told: set[int] = set()
    give_up_at = time.monotonic() + _STOP_S
    while left := flows():
        for flow in left:
            if time.monotonic() > give_up_at:
                send_signal(flow, signal.SIGKILL)
            elif flow.pid not in told:
                send_signal(flow, signal.SIGTERM)
                told.add(flow.pid)
        time.sleep(0.1)
