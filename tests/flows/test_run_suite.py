"""`npuflow.flows.run_suite`, called as a user would."""

import json
import subprocess
import sys

import pytest
from commands import eventually, write_suite

pytestmark = pytest.mark.slow

USERS_FLOW = """
import json
from prefect import flow, tags
from npuflow.flows import SuiteFailed, run_suite

@flow
def release():
    good = run_suite("ops", device="host", cards="g", filter=["soft"], results="good")
    bad = run_suite("ops", cards="g", raise_on_failure=False)
    typo = run_suite("ops", filtr=["soft"], raise_on_failure=False)
    try:
        run_suite("missing")
    except SuiteFailed as error:
        raised = error.result
    return [vars(result) for result in (good, bad, typo, raised)]

with tags("release"):
    print(json.dumps(release(), default=str))
"""


def test_a_suite_is_a_subflow_that_fails_when_the_suite_does(server, tmp_path):
    cases = [{"name": "softmax", "run": "true"}, {"name": "matmul", "run": "false"}]
    write_suite(tmp_path / "ops", cases)
    (tmp_path / "release.py").write_text(USERS_FLOW)
    done = subprocess.run(
        [sys.executable, "release.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr

    good, bad, typo, raised = json.loads(done.stdout)
    assert (good["exit_code"], good["passed"], good["failed"]) == (0, ["softmax"], [])
    assert good["results_dir"] == str(tmp_path / "good") and (tmp_path / "good/junit.xml").exists()
    assert (bad["exit_code"], bad["passed"], bad["failed"]) == (1, ["softmax"], ["matmul"])
    assert typo["exit_code"] == raised["exit_code"] == 2 and '"filter"' in typo["message"]
    parent, *subflows = server.flow_runs("release")
    assert parent["state_type"] == "COMPLETED"
    assert [run["state_type"] for run in subflows] == ["COMPLETED", "FAILED", "FAILED", "FAILED"]
    assert all(run["parent_task_run_id"] for run in subflows)
    assert eventually(lambda: server.task_runs(subflows[0])).keys() == {"run softmax"}


def test_the_command_line_gets_to_its_run_without_importing_prefect():
    modules = "npuflow.cli.run, npuflow.flows.embedded_link, npuflow.flows.local_flow"
    script = f"import sys, {modules}; sys.exit('prefect' in sys.modules)"
    assert subprocess.run([sys.executable, "-P", "-c", script]).returncode == 0
