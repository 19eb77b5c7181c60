"""Stop the flows that a worker has started, whether or not the worker is still there."""

import os
import time
from contextlib import suppress

import psutil

_STOP_S = 40.0  # for a flow to stop its commands, write its reports and tell the server


def stop_flows(worker: int) -> None:
    """Each flow stops its own runner, which stops its commands. `worker` led their session."""
    told: set[psutil.Process] = set()
    give_up_at = time.monotonic() + _STOP_S
    while flows := _flows_of(worker):
        for flow in flows:
            with suppress(psutil.NoSuchProcess):
                if time.monotonic() > give_up_at:
                    flow.kill()
                elif flow not in told:
                    flow.terminate()
        told.update(flows)
        time.sleep(0.1)


def _flows_of(worker: int) -> list[psutil.Process]:
    flows = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if pid != worker and os.getsid(pid) == worker:
                process = psutil.Process(pid)
                flows += [process] * (process.status() != psutil.STATUS_ZOMBIE)
    return flows
