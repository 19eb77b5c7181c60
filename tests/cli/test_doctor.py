import os
import signal
import socket
import subprocess
import sys

import pytest
from commands import npuflow
from fake_smi import FakeSmi
from presmoke_checkout import Checkout
from signals import send

from npuflow.cli import doctor as command
from npuflow.history.database import history_path


@pytest.fixture
def smi(tmp_path):
    return FakeSmi(tmp_path / "smi", [4, 5])


@pytest.fixture
def doctor(smi, monkeypatch, capsys):
    """In this process."""
    monkeypatch.setattr(os, "environ", smi.environ())
    return lambda *args: (command.doctor(*args), capsys.readouterr().out)


@pytest.mark.slow
def test_a_healthy_machine_has_no_problems(smi):
    done = npuflow("doctor", env=smi.environ())
    assert (done.returncode, done.stderr) == (0, "")
    assert "Card 5 (Ascend 910B4, logical id 1): npu-smi says OK" in done.stdout
    assert "Free cards: 4, 5" in done.stdout
    assert "starts a server of its own" in done.stdout
    assert "no runs yet" in done.stdout


@pytest.mark.slow
def test_a_projects_broken_settings_file_is_a_note(smi, tmp_path):
    (tmp_path / ".env").write_bytes(b"PREFECT_NAME=\xff\n")
    (tmp_path / "profiles.toml").write_text('active = "team"', encoding="utf-16")
    done = npuflow("doctor", env=smi.environ(PREFECT_HOME=str(tmp_path)), cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "") and ".env cannot be read" in done.stdout
    assert "profiles.toml cannot be read" in done.stdout


@pytest.mark.slow
def test_a_server_that_does_not_answer_is_a_problem(smi):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/api"
        done = npuflow("doctor", env=smi.environ(PREFECT_API_URL=url))
    assert done.returncode == 3
    assert f"{url} does not answer" in done.stdout


def test_a_sick_card_and_a_broken_history_each_get_a_fix(doctor, smi):
    smi.set_health(4, "Alarm")
    history_path().parent.mkdir()
    history_path().write_text("not a database" * 20)
    code, shown = doctor()
    assert code == 3
    assert "logical id 0) is sick: npu-smi says Alarm, 80E01801 (" in shown
    assert "set NPUFLOW_ACCEPT_ALARMS=80E01801). Have it reset" in shown
    assert "Move it away" in shown
    assert "Found 2 problems" in shown
    assert history_path().exists()


def test_a_broken_tool_does_not_hide_the_other_checks(doctor, smi):
    smi.set_listing("[red]no driver", rc=1)
    code, shown = doctor()
    assert code == 3
    assert "[red]no driver" in shown
    assert "no runs yet" in shown


def test_a_suite_decides_the_kind_of_card(doctor, tmp_path):
    (tmp_path / "npuflow.yaml").write_text("name: s\ndevice: host\ncases: [{name: a, run: b}]\n")
    assert "Card 0 (host)" in doctor(tmp_path)[1]


def test_a_presmoke_trees_cards_are_sought_in_canns_environment(doctor, tmp_path):
    checkout = Checkout(tmp_path / "tree", {"a": {"run": "true"}})
    (checkout.cann / "set_env.sh").write_text("export ASCEND_RT_VISIBLE_DEVICES=1\n")
    os.environ["ASCEND_HOME_DIR"] = str(checkout.cann)
    assert "Free cards: 5." in doctor(checkout.root)[1]


def test_a_holder_is_named_and_is_a_problem_only_when_stopped(doctor):
    holder = (
        "from npuflow.devices.locks import CardLock\n"
        "print(CardLock('ascend-5', 0, 1, 7, 'the nightly').try_acquire(), flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", holder], **pipes) as process:
        try:
            assert process.stdout.readline() == b"True\n"
            code, shown = doctor()
            assert code == 0
            assert "Card 5 is held by the nightly" in shown
            assert f"pid {process.pid}, priority 7" in shown
            send(process, signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)
            code, shown = doctor()
            assert code == 3
            assert f"`kill -CONT {process.pid}`" in shown
        finally:
            send(process, signal.SIGKILL)
