"""The shortest way to a fleet: two workers, no git, and every case passes."""

import json
import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from commands import NPUFLOW, eventually, npuflow, write_suite
from signals import send

from npuflow.server.dead_runs import PROCESS_LABEL, process_label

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
    (folder / "profiles.toml").write_bytes(b"# caf\xe9\n")  # which Prefect would fail on
    done = npuflow("fleet", "join", folder, *flags, env=environ | {"PREFECT_HOME": str(folder)})
    assert done.returncode == 0, done.stderr
    command = [PREFECT, "worker", "start", "--pool", f"npuflow-{folder.name}"]
    with (folder / "worker.log").open("w") as log:
        worker = psutil.Popen(command, env=environ, cwd=folder, stdout=log, stderr=log)
    try:
        yield
    finally:
        for process in (*worker.children(recursive=True), worker):
            with suppress(psutil.NoSuchProcess):
                send(process, signal.SIGKILL)
        worker.wait()


def running(server, label):
    """The path of a new flow run that is Running."""
    run = {"flow_id": server.call("POST", "/flows/", {"name": "npuflow"})["id"], "labels": label}
    run = server.call("POST", "/flow_runs/", run | {"state": {"type": "RUNNING"}})
    return f"/flow_runs/{run['id']}"


def test_watch_exits_0_for_a_fleet_that_passes_and_the_report_has_both_hosts(server, tmp_path):
    east, west = tmp_path / "east", tmp_path / "west"
    with ExitStack() as stack:
        for host in (east, west):
            stack.enter_context(joined(host))
        ours = process_label()[PROCESS_LABEL]
        labels = (ours, f"{ours}0", f"other-{ours}0")  # alive, its id reused, on another host
        runs = [running(server, {PROCESS_LABEL: label}) for label in labels]
        done = npuflow("fleet", "deploy", east, "--name", "green", "--pool", "npuflow-east")
        assert done.returncode == 0, done.stderr
        states = [server.call("GET", run)["state_type"] for run in runs]
        assert states == ["RUNNING", "CRASHED", "RUNNING"]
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
