import json
import re
import signal
import subprocess
from datetime import datetime
from itertools import groupby

import psutil
import pytest
from commands import background, eventually, npuflow, results_of, write_suite
from real_server import behind_proxy, free_port, mock_server, with_patience
from signals import send

from npuflow.server.limits import LIMITS, limit_name

pytestmark = pytest.mark.slow

WAIT = "touch $NPUFLOW_CASE.started; until [ -e go ]; do sleep 0.02; done"


def stored_tasks(server, suite, count):
    """The suite's flow run and its tasks, once the server has stored that many as ended."""

    def ended():
        (flow_run,) = server.flow_runs(suite)
        tasks = server.task_runs(flow_run)
        return sum(bool(task["end_time"]) for task in tasks.values()) >= count and (flow_run, tasks)

    return eventually(ended)


def edges(tasks):
    names = {task["id"]: name for name, task in tasks.items()}
    return {
        (names[upstream["id"]], name)
        for name, task in tasks.items()
        for upstream in task["task_inputs"]["wait_for"]
    }


def test_each_stage_is_a_task_with_its_true_state_times_and_reduced_edges(server, tmp_path):
    cases = [
        {"name": "lib", "build": "true"},
        {"name": "op", "build": "true", "run": "sleep 0.3", "verify": "true", "needs": ["lib"]},
        {
            "name": "app",
            "build": "echo no such header; exit 2",
            "run": "true",
            "needs": ["lib", "op"],
        },
        {"name": "hang", "build": "true", "run": "sleep 99", "timeout": 0.2, "after": ["op"]},
    ]
    done = npuflow(*write_suite(tmp_path / "states", cases), "--cards", "a")

    assert done.returncode == 1, done.stderr
    flow_run, tasks = stored_tasks(server, "states", 7)
    assert flow_run["state_type"] == "FAILED"
    assert "Failed: app, hang" in flow_run["state"]["message"]
    assert {name: task["state_name"] for name, task in tasks.items()} == {
        "build lib": "Completed",
        "build op": "Completed",
        "run op": "Completed",
        "verify op": "Completed",
        "build app": "Failed",
        "build hang": "Completed",
        "run hang": "TimedOut",
    }
    assert edges(tasks) == {
        ("build lib", "build op"),
        ("build op", "run op"),
        ("run op", "verify op"),
        ("verify op", "build app"),
        ("build hang", "run hang"),
        ("verify op", "run hang"),
    }
    step = results_of(tmp_path / "states")["op"]["steps"][1]
    report = json.loads((tmp_path / "states/out/journal.jsonl").read_text().splitlines()[0])
    ended = datetime.fromisoformat(tasks["run op"]["end_time"]) - datetime.fromisoformat(
        report["started_at"]
    )
    assert ended.total_seconds() == pytest.approx(step["start_s"] + step["duration_s"], abs=0.002)
    logs = server.call(
        "POST", "/logs/filter", {"logs": {"task_run_id": {"any_": [tasks["build app"]["id"]]}}}
    )
    assert any(
        "no such header\n" in log["message"] + "\n" and "exit 2" in log["message"] for log in logs
    )


def test_the_limit_is_held_during_a_run_and_free_after_it_and_slots_raise_it(server, tmp_path):
    cases = [{"name": name, "run": WAIT} for name in "ab"]
    for slots in (1, 2):
        folder = tmp_path / f"limit{slots}"
        args = *write_suite(folder, cases), "--cards", "b", "--npu-slots", slots
        with background(*args, env=with_patience(tmp_path)) as runner:
            eventually(lambda: len(list(folder.glob("*.started"))) == slots)  # noqa: B023
            limit = server.limit("b")
            assert (limit["limit"], limit["active_slots"]) == (slots, slots)
            (folder / "go").touch()
            assert runner.wait(90) == 0
        assert server.limit("b")["active_slots"] == 0
        assert server.flow_runs(folder.name)[0]["state_type"] == "COMPLETED"


