"""The shortest way to a fleet: two workers, no git, and every case passes."""

import json
import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from commands import NPUFLOW, eventually, npuflow, write_suite

pytestmark = pytest.mark.slow

PREFECT = Path(NPUFLOW).with_name("prefect")
NAMES = ["c0", "c1", "c2", "c3"]


@contextmanager
def joined(folder):
    """A host with its own suite, home and locks, and a worker."""
    folder.mkdir()
    write_suite(folder, [{"name": name, "run": "true"} for name in NAMES], name="green-ops")
    environ = os.environ | {
        "NPUFLOW_HOME": str(folder / "home"),
        "NPUFLOW_LOCK_DIR": str(folder / "locks"),
        "PREFECT_WORKER_QUERY_SECONDS": "1",
    }
    flags = ("--name", "green", "--host", folder.name, "--cards", folder.name)
    done = npuflow("fleet", "join", folder, *flags, env=environ)
    assert done.returncode == 0, done.stderr
    command = [PREFECT, "worker", "start", "--pool", f"npuflow-{folder.name}"]
    with (folder / "worker.log").open("w") as log:
        worker = psutil.Popen(command, env=environ, cwd=folder, stdout=log, stderr=log)
    try:
        yield
    finally:
        for process in (*worker.children(recursive=True), worker):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        worker.wait()


def dead_run(server):
    """The path of a Running flow run whose process id has since gone to another program."""
    run = {"flow_id": server.call("POST", "/flows/", {"name": "npuflow"})["id"]}
    run = server.call("POST", "/flow_runs/", run | {"state": {"type": "RUNNING"}})
    path = f"/flow_runs/{run['id']}"
    server.call("PATCH", path, {"infrastructure_pid": f"{socket.gethostname()}:{os.getpid()}"})
    return path


def test_watch_exits_0_for_a_fleet_that_passes_and_the_report_has_both_hosts(server, tmp_path):
    east, west = tmp_path / "east", tmp_path / "west"
    with ExitStack() as stack:
        for host in (east, west):
            stack.enter_context(joined(host))
        dead = dead_run(server)
        done = npuflow("fleet", "deploy", east, "--name", "green", "--pool", "npuflow-east")
        assert done.returncode == 0, done.stderr
        assert server.call("GET", dead)["state_type"] == "CRASHED"
        pools = ("/work_pools/npuflow-east", "/work_pools/npuflow-west")
        eventually(lambda: all(server.call("GET", pool)["status"] == "READY" for pool in pools))

        command = [PREFECT, "deployment", "run", "npuflow/green-fleet", "--watch"]
        watched = subprocess.run(command, capture_output=True, text=True)

    assert watched.returncode == 0, watched.stdout
    (report,) = east.glob("home/results/green-fleet/*/report.json")
    results = json.loads(report.read_text())["results"]
    assert sorted((row["example"], row["status"]) for row in results) == [
        (name, "PASS") for name in NAMES
    ]
    assert sorted(row["card"] for row in results) == ["east/east"] * 2 + ["west/west"] * 2
