import json
import os
import pty
import shlex
import signal
import subprocess
from contextlib import suppress
from itertools import pairwise
from xml.etree import ElementTree

import psutil
import pytest
from commands import NPUFLOW, background, eventually, npuflow, results_of, write_suite
from signals import send

pytestmark = pytest.mark.slow


def run(folder, cases, *flags, **keys):
    return npuflow(*write_suite(folder, cases, **keys), "--no-prefect", *flags)


def test_one_case_and_one_job_are_counted_in_the_singular(tmp_path):
    flags = ("--jobs", "1", "--cards", "0")
    cases = [{"name": "only", "run": "true"}]
    assert ": 1 case on host card 0, 1 job\n" in run(tmp_path, cases, *flags).stdout
    assert "Resuming after 1 finished case\n" in run(tmp_path, cases, "--resume").stdout


def test_every_case_gets_one_result_and_a_failure_comes_with_its_log_and_a_way_to_repeat_it(
    tmp_path,
):
    cases = [
        {"name": "good", "build": "true", "run": "true", "verify": "true"},
        {
            "name": "bad [x]",
            "run": "echo '[red]off by 3[/red]'; exit 7",
            "verify": "touch verified",
        },
        {"name": "dependent", "run": "true", "needs": ["bad [x]"]},
        {"name": "follower", "run": "true", "after": ["bad [x]"]},
    ]
    done = run(tmp_path, cases)

    assert (done.returncode, done.stderr) == (1, "")
    results = results_of(tmp_path)
    assert {name: result["outcome"] for name, result in results.items()} == {
        "good": "passed",
        "bad [x]": "failed",
        "dependent": "blocked",
        "follower": "passed",
    }
    assert results["dependent"]["reason"] == "prerequisite failed: bad [x]"
    assert not (tmp_path / "verified").exists()
    assert len(ElementTree.parse(tmp_path / "out" / "junit.xml").findall(".//failure")) == 1
    assert "| [red]off by 3[/red]" in done.stdout
    assert results["bad [x]"]["log_file"] in done.stdout
    assert done.stdout.endswith("2 passed, 1 failed, 1 skipped\n")

    repeat = shlex.split(done.stdout.partition("repeat: ")[2].splitlines()[0])
    again = npuflow(*repeat[1:], cwd=tmp_path)
    assert again.stdout.endswith("0 passed, 1 failed, 0 skipped\n")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--jobs x", '--jobs x: give a whole number from 1 to 4096, or "auto"\n'),
        ("--npu-slots 0", '--npu-slots 0: give a whole number from 1 to 64, or "auto"\n'),
    ],
)
def test_a_bad_value_is_named_with_its_flag(tmp_path, flags, message):
    done = run(tmp_path, [{"name": "a", "run": "true"}], *flags.split())
    assert (done.returncode, done.stderr) == (2, message)


def test_a_users_own_tasks_and_flows_modules_are_never_imported(server, tmp_path):
    (tmp_path / "flows").mkdir()
    for name in ("tasks.py", "flows/__init__.py", "server.py", "json.py"):
        (tmp_path / name).write_text("raise SystemExit('the wrong module')")
    assert (
        npuflow(*write_suite(tmp_path, [{"name": "a", "run": "true"}]), cwd=tmp_path).returncode
        == 0
    )


def test_stages_get_their_case_their_own_folder_and_only_the_run_gets_a_card(tmp_path):
    (tmp_path / "env.sh").write_text("export TOOLKIT=sourced")
    say = 'echo "$NPUFLOW_CASE $dtype $TOOLKIT ${NPUFLOW_CARD:-none}" $(ls $NPUFLOW_WORK_DIR) >>log'
    entry = {"name": "k", "matrix": {"dtype": ["f16", "f32"]}, "run": say, "verify": say}
    entry["build"] = 'touch "$NPUFLOW_WORK_DIR/$dtype.o"'
    assert run(tmp_path, [entry], "--cards", "5", env_script="env.sh").returncode == 0
    assert sorted((tmp_path / "log").read_text().splitlines()) == [
        f"k[dtype={dtype}] {dtype} sourced {card} {dtype}.o"
        for dtype in ("f16", "f32")
        for card in ("5", "none")
    ]