def test_a_limit_of_0_takes_a_card_out_of_use_and_an_inactive_one_does_not(server, tmp_path):
    folder = tmp_path / "closed"
    wait = "touch $NPUFLOW_CASE.$NPUFLOW_CARD; until [ -e $NPUFLOW_CASE.go ]; do sleep 0.02; done"
    cases = [{"name": "a", "run": wait}, {"name": "b", "run": "touch b.ran", "needs": ["a"]}]
    name = limit_name("host-")
    for card, size in (("y", 0), ("z", 1)):
        server.call("POST", f"{LIMITS}/", {"name": name + card, "limit": size})
    args = *write_suite(folder, cases), "--cards", "y,z"
    with background(*args, env=with_patience(tmp_path)) as runner:
        eventually((folder / "a.z").exists)
        server.call("PATCH", f"{LIMITS}/{name}z", {"limit": 0})
        eventually(lambda: f"{name}z is 0" in server.logs(server.flow_runs("closed")[0]))
        (folder / "a.go").touch()
        eventually(lambda: server.limit("z")["active_slots"] == 0)
        assert not (folder / "b.ran").exists() and runner.poll() is None
        server.call("PATCH", f"{LIMITS}/{name}y", {"active": False})
        assert runner.wait(120) == 0
    assert results_of(folder)["b"]["card"] == "y"
    assert [(server.limit(c)["limit"], server.limit(c)["active_slots"]) for c in "yz"] == [
        (0, 0)
    ] * 2


def test_two_flows_take_turns_on_one_card(server, tmp_path, monkeypatch):
    monkeypatch.setenv("NPUFLOW_TURN_S", "0.5")
    run = "mkdir ../in-use && echo $FLOW >> ../turns && sleep 0.1 && rmdir ../in-use"
    meet = "touch ../$FLOW.up; until [ -e ../one.up -a -e ../two.up ]; do sleep 0.02; done"
    cases = [{"name": "meet", "build": meet}]
    cases += [{"name": f"c{n}", "run": run, "needs": ["meet"]} for n in range(25)]
    one, two = (
        write_suite(tmp_path / flow, cases, defaults={"env": {"FLOW": flow}})
        for flow in ("one", "two")
    )
    with background(*one, "--cards", "c") as first, background(*two, "--cards", "c") as second:
        assert (first.wait(120), second.wait(120)) == (0, 0)
    turns = [flow for flow, _ in groupby((tmp_path / "turns").read_text().split())]
    assert len(turns) >= 4
    assert server.limit("c")["active_slots"] == 0


def test_cancel_in_prefect_stops_a_run_from_the_command_line(server, tmp_path):
    folder = tmp_path / "cancelled"
    with background(*write_suite(folder, [{"name": "a", "run": WAIT}]), "--cards", "d") as runner:
        eventually((folder / "a.started").exists)
        (flow_run,) = server.flow_runs("cancelled")
        server.call(
            "POST", f"/flow_runs/{flow_run['id']}/set_state", {"state": {"type": "CANCELLING"}}
        )
        assert runner.wait(90) == 143
    flow_run, tasks = stored_tasks(server, "cancelled", 1)
    assert (flow_run["state_type"], tasks["run a"]["state_type"]) == ("CANCELLED", "CANCELLED")
    assert results_of(folder)["a"]["outcome"] == "not_run"
    assert flow_run["state"]["message"].endswith(f"Results: {folder / 'out'}")
    assert server.limit("d")["active_slots"] == 0


def test_a_queued_run_leaves_the_results_alone_until_the_flow_has_read_them(server, tmp_path):
    folder = tmp_path / "queued"
    args = write_suite(folder, [{"name": "a", "build": WAIT}])
    with background(*args) as first:
        eventually((folder / "a.started").exists)
        children = psutil.Process(first.pid).children()
        (flow,) = (child for child in children if "npuflow.flows.local_flow" in child.cmdline())
        send(flow, signal.SIGSTOP)
        try:
            (folder / "go").touch()
            eventually((folder / "out" / "report.json").exists)
            with background(*args, "--no-prefect", stderr=subprocess.STDOUT) as second:
                assert any(str(folder / "out") in line and "ait" in line for line in second.stdout)
                send(flow, signal.SIGCONT)
                assert (first.wait(90), second.wait(90)) == (0, 0)
        finally:
            send(flow, signal.SIGCONT)
    flow_run, tasks = stored_tasks(server, "queued", 1)
    assert (flow_run["state_type"], tasks["build a"]["state_type"]) == ("COMPLETED", "COMPLETED")


