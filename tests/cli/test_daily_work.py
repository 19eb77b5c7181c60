"""A developer's day, in each kind of suite but the plain suite file, which has its own tests."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from commands import npuflow
from git_repos import commit_all

from npuflow.sources.presmoke.source import CASES

pytestmark = pytest.mark.slow

SCRIPTS = {
    "add": 'echo "adding on $NPUFLOW_CARD"; echo \'{"latency_us": 5}\' > "$NPUFLOW_METRICS"',
    "mul": """echo '<testsuite><testcase name="odd"><failure message="is even"/></testcase>
        </testsuite>' > "$NPUFLOW_JUNIT" """,
}
FILES = {f"{name}.sh": script for name, script in SCRIPTS.items()}
TESTS = """import os, pytest
@pytest.mark.comm
def test_add(): os.system("sh add.sh")
def test_mul(): os.system("sh mul.sh")
"""
CMAKE_LISTS = """cmake_minimum_required(VERSION 3.16)
project(ops NONE)
enable_testing()
add_test(NAME add COMMAND sh ${CMAKE_SOURCE_DIR}/add.sh)
add_test(NAME mul COMMAND sh ${CMAKE_SOURCE_DIR}/mul.sh)
set_tests_properties(add PROPERTIES LABELS comm)
"""
PYTEST = FILES | {"test_ops.py": TESTS, "pytest.ini": "[pytest]\nmarkers = comm"}
CTEST = FILES | {"CMakeLists.txt": CMAKE_LISTS}
PRESMOKE = {f"examples/{name}/README": "" for name in SCRIPTS} | {
    str(CASES / name / "run.sh"): f'if [ "$1" = run ]; then {script}; fi'
    for name, script in SCRIPTS.items()
}


def entry(**tool):
    return {"npuflow.yaml": json.dumps({"version": 2, "cases": [{"name": "unit", **tool}]})}


KINDS = {
    "pytest entry": (PYTEST | entry(pytest={"python": sys.executable}), ["--tag", "comm"]),
    "ctest entry": (CTEST | entry(ctest={"dir": "build"}), ["--tag", "comm"]),
    "presmoke tree": (PRESMOKE, ["--filter", "add"]),
}


def checkout(top, files, environment):
    if "CMakeLists.txt" in files and not shutil.which("cmake"):
        pytest.skip("there is no cmake on PATH")
    ignored = {".gitignore": "build\n__pycache__\n"}
    (commit,) = commit_all(top, [("main", files | ignored, ())])
    if "CMakeLists.txt" in files:
        subprocess.run(["cmake", "-B", "build"], cwd=top, check=True, capture_output=True)
    (top.parent / "set_env.sh").touch()
    path = f"{Path(sys.executable).parent}:{environment['PATH']}"
    env = environment | {"ASCEND_HOME_DIR": str(top.parent), "PATH": path}

    def call(*words):
        done = npuflow(*words, env=env, cwd=top)
        assert "Warning" not in done.stderr and "Traceback" not in done.stderr
        return done

    def suggested(run, label, flags=""):
        (line,) = [line for line in run.stdout.splitlines() if line.startswith(f"  {label}: ")]
        command, dashes, end = line.partition(": ")[2].partition(" -- ")
        words = ["bash", "-c", f"{command} {flags}{dashes}{end}"]
        return subprocess.run(words, env=env, cwd=top, capture_output=True, text=True)

    return SimpleNamespace(top=top, commit=commit, call=call, suggested=suggested)


@pytest.fixture(scope="module", params=KINDS)
def day(request, tmp_path_factory, own_environment):
    files, only_add = KINDS[request.param]
    day = checkout(tmp_path_factory.mktemp("day") / "top", files, own_environment)
    arch = ["--arch", "dav-2201"] if files is PRESMOKE else []
    day.only_add, day.flags = only_add, ["--device", "host", "--cards", "1", *arch]
    day.night = day.call("run", "--no-prefect", "--live", *day.flags)
    return day


def test_a_run_streams_output_and_shows_inner_tests_and_metrics(day):
    lines = day.night.stdout.splitlines()
    assert day.night.returncode == 1
    assert any(line.startswith("[") and line.endswith("] adding on 1") for line in lines)
    assert "  test odd: is even" in lines
    assert any(line.endswith(": latency_us 5") for line in lines)


def test_list_and_history_know_the_run(day):
    (row,) = json.loads(day.call("list", "--json", *day.flags, *day.only_add).stdout)
    assert row["name"].endswith("add") and row["expected_s"] > 0
    cases = json.loads(day.call("history", ".", "--json").stdout)["cases"]
    assert {
        "mul" in case["name"]: (case["failing_since"], case["last_good"]) for case in cases
    } == {
        True: (day.commit, None),
        False: (None, day.commit),
    }


def test_the_suggested_debug_command_wraps_the_program(day):
    done = day.suggested(day.night, "debug", "--wrapper 'echo wrapped'")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("wrapped ") and "mul" in done.stdout


def test_repeating_one_case_leaves_the_failure_to_rerun(day):
    repeated = day.call("run", "--no-prefect", *day.flags, *day.only_add, "--repeat", "3")
    assert repeated.returncode == 0 and "0 of 3 (0%)" in repeated.stdout
    again = day.call("run", "--no-prefect", *day.flags, "--rerun-failed")
    assert again.stdout.endswith(": 0 passed, 1 failed, 0 skipped\n")


@pytest.mark.parametrize(
    ("files", "command", "end"),
    [
        (PYTEST, ["pytest", "--isolate", "file"], ["--", "test_ops.py"]),
        (CTEST, ["ctest", "build", "--no-build"], ["--", "-R", "mul"]),
    ],
    ids=["pytest", "ctest"],
)
def test_a_tool_s_own_command_suggests_how_to_debug(tmp_path, own_environment, files, command, end):
    day = checkout(tmp_path / "top", files, own_environment)
    night = day.call(*command, "--no-prefect", "--device", "host", "--cards", "0", *end)
    done = day.suggested(night, "debug", "--wrapper 'echo wrapped'")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("wrapped ") and "mul" in done.stdout