def test_without_prefect_the_first_case_starts_before_any_slow_import(tmp_path):
    cases = [{"name": "lib", "build": "true"}, {"name": "a", "run": "true", "needs": ["lib"]}]
    args = *write_suite(tmp_path, cases), "--no-prefect"
    done = npuflow(*args, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "npuflow.runner.execution.pipeline" in imported
    assert not imported & {"prefect", "networkx", "httpx"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_all_that_was_spawned_and_the_reports_are_still_written(tmp_path, number):
    hang = "setsid sh -c 'trap \"\" TERM; echo $$ > $NPUFLOW_CASE.pid; sleep 300' & sleep 300"
    cases = [
        {"name": "quick", "build": "true"},
        {"name": "b", "build": hang, "needs": ["quick"]},
        {"name": "r", "run": hang},
    ]
    with background(*write_suite(tmp_path, cases), "--no-prefect") as runner:
        files = [tmp_path / f"{name}.pid" for name in "br"]
        eventually(lambda: all(file.exists() and file.read_text() for file in files))
        spawned = psutil.Process(runner.pid).children(recursive=True)
        send(runner, number)
        assert runner.wait(60) == 128 + number
    assert {int(file.read_text()) for file in files} <= {process.pid for process in spawned}
    assert [process for process in spawned if process.is_running()] == []
    outcomes = {name: result["outcome"] for name, result in results_of(tmp_path).items()}
    assert outcomes == {"quick": "passed", "b": "not_run", "r": "not_run"}


def test_slots_let_that_many_runs_share_a_card(tmp_path):
    meet = "touch $NPUFLOW_CASE.here; until [ -e a.here -a -e b.here ]; do sleep 0.02; done"
    cases = [{"name": name, "run": meet, "timeout": 60} for name in "ab"]
    assert run(tmp_path, cases, "--cards", "0", "--npu-slots", "2").returncode == 0


def test_a_second_run_in_a_folder_waits_and_says_so(tmp_path):
    hold = "echo start >> order; until [ -e go ]; do sleep 0.02; done; echo end >> order"
    verb, folder, *_ = write_suite(tmp_path, [{"name": "a", "build": hold}])
    with background(verb, folder, "--no-prefect", cwd=tmp_path) as first:
        eventually((tmp_path / "order").exists)
        with background(verb, folder, "--no-prefect", cwd=tmp_path) as second:
            assert f"Waiting for {tmp_path}" in second.stderr.readline()
            (tmp_path / "go").touch()
            assert (first.wait(60), second.wait(60)) == (0, 0)
    assert (tmp_path / "order").read_text().split() == ["start", "end"] * 2
    assert len(list(tmp_path.glob("npuflow-results/*/report.json"))) == 2


def test_a_used_results_folder_keeps_the_earlier_run_apart(tmp_path):
    run(tmp_path, [{"name": "a", "build": 'touch "$NPUFLOW_WORK_DIR/built"'}])
    stale = run(tmp_path, [{"name": "a", "verify": 'test -e "$NPUFLOW_WORK_DIR/built"'}])
    assert stale.returncode == 1
    assert json.loads((tmp_path / "out/previous/report.json").read_text())["summary"]["PASS"] == 1


def test_the_memory_that_builds_took_holds_them_apart_in_the_next_run(tmp_path):
    hog = "python3 -c 'block = bytearray(b\"x\") * 120_000_000'"
    cases = [{"name": name, "build": hog} for name in "abc"]
    run(tmp_path, cases, "--jobs", "3")
    assert run(tmp_path, cases, "--jobs", "3", "--memory", "200MB").returncode == 0
    steps = sorted(
        (r["steps"][0]["start_s"], r["steps"][0]["duration_s"])
        for r in results_of(tmp_path).values()
    )
    assert all(start + took <= later for (start, took), (later, _) in pairwise(steps))
    events = map(json.loads, (tmp_path / "out" / "journal.jsonl").read_text().splitlines())
    spills = [event for event in events if event["event"] == "spilled"]
    assert len(spills) == 2
    assert all(
        120e6 < spill[key] < 200e6 for spill in spills for key in ("asked_bytes", "in_use_bytes")
    )


def test_a_notice_is_said_once_and_kept_in_the_report(tmp_path):
    cases = [{"name": "lib", "build": "true"}, {"name": "a", "run": "true", "needs": ["lib"]}]
    done = run(tmp_path, cases, "--exact-filter", "a")
    (notice,) = done.stderr.splitlines()
    assert "lib" in notice and "note:" not in done.stdout
    assert notice.removeprefix("note: ") in str(
        json.loads((tmp_path / "out/report.json").read_text())
    )


def test_a_run_is_not_resumed_under_other_fatal_markers(tmp_path):
    cases = [{"name": "a", "run": "true"}]
    run(tmp_path, cases)
    done = run(tmp_path, cases, "--resume", fatal_markers=["EE1003"])
    assert done.returncode == 2 and "has changed" in done.stderr


def test_signals_that_keep_coming_do_not_cost_the_reports(tmp_path):
    cases = [{"name": "a", "run": "touch started; sleep 300"}]
    with background(*write_suite(tmp_path, cases), "--no-prefect") as runner:
        eventually((tmp_path / "started").exists)
        eventually(lambda: (send(runner, signal.SIGTERM), runner.poll())[1] is not None)
    assert (tmp_path / "out" / "report.html").exists()


def test_a_failed_prepare_is_red_and_runs_no_case(tmp_path):
    done = run(tmp_path, [{"name": "a", "run": "touch ran"}], prepare=["sleep 0.1", "exit 4"])
    assert done.returncode == 1 and "prepare failed with exit 4" in done.stdout
    assert not (tmp_path / "ran").exists()
    assert results_of(tmp_path)["a"]["outcome"] == "not_run"
    start = json.loads((tmp_path / "out" / "journal.jsonl").read_text().splitlines()[0])
    assert start["setup_s"] > start["prepare_s"] >= 0.1


def test_a_terminal_shows_what_each_card_is_doing(tmp_path):
    cases = [{"name": "[b]slow", "run": "until [ -e go ]; do sleep 0.02; done"}]
    ours, theirs = pty.openpty()
    args = *write_suite(tmp_path, cases), "--no-prefect", "--cards", "3"
    with background(*args, stdout=theirs, env=os.environ | {"TERM": "xterm"}) as runner:
        os.close(theirs)
        screen = b""
        with suppress(OSError):
            while b"[b]slow" not in screen or b"0/1 done" not in screen:
                screen += os.read(ours, 4096)
        (tmp_path / "go").touch()
        assert runner.wait(60) == 0
    os.close(ours)
    assert b"card 3" in screen and b"[b]slow" in screen


def test_a_reader_that_goes_away_changes_no_verdict(tmp_path):
    args = *write_suite(tmp_path, [{"name": "a", "run": "sleep 0.5"}]), "--no-prefect"
    pipeline = f"set -o pipefail; {shlex.join(map(str, (NPUFLOW, *args)))} | true"
    done = subprocess.run(["bash", "-c", pipeline], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_git_ignores_the_default_results_folder(tmp_path):
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    verb, folder, *_ = write_suite(tmp_path, [{"name": "a", "build": "true"}])
    npuflow(verb, folder, "--no-prefect", cwd=tmp_path)
    assert list(tmp_path.glob("npuflow-results/*/report.json"))
    status = subprocess.check_output(["git", "status", "--short"], cwd=tmp_path, text=True)
    assert status == "?? npuflow.yaml\n"
