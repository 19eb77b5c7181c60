"""End the flow runs whose process on this host is gone, though the server never heard of it."""

import socket
from typing import Any

import httpx
import psutil

from npuflow.server.api import Api
from npuflow.server.limits import free_stranded_limits

_UNFINISHED = {"state": {"type": {"any_": ["PENDING", "RUNNING", "PAUSED", "CANCELLING"]}}}
_CRASHED = {
    "type": "CRASHED",
    "message": "Its process ended while the Prefect server could not be told.",
}


def end_dead_runs(api: Api, flow_name: str, gone_worker: str | None = None) -> None:
    """They end Crashed, and their limits are freed. Raises `httpx.HTTPError`.

    `gone_worker` names a worker that is not running, so nothing will start the runs that it took.
    """
    query = {"flows": {"name": {"any_": [flow_name]}}, "flow_runs": _UNFINISHED}
    runs = api.post("/flow_runs/filter", json=query).json()
    dead = [run for run in runs if _is_dead(run, gone_worker)]
    for run in dead:
        api.post(f"/flow_runs/{run['id']}/set_state", json={"state": _CRASHED, "force": True})
    going = {run["deployment_id"] for run in runs if run not in dead}
    for deployment in {run["deployment_id"] for run in dead} - going - {None}:
        _free_deployment(api, deployment)
    if dead or gone_worker:
        free_stranded_limits(api)


def _is_dead(run: dict[str, Any], gone_worker: str | None) -> bool:
    if not run["infrastructure_pid"]:
        worker = (run["labels"] or {}).get("prefect.worker.name")
        return run["state_type"] == "PENDING" and gone_worker is not None and worker == gone_worker
    host, _, pid = run["infrastructure_pid"].rpartition(":")
    if host != socket.gethostname() or not pid.isdecimal():
        return False
    try:
        # After a reboot, another process may have that id.
        own = psutil.Process(int(pid)).environ().get("PREFECT__FLOW_RUN_ID", "")
    except psutil.NoSuchProcess:
        return True
    except psutil.AccessDenied:
        return False
    return bool(own.replace("-", "") != run["id"].replace("-", ""))


def _free_deployment(api: Api, deployment: str) -> None:
    """A server that has forgotten a run's lease goes on counting it."""
    try:
        api.patch(f"/v2/concurrency_limits/deployment:{deployment}", json={"active_slots": 0})
    except httpx.HTTPStatusError as error:
        if error.response.status_code != httpx.codes.NOT_FOUND:
            raise
