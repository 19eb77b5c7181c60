"""A Prefect server that goes away, or that was never there."""

import shutil
import signal
import sqlite3
from contextlib import ExitStack, closing, contextmanager

import pytest
from bad_nights import case, finish, names_run, outcomes, report_of, until
from commands import background, eventually, npuflow, write_suite
from process_marks import planted
from signals import send

pytestmark = pytest.mark.slow

ALONE = "mkdir ../on$NPUFLOW_CARD && sleep 0.02 && rmdir ../on$NPUFLOW_CARD"

# The flow's process imports Prefect only once there is a file "go". It then notes its first call.
SLOW_IMPORT = """
import pathlib, sys, threading, time
folder, imported = pathlib.Path(__file__).parent, []
def hook(event, args):
    if event == "import" and args[0] == "npuflow.flows.command_flow":
        while not (folder / "go").exists():
            time.sleep(0.02)
        imported.append(threading.get_ident())
    elif event == "socket.connect" and threading.get_ident() in imported:
        (folder / "called").touch()
sys.addaudithook(hook)
"""


def test_cards_stay_busy_through_an_outage_and_no_slot_stays_stranded(tmp_path, server):
    """Four runs hold a card each as the server dies. They end during, after, and by kill -9.

    The one that is "importing" ends after it too, but its flow has yet to start."""
    cards = {name: f"outage-{name}" for name in ("during", "after", "importing", "killed")}
    args = {}
    for name, card in cards.items():
        cases = [case("gate", until("go")), *(case(f"c{n}", ALONE, needs="gate") for n in range(9))]
        cases.append(case("last", until("end"), needs=[each["name"] for each in cases]))
        args[name] = (*write_suite(tmp_path / name, cases), "--cards", card)
    environs = {"importing": planted(tmp_path / "importing", SLOW_IMPORT)}

    def taken(name):
        return (server.limit(cards[name]) or {}).get("active_slots")

    with ExitStack() as stack:
        runs = {}
        for name in cards:  # one at a time, or their first writes would collide on a slow machine
            runs[name] = stack.enter_context(background(*args[name], env=environs.get(name)))
            eventually(lambda name=name: taken(name) and names_run(tmp_path / name))
        eventually(lambda: server.task_runs(server.flow_runs("after")[0]))
        server.stop()
        try:
            send(runs["killed"], signal.SIGKILL)
            for path in (*(f"{name}/go" for name in cards), "during/end", "killed/end"):
                (tmp_path / path).touch()
            assert runs["during"].wait() == 0
            eventually(lambda: "last" in names_run(tmp_path / "after"))
            eventually((tmp_path / "importing" / "called").exists)
        finally:
            server.start()
        # A new server stalls after its first health check, and an ended run gives up on a stall.
        eventually(lambda: server.task_runs(server.flow_runs("importing")[0]), timeout=300)
        for name in ("after", "importing"):
            (tmp_path / name / "end").touch()
            output = "".join(runs[name].communicate())
            assert runs[name].returncode == 0 and taken(name) == 0, output
            assert server.flow_runs(name)[0]["state_type"] == "COMPLETED", output
    eventually(lambda: "last" in str(server.task_runs(server.flow_runs("importing")[0])))

    # The server has kept the count of the two that left while it was down; the next run fixes it.
    assert taken("during") == taken("killed") == 1
    both = f"{cards['during']},{cards['killed']}"
    meet = f"touch $NPUFLOW_CARD; {until(cards['during'])}; {until(cards['killed'])}"
    next_run = write_suite(tmp_path / "next", [case("a", meet), case("b", meet)])
    finish(*next_run, "--cards", both, exit_code=0)
    assert taken("during") == taken("killed") == 0
    assert not any("full" in notice for notice in report_of(tmp_path / "next")["notices"])
    for name in ("during", "after", "importing"):
        assert list(outcomes(tmp_path / name).values()) == ["passed"] * 11


def test_a_flow_that_cannot_start_returns_its_slot_and_gives_its_flow_run_the_verdict(
    tmp_path, server, monkeypatch
):
    monkeypatch.setenv("PREFECT_CLIENT_MAX_RETRIES", "many")  # Prefect's import fails on this
    suite = write_suite(tmp_path / "no-engine", [case("only", until("end"))])
    with background(*suite, "--cards", "no-engine", "--wait-for-prefect") as run:
        eventually(lambda: names_run(tmp_path / "no-engine"))
        (tmp_path / "no-engine" / "end").touch()
        output = "".join(run.communicate())
    assert run.returncode == 0 and outcomes(tmp_path / "no-engine") == {"only": "passed"}
    assert "max_retries" in output
    assert server.limit("no-engine")["active_slots"] == 0
    (flow_run,) = server.flow_runs("no-engine")
    assert flow_run["state_type"] == "COMPLETED"


def test_the_command_does_not_wait_for_prefects_import_and_its_results_may_then_go(
    tmp_path, server, monkeypatch
):
    monkeypatch.delenv("CI", raising=False)
    folder = tmp_path / "unwaited"
    suite = write_suite(folder, [case("bad", "echo wrong answer; false")])
    assert npuflow(*suite, "--cards", "u", env=planted(folder, SLOW_IMPORT)).returncode == 1
    (flow_run,) = server.flow_runs("unwaited")
    assert (flow_run["name"], flow_run["state_type"]) == ("unwaited command line", "FAILED")
    summary = {"artifacts": {"key": {"any_": ["npuflow-unwaited-summary"]}}}
    assert server.call("POST", "/artifacts/count", summary) == 1
    assert server.limit("u")["active_slots"] == 0 and not server.task_runs(flow_run)

    shutil.rmtree(folder / "out")
    (folder / "go").touch()
    eventually(lambda: "\nwrong answer" in server.logs(flow_run), timeout=300)
    eventually(lambda: server.task_runs(flow_run).get("run bad", {}).get("state_type") == "FAILED")
    states = server.call("GET", f"/flow_run_states/?flow_run_id={flow_run['id']}")
    assert [state["type"] for state in states] == ["RUNNING", "FAILED"]


@contextmanager
def failing_writes(server, limit):
    """The server answers 500 to each change of this limit, and serves all else."""
    with closing(sqlite3.connect(server.home / "prefect.db", timeout=60)) as database:
        database.execute(
            f"CREATE TRIGGER failing BEFORE UPDATE ON concurrency_limit_v2 "
            f"WHEN old.name = '{limit['name']}' BEGIN SELECT json('not json'); END"
        )
        try:
            yield
        finally:
            database.execute("DROP TRIGGER failing")


def test_a_flow_outstays_a_server_that_is_slow_to_take_its_slot_back(tmp_path, server):
    suite = write_suite(tmp_path / "slow-return", [case("only", until("end"))])
    last_artifact = {"artifacts": {"key": {"any_": ["npuflow-slow-return-summary"]}}}
    with background(*suite, "--cards", "slow-return") as run:
        eventually(lambda: (server.limit("slow-return") or {}).get("active_slots"))
        with failing_writes(server, server.limit("slow-return")):
            (tmp_path / "slow-return" / "end").touch()
            eventually(lambda: server.call("POST", "/artifacts/count", last_artifact))
            assert server.limit("slow-return")["active_slots"] == 1
        assert run.wait() == 0
    assert server.limit("slow-return")["active_slots"] == 0
