"""Two hosts, each with its own clone, home, locks and real worker, around a real server."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest
from commands import eventually, npuflow, write_suite
from signals import send

from npuflow.history.store import History
from npuflow.history.suite_identity import suite_key
from npuflow.records.journal import read_record

pytestmark = pytest.mark.slow

# A case waits for as long as its host has a file named "hold", and says that it does.
HOLD = 'while test -e "$HOST_DIR/hold"; do echo $$ > "$HOST_DIR/held"; sleep 0.1; done'


def git(folder, *args):
    who = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    return subprocess.check_output(["git", "-C", folder, *who, *args], text=True).strip()


def commit(origin, cases):
    write_suite(origin, cases, name="fleet-ops")
    git(origin, "add", ".")
    git(origin, "commit", "-qm", "Change the suite")
    return git(origin, "rev-parse", "HEAD")


class Host:
    def __init__(self, root, name, cards):
        self.folder, self.pool = root / name, f"npuflow-{name}"
        self.suite, self.home = self.folder / "ops", self.folder / "home"
        git(root, "clone", "-q", "origin", self.suite)
        self.environ = os.environ | {
            "HOST_DIR": str(self.folder),
            "NPUFLOW_HOME": str(self.home),
            "NPUFLOW_LOCK_DIR": str(self.folder / "locks"),
            "PREFECT_WORKER_QUERY_SECONDS": "1",
        }
        self.fleet("join", "--host", name, "--cards", cards, "--jobs", "2")

    def fleet(self, command, *flags):
        done = npuflow("fleet", command, self.suite, "--name", "two", *flags, env=self.environ)
        assert done.returncode == 0, done.stderr

    @contextmanager
    def working(self):
        command = [Path(sys.executable).with_name("prefect"), "worker", "start", "-p", self.pool]
        with (self.folder / "worker.log").open("w") as log:
            self.worker = subprocess.Popen(
                command, env=self.environ, cwd=self.folder, stdout=log, stderr=log
            )
        try:
            yield
        finally:
            self.die()

    def die(self):
        """As in a power cut, nothing on the host gets to tell the server."""
        if self.worker.poll() is None:
            worker = psutil.Process(self.worker.pid)
            send(worker, signal.SIGSTOP)
            for process in (*worker.children(recursive=True), worker):
                send(process, signal.SIGKILL)
        self.worker.wait()


def start_fleet(server, home, **parameters):
    """The fleet's own flow borrows a worker, and shares no file with its shards."""
    deployment = server.call("GET", "/deployments/name/npuflow/two-fleet")
    body = {"parameters": parameters, "job_variables": {"env": {"NPUFLOW_HOME": str(home)}}}
    return server.call("POST", f"/deployments/{deployment['id']}/create_flow_run", body)["id"]


def final_state(server, run):
    def ended():
        state = server.call("GET", f"/flow_runs/{run}")["state"]
        return state["type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED") and state

    return eventually(ended, timeout=200)


def shards_of(server, run):
    query = {"flow_runs": {"parent_flow_run_id": {"any_": [run]}}}
    shards = server.call("POST", "/flow_runs/filter", query)
    return {re.fullmatch(r"fleet-ops (.*) \w{8}", shard["name"])[1]: shard for shard in shards}


def latest_results(home):
    return max((home / "results" / "two-fleet").iterdir())


def test_a_fleet_outlives_a_killed_worker_and_can_be_cancelled(server, tmp_path):
    origin, home = tmp_path / "origin", Path(os.environ["NPUFLOW_HOME"])
    git(tmp_path, "init", "-q", "-b", "main", origin)
    commit(origin, [{"name": "old", "run": "true"}])
    big, small = Host(tmp_path, "big", "a0,a1"), Host(tmp_path, "small", "b0")
    big.fleet("deploy", "--pool", big.pool, "--ref", "origin/main", "--cron", "0 0 29 2 *")
    nightly = server.call("GET", "/deployments/name/npuflow/two-fleet-nightly")
    assert nightly["schedules"][0]["schedule"]["cron"] == "0 0 29 2 *"
    cases = [{"name": f"c{index}", "run": HOLD} for index in range(8)]
    cases += [{"name": "bad", "run": "echo wrong by 0.5; false"}, {"name": "left", "run": "false"}]
    tested = commit(origin, cases)

    with ExitStack() as stack:
        for host in (big, small):
            stack.enter_context(host.working())
        for host in (big, small):
            eventually(lambda: server.call("GET", f"/work_pools/{host.pool}")["status"] == "READY")  # noqa: B023

        (small.folder / "hold").touch()
        run = start_fleet(server, home, exclude="left", silence_timeout=15)
        eventually((small.folder / "held").exists, timeout=200)
        commit(origin, [*cases, {"name": "too-late", "run": "true"}])
        small.die()
        state = final_state(server, run)

        assert (state["type"], state["message"]) == (
            "FAILED",
            f"8 passed, 1 failed, 0 skipped. Failed: bad. Results: {latest_results(home)}",
        )
        shards = shards_of(server, run)
        assert {name: shard["state_type"] for name, shard in shards.items()} == {
            "shard 1 of 2 on big": "FAILED",
            "shard 2 of 2 on small": "CANCELLED",
            "shard 2 of 2 on big": "COMPLETED",
        }
        assert "no sign of life" in shards["shard 2 of 2 on small"]["state"]["message"]
        merged = read_record(latest_results(home))
        assert (merged.start.commit, merged.start.cards) == (tested, ("big/a0", "big/a1"))
        assert [len(case.attempts) for case in merged.cases.values()] == [1] * 9
        of_small = read_record(next(small.home.glob("results/*/*")))
        assert len(of_small.cases) == 3
        learned = History(suite_key("fleet-ops", big.suite / "npuflow.yaml"), "host", print).past()
        assert learned.keys() == merged.cases.keys()

        def artifacts(*runs):
            query = {"artifacts": {"flow_run_id": {"any_": runs}}}
            return {a["type"]: a["data"] for a in server.call("POST", "/artifacts/filter", query)}

        assert set(artifacts(run)) == {"progress", "markdown", "image"}
        assert "wrong by 0.5" in artifacts(run)["markdown"]
        assert "npuflow-results" not in artifacts(*(shard["id"] for shard in shards.values()))
        about = {"filter": {"resource": {"id": ["npuflow.suite.fleet-ops"]}}}
        eventually(lambda: server.call("POST", "/events/filter", about)["total"] >= 2)
        events = [
            event["event"] for event in server.call("POST", "/events/filter", about)["events"]
        ]
        assert sorted(events) == ["npuflow.suite.failed", "npuflow.suite.finished"]

        (big.folder / "hold").touch()
        run = start_fleet(server, home, hosts="big", exact_filter="c0")
        held = big.folder / "held"
        command = int(eventually(lambda: held.exists() and held.read_text(), timeout=200))
        server.call("POST", f"/flow_runs/{run}/set_state", {"state": {"type": "CANCELLING"}})

        assert final_state(server, run)["type"] == "CANCELLED"
        (shard,) = shards_of(server, run).values()
        assert final_state(server, shard["id"])["type"] == "CANCELLED"
        eventually(lambda: f"Results: {big.home}" in final_state(server, shard["id"])["message"])
        eventually(lambda: not psutil.pid_exists(command))
        report = json.loads((latest_results(home) / "report.json").read_text())
        assert report["stop_reason"] == "cancelled in Prefect"
        assert [(row["example"], row["card"][:4]) for row in report["results"]] == [("c0", "big/")]
