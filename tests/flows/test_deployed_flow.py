"""Deployed runs, in the engine process that a worker would start."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from bad_nights import until
from commands import eventually, npuflow, write_suite
from git_repos import clone_of, commit_suite, git
from signals import send

pytestmark = pytest.mark.slow

ENTRYPOINT = "npuflow.flows.deployed_flow.suite_run"
STORED = json.loads(Path(__file__).with_name("stored_parameters.json").read_text())
PAUSE_BUTTON = {
    "type": "PAUSED",
    "name": "Suspended",
    "state_details": {"pause_reschedule": True, "pause_timeout": "2100-01-01T00:00:00Z"},
}
JUNIT = "<testsuite><testcase name='inner_fp16'><failure message='off'/></testcase></testsuite>"

# A lease is renewed every few minutes, so a nightly would take that long to find its own gone.
ENGINE = """
from prefect.concurrency import _leases
from npuflow.deployments import engine
_leases._RENEWAL_FRACTION, _leases._RENEWAL_MAX_ATTEMPTS = 0.001, 1
engine.main()
"""


@contextmanager
def deployed(server, tmp_path, name, **parameters):
    """A run of a deployment that has every parameter of the first release, and its process."""
    deployment = {
        "flow_id": server.call("POST", "/flows/", {"name": "npuflow"})["id"],
        "name": tmp_path.name,
        "entrypoint": ENTRYPOINT,
        "pull_steps": [],
        "concurrency_limit": 1,
        "parameters": STORED,
    }
    path = f"/deployments/{server.call('POST', '/deployments/', deployment)['id']}"
    run = {"name": name, "parameters": parameters}
    run = server.call("POST", f"{path}/create_flow_run", run)
    pending = server.call(
        "POST", f"/flow_runs/{run['id']}/set_state", {"state": {"type": "PENDING"}}
    )
    assert pending["state"]["state_details"]["deployment_concurrency_lease_id"]
    with subprocess.Popen(
        [sys.executable, "-P", "-c", ENGINE],
        env=os.environ
        | {"PREFECT__FLOW_RUN_ID": run["id"], "NPUFLOW_RESULTS_URL": "https://ci.invalid/r/"},
        cwd=tmp_path,
    ) as engine:
        try:
            yield run, engine
        finally:
            send(engine, signal.SIGKILL)


def test_the_ui_agrees_with_the_report_of_a_run_that_was_paused_and_resumed(server, tmp_path):
    after = {"needs": ["op gate"]}
    noisy = "echo 'kernel.c:7: error: first'; seq 200; exit 1"
    cases = [
        {"name": "op gate", "run": f"touch {tmp_path}/began; {until(tmp_path / 'go')}"},
        {"name": "op noisy", "run": noisy, **after},
        {"name": "op blocked", "run": "true", "needs": ["op noisy"]},
        {"name": "op xfailed", "run": "false", "xfail": "known", **after},
        {"name": "op xpassed", "run": "true", "xfail": "known", **after},
        {"name": "op skipped", "run": "echo no bf16; exit 77", **after},
        {"name": "op inner", "run": f'echo "{JUNIT}" > $NPUFLOW_JUNIT; exit 1', **after},
        {"name": "left out", "run": "false"},
    ]
    commit_suite(tmp_path / "remote", cases, version=2, defaults={"timeout": 600})
    git(tmp_path / "remote", "branch", "topic")
    clone = clone_of(tmp_path / "remote", tmp_path / "clone")
    given = {"suite": str(clone), "ref": "origin/topic", "filter": "op\n", "cards": "p"}

    with deployed(server, tmp_path, "fix-softmax", **given) as (run, engine):
        path = f"/flow_runs/{run['id']}"
        eventually((tmp_path / "began").exists, timeout=300)
        server.call("POST", f"{path}/set_state", {"state": PAUSE_BUTTON, "force": True})
        eventually(lambda: "Paused" in server.logs(run))
        eventually(lambda: not server.call("GET", path)["state"]["state_details"]["pause_timeout"])
        (tmp_path / "go").touch()
        eventually(lambda: "1 of 7 cases have ended, and 0 failed." in server.logs(run))
        eventually(lambda: server.limit("p")["active_slots"] == 0)
        assert eventually(lambda: server.task_runs(run)).keys() == {"run op gate"}
        assert server.call("POST", f"{path}/resume")["state"]["type"] == "RUNNING"
        assert engine.wait() == 0

    run = server.call("GET", path)
    summary, _, results = run["state"]["message"].partition(". Results: ")
    assert (run["name"], run["state_type"]) == ("fix-softmax", "FAILED")
    assert summary.endswith("Failed: op noisy, op xpassed, op inner. Blocked: op blocked")
    start = json.loads(Path(results, "journal.jsonl").read_text().splitlines()[0])
    assert start["branch"] == "topic"

    def states():
        tasks = server.task_runs(run)
        ended = {name[7:]: (t["state_type"], t["state_name"]) for name, t in tasks.items()}
        return sum(bool(task["end_time"]) for task in tasks.values()) == 6 and ended

    assert eventually(states) == {
        "gate": ("COMPLETED", "Completed"),
        "noisy": ("FAILED", "Failed"),
        "xfailed": ("COMPLETED", "XFailed"),
        "xpassed": ("FAILED", "XPassed"),
        "skipped": ("COMPLETED", "Skipped"),
        "inner": ("FAILED", "Failed"),
    }
    logs = server.logs(run)
    assert "\nkernel.c:7: error: first\n" in logs and "\n200\n" in logs
    assert "FAIL inner_fp16 off" in logs and results in logs and "Traceback" not in logs
    published = f"https://ci.invalid/r/{'/'.join(Path(results).parts[-2:])}"
    assert "This log is cut.\n" in logs and f"The whole log:\n{published}/logs/op_noisy" in logs
    query = {"artifacts": {"flow_run_id": {"any_": [run["id"]]}, "key": {"like_": "-summary"}}}
    (summary,) = server.call("POST", "/artifacts/filter", query)
    assert "inner_fp16" in summary["data"].replace("\\", "")
    assert f"({published}/report.html)" in summary["description"]


def test_a_failed_prepare_shows_its_error(server, tmp_path):
    prepare = ["echo 'CMake Error at' top:3; seq 200; exit 1"]
    write_suite(tmp_path / "suite", [{"name": "a", "run": "true"}], prepare=prepare)
    with deployed(server, tmp_path, None, suite=str(tmp_path / "suite")) as (run, engine):
        assert engine.wait() == 0
    run = server.call("GET", f"/flow_runs/{run['id']}")
    assert run["state_type"] == "FAILED" and run["name"] == f"suite {tmp_path.name}"
    assert "\nCMake Error at top:3\n" in server.logs(run)
    assert f" {engine.pid}@" in run["labels"]["npuflow.process"]


def test_a_night_of_a_ref_posts_the_commit_that_broke_an_affected_case(server, tmp_path):
    def cases(command):
        return [{"name": "add", "run": command}, {"name": "mul", "run": "true"}]

    good = commit_suite(tmp_path / "remote", cases("true"))
    clone = clone_of(tmp_path / "remote", tmp_path / "clone")
    assert npuflow("run", clone, "--no-prefect", cwd=tmp_path).returncode == 0
    bad = commit_suite(tmp_path / "remote", cases("false"))
    given = {"suite": str(clone), "ref": "origin/main", "changed_since": good, "cards": "b"}
    with deployed(server, tmp_path, None, **given, bisect_for="10m") as (run, engine):
        assert engine.wait() == 0
    assert server.call("GET", f"/flow_runs/{run['id']}")["state_type"] == "FAILED"
    query = {"artifacts": {"flow_run_id": {"any_": [run["id"]]}}}
    posted = server.call("POST", "/artifacts/filter", query)
    texts = {artifact["key"].rpartition("-")[2]: artifact["data"] for artifact in posted}
    assert f"last good commit {good[:12]}" in texts["summary"]
    assert f"**add**: The first bad commit is `{bad[:12]}`" in texts["bisect"]
    assert git(clone, "rev-parse", "HEAD") == good
