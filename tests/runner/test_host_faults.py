"""What the host does to a run never counts against a case."""

import os
import resource
import signal
import sys
from functools import partial

import psutil
import pytest
from bad_nights import arguments, case, finish, outcomes, until
from commands import background, eventually, results_of
from process_marks import pid_in, planted
from signals import send

pytestmark = pytest.mark.slow


def test_markers_see_through_colour_and_a_slow_one_fails_its_case_with_the_reason(tmp_path):
    cases = [
        case("red", r"printf '\033[31m[ERROR]\033[0m bad\n'"),
        case("trap", f"echo {'a' * 80}!"),
        case("good"),
    ]
    finish(*arguments(tmp_path, cases, fatal_markers=[r"^\[ERROR\] ", "(a+)+$"]), exit_code=1)
    assert outcomes(tmp_path) == {"red": "failed", "trap": "failed", "good": "passed"}
    assert "'(a+)+$' took too long" in results_of(tmp_path)["trap"]["reason"]


def test_more_jobs_than_the_limit_on_open_files_allows_become_fewer(tmp_path):
    cases = [{"name": f"c{number}", "build": "sleep 0.2"} for number in range(70)]
    limit = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (128, 128))
    done = finish(*arguments(tmp_path, cases), "--jobs", 70, exit_code=0, preexec_fn=limit)
    assert "--jobs is lowered from 70 to 8, to stay within `ulimit -n`" in done.stderr


def test_pytest_workers_that_find_no_descriptor_left_are_exit_3_and_no_hang(tmp_path):
    """Each limit strikes at another step of their start."""
    (tmp_path / "test_one.py").write_text("def test_one(): pass\n")
    entry = {"name": "py", "pytest": {"args": ["test_one.py"], "python": sys.executable}}
    run, said = arguments(tmp_path, [entry], cards="0,1,2"), ""
    for files in range(29, 38, 2):
        limit = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (files, files))
        said += finish(*run, exit_code=3, preexec_fn=limit).stderr
    assert "pytest could not start: the limit on open files is too low" in said


# A real limit on processes does not bind root, and counts all that its user runs besides.
NO_MORE_PROCESSES = """
import os
def refuse(*args, **options):
    raise BlockingIOError(11, os.strerror(11))
os.posix_spawnp = refuse
"""


def test_a_command_that_the_host_cannot_start_stops_the_run_and_fails_no_case(tmp_path):
    run = arguments(tmp_path, [case("good")])
    done = finish(*run, exit_code=3, env=planted(tmp_path / "planted", NO_MORE_PROCESSES))
    assert "ulimit -u" in done.stdout + done.stderr and outcomes(tmp_path) == {"good": "not_run"}
    finish(*run, "--resume", exit_code=0)


def test_ctrl_z_stops_the_commands_too_until_the_run_is_continued(tmp_path):
    waits = case("waits", f"echo $$ > pid; {until('go')}")
    with background(*arguments(tmp_path, [waits]), process_group=0) as run:
        shell, runner = psutil.Process(pid_in(tmp_path / "pid")), psutil.Process(run.pid)
        send(run, signal.SIGTSTP)
        # A shell whose child is stopped before its exec waits for it in the kernel.
        held = (psutil.STATUS_STOPPED, psutil.STATUS_DISK_SLEEP)
        eventually(lambda: shell.status() in held and runner.status() == psutil.STATUS_STOPPED)
        (tmp_path / "go").touch()
        send(run, signal.SIGCONT)
        assert run.wait() == 0


@pytest.mark.parametrize("more", [{"PYTHONUTF8": "0", "LC_ALL": "C"}, {}], ids=["ASCII", "none"])
def test_any_name_runs_in_any_locale_and_with_the_callers_variables(tmp_path, more):
    (tmp_path / "目录").mkdir()
    cases = [{"name": "矩阵", "cwd": "目录", "run": "env -0 > 环境"}]
    ours = {name: os.environ[name] for name in ("PATH", "NPUFLOW_HOME", "NPUFLOW_LOCK_DIR")} | more
    finish(*arguments(tmp_path, cases), "--filter", "矩", exit_code=0, env=ours)
    listed = (tmp_path / "目录" / "环境").read_text().split("\0")[:-1]
    seen = dict(variable.split("=", 1) for variable in listed)
    assert seen["NPUFLOW_CASE"] == "矩阵" and seen.items() >= ours.items()
    added = {name for name in seen.keys() - ours.keys() if not name.startswith("NPUFLOW_")}
    ports = {"MASTER_PORT", "PET_MASTER_PORT", "HCCL_IF_BASE_PORT"}
    assert {name for name in added if "VISIBLE" not in name} - {"SHLVL", "_"} == {"PWD", *ports}
