"""Runs with no configured server: a background recorder stores them in the embedded one."""

import os
import shutil
import sqlite3
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path

import psutil
import pytest
from bad_nights import finish, until
from commands import background, eventually, write_suite
from process_marks import is_alive
from real_server import behind_proxy, mock_server

from npuflow.flows.recorder_link import start_recorder

pytestmark = pytest.mark.slow

TAKEN = "select count(*) from concurrency_limit_v2 where active_slots"


def folder():
    return Path(os.environ["NPUFLOW_HOME"], "prefect")


def rows(query):
    try:
        with closing(sqlite3.connect(f"file:{folder()}/prefect.db?mode=ro", uri=True)) as database:
            return database.execute(query).fetchall()
    except sqlite3.OperationalError:  # it is still being made
        return []


def task_states(suite):
    return dict(
        rows(
            "select t.state_type, count(*) from task_run t join flow_run f on f.id = flow_run_id "
            f"where f.name like '{suite} %' group by 1"
        )
    )


def processes(module):
    """Those that serve this test's home."""
    return [
        process
        for process in psutil.process_iter(["cmdline", "environ"])
        if f"npuflow.{module}" in (process.info["cmdline"] or ())
        and (process.info["environ"] or {}).get("PREFECT_HOME") == str(folder())
    ]


def test_the_next_run_completes_the_record_of_a_recorder_that_was_killed(tmp_path):
    cut = write_suite(
        tmp_path / "cut",
        [
            {"name": "gate", "build": "true", "run": until("go"), "timeout": 600},
            {"name": "bad", "run": "echo wrong answer; false", "needs": ["gate"]},
        ],
    )
    meanwhile = write_suite(tmp_path / "meanwhile", [{"name": "a", "run": "true"}])
    many = [
        {"name": f"c{n}", "build": "true", "run": "true", "verify": f"test {n} != 7"}
        for n in range(40)
    ]
    start_recorder(in_background=False)  # or a busy host would leave it no time
    (recorder,) = processes("flows.recorder")
    try:
        with background(*cut, "--cards", "0") as run:
            eventually(lambda: rows(TAKEN) == [(1,)] and task_states("cut"), timeout=400)
            recorder.suspend()
            (tmp_path / "cut" / "go").touch()
            assert (run.communicate()[1], run.returncode) == ("", 1)
        ended_at = datetime.now(UTC).replace(tzinfo=None)
        finish(*meanwhile, "--cards", "1", exit_code=0)
        assert processes("flows.recorder") == [recorder] and len(processes("server.process")) == 1
    finally:
        recorder.kill()
    shutil.rmtree(tmp_path / "cut" / "out")
    eventually(lambda: not processes("server.process"))

    with mock_server() as (proxy, proxied):
        flags = ("--batch", "off", "--cards", "2", "--wait-for-prefect")
        args = write_suite(tmp_path / "next", many)
        environ = behind_proxy(proxy) | {"SSL_CERT_FILE": str(tmp_path / "removed.pem")}
        done = finish(*args, *flags, exit_code=1, env=environ, timeout=400)
        assert done.stderr == "" and task_states("next") == {"COMPLETED": 119, "FAILED": 1}
        eventually(lambda: not processes("flows.recorder") and not processes("server.process"))
    assert proxied == []

    assert task_states("cut") == {"COMPLETED": 2, "FAILED": 1}
    assert task_states("meanwhile") == {"COMPLETED": 1}
    flow_runs = rows("select state_type, end_time from flow_run order by start_time")
    assert [state for state, _ in flow_runs] == ["FAILED", "COMPLETED", "FAILED"]
    assert datetime.fromisoformat(flow_runs[0][1]) < ended_at
    assert rows("select count(*) from log where message like '%\nwrong answer%'") == [(1,)]
    assert sorted(key for (key,) in rows("select key from artifact where key like '%-cut-%'")) == [
        f"npuflow-cut-{name}" for name in ("failures", "progress", "summary", "timeline")
    ]
    assert rows(TAKEN) == [(0,)] and not list(folder().glob("pending/*"))


def test_a_recorder_yields_the_cpu_and_goes_when_its_home_does(tmp_path):
    finish(*write_suite(tmp_path, [{"name": "a", "run": "true"}]), exit_code=0)
    (recorder,) = processes("flows.recorder")
    assert recorder.nice() == 19
    held = [str(path.readlink()) for path in Path(f"/proc/{recorder.pid}/fd").glob("[012]")]
    assert set(held) == {os.devnull, str(folder() / "recorder.log")}
    with suppress(OSError, psutil.Error):  # a busy host would leave it no time to notice
        Path(f"/proc/{recorder.pid}/autogroup").write_text("0")
        recorder.nice(0)
    shutil.rmtree(folder(), ignore_errors=True)
    eventually(lambda: not is_alive(recorder.pid), timeout=400)
