import os
import re
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from process_marks import is_alive, pid_in
from signals import send, shell_kill

from npuflow.processes import signals
from npuflow.processes.descendants import descendant, read_process
from npuflow.processes.signals import send_signal

ROOT = Path(__file__).parents[2]
# A shell may signal itself, and `kill -0` only asks whether a process is there.
RAW_SIGNAL = re.compile(
    r"\.(kill|killpg|terminate|send_signal|pidfd_send_signal)\(|import .*\bkill(pg)?\b"
    r"|\b(pkill|killall)\b|(?<![\w`.])kill (?!-0 )(-\w+ |-- )*(?!\$\$)[\"']?([${`]|-?[01]\b(?! ))"
)


@pytest.fixture
def sent(monkeypatch):
    """What would have been sent. A guard that is broken must not reach a real process."""
    calls = []
    monkeypatch.setattr(os, "kill", lambda *call: calls.append(call))
    return calls


@pytest.fixture
def child():
    """It ends when its input is closed."""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        yield process


def test_a_child_is_reached_until_it_has_been_waited_for(child):
    assert send_signal(child, signal.SIGTERM) and child.wait() == -signal.SIGTERM
    assert not send_signal(child, signal.SIGTERM)


def test_a_pid_that_another_process_now_has_is_refused(child, sent):
    earlier = descendant(child.pid)._replace(started=b"1")
    assert not send_signal(earlier, signal.SIGKILL)
    assert not send_signal(SimpleNamespace(pid=child.pid, returncode=0), signal.SIGKILL)
    assert not sent


def test_what_is_not_below_us_is_no_target(sent):
    assert [descendant(pid) for pid in (os.getppid(), 0, -1)] == [None] * 3
    assert not send_signal(SimpleNamespace(pid=os.getppid(), returncode=None), signal.SIGKILL)
    assert not sent


@pytest.mark.parametrize("id", [1, 0, -1])
@pytest.mark.parametrize("group", [False, True])
def test_an_id_below_2_is_refused(child, sent, monkeypatch, id, group):
    process = read_process(child.pid)._replace(pid=id, group=id, session=child.pid)
    monkeypatch.setattr(signals, "read_process", lambda pid: process)
    assert not send_signal(process, signal.SIGKILL, group=group) and not sent


def test_a_group_that_others_may_be_in_is_refused(child, sent):
    assert not send_signal(child, signal.SIGKILL, group=True) and not sent


def test_a_group_is_reached_whole_after_its_leader_has_exited(tmp_path):
    shell = "sleep 300 & echo $! > pid"
    pipes = {"stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(shell, shell=True, cwd=tmp_path, **pipes) as leader:
        os.waitid(os.P_PID, leader.pid, os.WEXITED | os.WNOWAIT)
        assert is_alive(pid_in(tmp_path / "pid"))
        assert send_signal(leader, signal.SIGKILL, group=True)
        assert leader.stdout.read() == b""  # which ends only when the sleep has gone


def test_a_test_reaches_its_own_processes_by_pid_and_no_others(child):
    unmarked = ["prlimit", "--locks=9", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(unmarked, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as stranger:
        stranger.stdout.readline()
        assert not send(stranger.pid, signal.SIGKILL)
        assert subprocess.run(shell_kill("KILL", stranger.pid), shell=True).returncode == 1
    assert stranger.returncode == 0
    subprocess.run(shell_kill("TERM", child.pid), shell=True, check=True)
    assert child.wait() == -signal.SIGTERM


@pytest.mark.parametrize(
    ("line", "is_raw"),
    [
        ("os.killpg(group, 9)", True),
        ("process.terminate()", True),
        ("from os import getpid, kill", True),
        ("kill -TERM $PPID", True),
        ("kill -9 -1", True),
        ("kill 0", True),
        ('f"kill {pid}"', True),
        ("kill -SEGV $$", False),
        ("kill -0 $(cat pid)", False),
        ("send_signal(child, 15)", False),
    ],
)
def test_the_search_for_raw_signals_knows_each_kind(line, is_raw):
    assert bool(RAW_SIGNAL.search(line)) == is_raw


def test_only_one_function_sends_signals():
    folders = [path for path in ROOT.glob("[a-z]*/") if path.name != "build"]
    files = [path for folder in folders for path in folder.rglob("*") if path != Path(__file__)]
    found = [
        (str(path.relative_to(ROOT)), line.strip())
        for path in files
        if path.suffix in (".py", ".sh")
        for line in path.read_text(encoding="utf-8").splitlines()
        if RAW_SIGNAL.search(line)
    ]
    assert found == [("processes/signals.py", "os.kill(-id if group else id, number)")]