def test_a_batch_names_its_failures_and_changes_no_verdict(server, tmp_path):
    names = [f"c{n:03}" for n in range(150)]
    cases = [{"name": name, "build": "true", "run": "test $NPUFLOW_CASE != c070"} for name in names]
    cases[90]["needs"], cases[91]["batch"] = ["c070"], False
    folder = tmp_path / "batched"
    args = *write_suite(folder, cases), "--cards", "e", "--schedule-report", tmp_path / "t.tsv"
    rows = "".join(f"{name}\t0.005\t0.005\t0\n" for name in names)
    (tmp_path / "t.tsv").write_text(f"example\tbuild_s\trun_s\tverify_s\n{rows}")

    verdicts = []
    for flags in (["--no-prefect", "--batch", "off"], []):
        assert npuflow(*args, *flags).returncode == 1
        verdicts.append({name: result["outcome"] for name, result in results_of(folder).items()})
    assert verdicts[0] == verdicts[1]
    assert list(verdicts[1].values()).count("passed") == 148

    def all_ended():
        tasks = server.task_runs(server.flow_runs("batched")[0])
        failed = [task for task in tasks.values() if task["state_type"] == "FAILED"]
        return (
            failed
            and "run c091" in tasks
            and all(t["end_time"] for t in tasks.values())
            and (tasks, failed)
        )

    tasks, (failed,) = eventually(all_ended)
    assert len(tasks) < 100
    assert "batch" in failed["tags"] and failed["state"]["message"] == "c070: exit 1"
    assert re.fullmatch(r"\w+ c070: 1 of \d+ failed", failed["name"])
    assert {task["state_type"] for task in tasks.values()} == {"COMPLETED", "FAILED"}


def test_a_run_behind_a_proxy_pauses_and_stops_when_its_flow_run_is_deleted(server, tmp_path):
    """The folder also holds a project's files and a profile, which Prefect would fail on."""
    folder = tmp_path / "deleted"
    cases = [
        {"name": "a", "run": f"echo $http_proxy,$no_proxy > proxy; {WAIT}"},
        {"name": "b", "run": "touch b.started; sleep 600", "needs": ["a"], "timeout": 600},
    ]
    args = write_suite(folder, cases)
    (folder / "pyproject.toml").write_text("[project\n")
    (folder / ".env").write_bytes(b"NAME=\xff\n")
    (folder / "profiles.toml").write_bytes(b"# caf\xe9\n")
    home = {"PREFECT_HOME": str(folder)}
    with (
        mock_server() as (proxy, proxied),
        background(*args, "--cards", "f", env=behind_proxy(proxy) | home, cwd=folder) as runner,
    ):
        eventually((folder / "a.started").exists)
        (flow_run,) = server.flow_runs("deleted")
        path = f"/flow_runs/{flow_run['id']}"
        server.call("POST", f"{path}/set_state", {"state": {"type": "PAUSED"}})
        eventually(lambda: "Paused" in server.logs(flow_run))
        (folder / "go").touch()
        stored_tasks(server, "deleted", 1)
        eventually(lambda: server.limit("f")["active_slots"] == 0)
        assert not (folder / "b.started").exists()

        server.call("POST", f"{path}/resume")
        eventually((folder / "b.started").exists)
        server.call("DELETE", path)
        assert "failed" not in runner.communicate()[1] and runner.returncode == 143
    assert server.limit("f")["active_slots"] == 0
    assert proxied == [] and (folder / "proxy").read_text() == f"{proxy},\n"


def test_a_configured_server_that_is_down_is_named_and_nothing_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", url := f"http://127.0.0.1:{free_port()}/api")
    done = npuflow(*write_suite(tmp_path, [{"name": "a", "build": "touch built"}]))
    assert done.returncode == 3
    assert f"{url} does not answer" in done.stdout and "--no-prefect" in done.stdout
    assert not (tmp_path / "built").exists()
