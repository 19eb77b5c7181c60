"""End the flow runs whose process on this host is gone, though the server never heard of it."""

import os
import socket
from pathlib import Path
from typing import Any

import psutil

from npuflow.processes.descendants import read_process
from npuflow.server.api import Api, end_flow_run
from npuflow.server.limits import LIMITS, free_stranded_limits

PROCESS_LABEL = "npuflow.process"

_UNFINISHED = {"state": {"type": {"any_": ["PENDING", "RUNNING", "PAUSED", "CANCELLING"]}}}


def process_label() -> dict[str, str]:
    """For this process's flow run. Prefect itself notes only a process id, and not its host."""
    ours = read_process(os.getpid())
    assert ours
    return {PROCESS_LABEL: f"{_host()} {ours.pid}@{ours.started.decode()}"}


def end_dead_runs(api: Api, flow_name: str, gone_worker: str | None = None) -> None:
    """They end Crashed or Cancelled, and their limits are freed. Raises `httpx.HTTPError`.

    `gone_worker` names a worker that is not running, so all the runs that it took are dead.
    """
    query = {"flows": {"name": {"any_": [flow_name]}}, "flow_runs": _UNFINISHED}
    runs = api.post("/flow_runs/filter", json=query).json()
    dead = [run for run in runs if _is_dead(run, gone_worker)]
    for run in dead:
        end_flow_run(api, run["id"], "Its process ended before the server had its final state.")
    going = {run["deployment_id"] for run in runs if run not in dead}
    for deployment in {run["deployment_id"] for run in dead} - going - {None}:
        # A server that has forgotten a run's lease goes on counting it.
        api.call("PATCH", f"{LIMITS}/deployment:{deployment}", {"active_slots": 0}, but=(404,))
    if dead or gone_worker:
        free_stranded_limits(api)


def _is_dead(run: dict[str, Any], gone_worker: str | None) -> bool:
    labels = run["labels"] or {}
    if gone_worker and labels.get("prefect.worker.name") == gone_worker:
        return True
    host, _, process = str(labels.get(PROCESS_LABEL, "")).rpartition(" ")
    pid, _, began = process.partition("@")
    # A run that is being retried still has the label of its last process.
    if run["state_type"] == "PENDING" or host != _host() or not pid.isdecimal():
        return False
    if found := read_process(int(pid)):
        return found.started.decode() != began  # after a reboot, another process may have that id
    return not psutil.pid_exists(int(pid))  # another user's may be hidden


def _host() -> str:
    """Containers may share a host's name, and still have process ids of their own."""
    return f"{socket.gethostname()} {Path('/proc/self/ns/pid').readlink()}"
