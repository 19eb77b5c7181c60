"""Runs with no configured server: their flows store them in the embedded one, in the background."""

import fcntl
import json
import os
import re
import shutil
import signal
import sqlite3
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime
from pathlib import Path

import psutil
import pytest
from bad_nights import finish, until
from commands import background, eventually, write_suite
from process_marks import is_alive
from real_server import behind_proxy, mock_server, seed_database
from signals import send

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


def leave_pending(suite, results):
    """As bda8325 left a run whose recorder was killed."""
    pending = folder() / "pending" / "1700000000.000000-key"
    shutil.copytree(results, pending / "copy")
    journal = pending / "copy" / "journal.jsonl"
    journal.write_text(re.sub('"suite":"\\w+"', f'"suite":"{suite}"', journal.read_text()))
    (pending / "results").symlink_to("copy")
    (pending / "running").touch()
    said = {
        "version": 1,
        "begin": ["key", suite, "/suite", 1700000000.0],
        "journal": ["/results", 0],
        "head": journal.read_bytes()[:200].hex(),
        "end": [0, ""],
        "ended_at": 1700000001.0,
    }
    (pending / "run.json").write_text(json.dumps(said))


def test_every_run_is_recorded_once_whatever_becomes_of_its_flow_and_its_results(tmp_path):
    """With --wait-for-prefect a flow keeps its priority, so a busy host still gives it time."""
    seed_database(folder())
    gate = {"name": "gate", "build": "true", "run": until("go"), "timeout": 600}
    bad = {"name": "bad", "run": "echo wrong answer; false", "needs": ["gate"]}
    many = [
        {"name": f"c{n}", "build": "true", "run": "true", "verify": f"test {n} != 7"}
        for n in range(40)
    ]

    def started(name, cases, *flags, **options):
        args = write_suite(tmp_path / name, cases)
        return stack.enter_context(background(*args, "--cards", name, *flags, **options))

    with ExitStack() as stack:
        proxy, proxied = stack.enter_context(mock_server())
        environ = behind_proxy(proxy) | {"SSL_CERT_FILE": str(tmp_path / "removed.pem")}
        long = started("long", [gate], "--wait-for-prefect", env=environ)
        eventually(lambda: rows(TAKEN) == [(1,)] and task_states("long"), timeout=400)
        (first,) = processes("flows.local_flow")

        cut = started("cut", [gate, bad], "--wait-for-prefect")
        eventually(lambda: rows(TAKEN) == [(2,)] and task_states("cut"), timeout=400)
        (second,) = set(processes("flows.local_flow")) - {first}
        send(second, signal.SIGKILL)
        eventually(lambda: not is_alive(second.pid))
        (tmp_path / "cut" / "go").touch()
        assert (cut.communicate()[1], cut.returncode) == ("", 1)

        with (folder() / "recorder.lock").open("a") as backlog:
            fcntl.flock(backlog, fcntl.LOCK_EX)
            together = [started(name, [{"name": "a", "run": "true"}]) for name in ("one", "two")]
            assert [(*run.communicate()[1:], run.returncode) for run in together] == [("", 0)] * 2
            ended_at = datetime.now(UTC).replace(tzinfo=None)
            leave_pending("old", tmp_path / "one" / "out")
            for name in ("one", "two"):
                shutil.rmtree(tmp_path / name / "out")
        for process in processes("flows.local_flow"):
            hurry(process)

        last = started("last", many, "--batch", "off", "--wait-for-prefect")
        assert (last.communicate()[1], last.returncode) == ("", 1)
        assert task_states("last") == {"COMPLETED": 119, "FAILED": 1}
        assert len(processes("server.process")) == 1
        (tmp_path / "long" / "go").touch()
        assert (long.communicate()[1], long.returncode) == ("", 0)
    eventually(lambda: not processes("flows.local_flow") and not processes("server.process"), 400)
    assert proxied == []

    assert task_states("cut") == {"COMPLETED": 2, "FAILED": 1}
    assert [task_states(name) for name in ("old", "one", "two")] == [{"COMPLETED": 1}] * 3
    flow_runs = rows("select name, state_type, end_time from flow_run")
    assert sorted((name.split()[0], state) for name, state, _ in flow_runs) == [
        ("cut", "FAILED"),
        ("last", "FAILED"),
        *((name, "COMPLETED") for name in ("long", "old", "one", "two")),
    ]
    ends = {name.split()[0]: datetime.fromisoformat(end) for name, _, end in flow_runs}
    assert ends["one"] < ended_at and ends["old"].year == 2023
    assert rows("select count(*) from log where message like '%\nwrong answer%'") == [(1,)]
    assert sorted(key for (key,) in rows("select key from artifact where key like '%-cut-%'")) == [
        f"npuflow-cut-{name}" for name in ("progress", "summary", "timeline")
    ]
    assert rows(TAKEN) == [(0,)] and not list(folder().glob("pending/*"))


def hurry(process):
    """A busy host would leave a process of the lowest priority no time."""
    with suppress(OSError, psutil.Error):
        Path(f"/proc/{process.pid}/autogroup").write_text("0")
        process.nice(0)


def test_a_flow_yields_the_cpu_and_goes_when_its_home_does(tmp_path):
    finish(*write_suite(tmp_path, [{"name": "a", "run": "true"}]), exit_code=0)
    (flow,) = processes("flows.local_flow")
    assert flow.nice() == 19
    held = [str(path.readlink()) for path in Path(f"/proc/{flow.pid}/fd").glob("[012]")]
    assert set(held) == {os.devnull, str(folder() / "flow.log")}
    hurry(flow)
    shutil.rmtree(folder(), ignore_errors=True)
    eventually(lambda: not is_alive(flow.pid), timeout=400)
