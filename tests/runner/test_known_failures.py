"""Pinning failures in the baseline file, and what a run then makes of them."""

import json
import shutil
import subprocess
import sys

import pytest
from bad_nights import arguments, case, finish, names_run, outcomes, report_of
from commands import results_of

from npuflow.runner.execution.baseline import read_baseline, write_baseline
from npuflow.runner.execution.known_failures import KnownFailures
from npuflow.suites.errors import InputError

FILE = "npuflow-baseline.json"


def pin(folder, suite=None):
    return finish("baseline", suite or folder, "--from", folder / "out", "--failures", exit_code=0)


def inner(*failed):
    tests = "".join(
        f'<testcase name="{name}"><failure message="bad"/></testcase>' for name in failed
    )
    return f"echo '<testsuite>{tests}</testsuite>' > $NPUFLOW_JUNIT"


@pytest.mark.slow
def test_a_pinned_failure_is_excused_only_for_as_long_as_it_fails_in_that_way(tmp_path):
    wrong = 'echo "error: $RANDOM values differ"; exit 1'
    before = {
        **dict.fromkeys(("same", "crashes", "other words", "hangs", "fixed", "op[*]"), wrong),
        "op[+]": "true",
        "one more inside": inner("a"),
        "one less inside": inner("a", "b"),
        "one more gtest": "echo '[  FAILED  ] Op.A'; exit 1",
    }
    after = before | {
        "crashes": "echo 'error: 1 values differ'; kill -SEGV $$",
        "other words": "echo 'error: illegal address'; exit 1",
        "hangs": "sleep 300",
        "fixed": "true",
        "op[+]": wrong,
        "one more inside": inner("a", "b"),
        "one less inside": inner("b"),
        "one more gtest": "echo '[  FAILED  ] Op.A'; echo '[  FAILED  ] Op.B'; exit 1",
    }

    def run(commands, *flags, exit_code):
        limits = {name: 0.3 if "sleep" in command else 60 for name, command in commands.items()}
        cases = [case(name, command, timeout=limits[name]) for name, command in commands.items()]
        return finish(*arguments(tmp_path, cases), *flags, exit_code=exit_code)

    run(before, exit_code=1)
    assert not (tmp_path / FILE).exists()
    assert "Pinned 9 failures on host cards" in pin(tmp_path).stdout
    path, today = tmp_path / FILE, report_of(tmp_path)["started_at"][:10]
    line = f'"same": {{"fails": "exit 1: error: # values differ", "since": "{today}"'
    assert line in path.read_text()
    path.write_text(path.read_text().replace(line, f'{line}, "reason": "芯片 bug 12"'))

    done = run(after, "--retries", 1, exit_code=1)
    assert outcomes(tmp_path) == dict.fromkeys(after, "failed") | {
        **dict.fromkeys(("same", "op[*]", "one less inside"), "xfailed"),
        "hangs": "timed_out",
        "fixed": "passed",
    }
    assert names_run(tmp_path).count("same") == 2  # once in each run, with no retry
    assert results_of(tmp_path)["same"]["reason"] == f"known failure since {today}: 芯片 bug 12"
    assert 'Passed, though pinned as a known failure: "fixed"' in done.stdout + done.stderr
    assert report_of(tmp_path)["known_failures"] == {"count": 9, "since": today}
    assert f"pins 9 known failures, the oldest since {today}" in done.stdout

    assert "removed 1 that passed" in pin(tmp_path).stdout
    assert "芯片 bug 12" in path.read_text() and '"fixed"' not in path.read_text()
    run({name: after[name] for name in after if name != "fixed"}, exit_code=0)


@pytest.mark.slow
def test_pytest_and_ctest_failures_are_pinned_beside_the_sources(tmp_path):
    test = "import os\ndef test_ok(): pass\ndef test_sum(): {}\n"
    (tmp_path / "test_a.py").write_text(test.format("assert os.getpid() == 0"))
    flags = ("--no-prefect", "--device", "host", "--cards", "0", "--results", tmp_path / "out")
    run = ("pytest", "--cwd", tmp_path, "--python", sys.executable, *flags)
    finish(*run, exit_code=1)
    pin(tmp_path)
    finish(*run, "--", "-x", exit_code=0)
    assert outcomes(tmp_path)["test_a.py::test_sum"] == "xfailed"
    (tmp_path / "test_a.py").write_text(test.format("raise RuntimeError('illegal address')"))
    finish(*run, exit_code=1)

    if not shutil.which("cmake"):
        pytest.skip("CMake is not installed")
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.20)\nproject(p NONE)\nenable_testing()\n"
        "add_test(NAME bad COMMAND false)\n"
    )
    subprocess.run(["cmake", "-S", tmp_path, "-B", tmp_path / "b"], check=True, capture_output=True)
    finish("ctest", tmp_path / "b", *flags, exit_code=1)
    pin(tmp_path, tmp_path / "b")
    finish("ctest", tmp_path / "b", *flags, exit_code=0)
    assert outcomes(tmp_path) == {"bad": "xfailed"}
    assert read_baseline(tmp_path / FILE).failures["host"].keys() == {"bad", "test_a.py::test_sum"}


EDITED = {
    "Ascend 910B*": {"test_op[fp16-*]": {"fails": ["AssertionError*", "timeout"], "link": "u"}},
    "Ascend 910B4": {"test_net": {"flaky": True, "since": "2025-03-31"}},
}


@pytest.mark.parametrize(
    ("kind", "name", "way", "is_known"),
    [
        ("Ascend 910B4", "test_op[fp16-64]", "AssertionError: assert", True),
        ("Ascend 910B2", "test_op[fp16-64]", "timeout", True),
        ("Ascend 910B4", "test_op[fp16-64]", "SIGSEGV", False),
        ("Ascend 910B4", "test_opf", "timeout", False),
        ("Ascend 310P", "test_op[fp16-64]", "timeout", False),
        ("Ascend 910B4", "test_net", "SIGSEGV", True),
        ("Ascend 910B2", "test_net", "SIGSEGV", False),
    ],
)
def test_an_edited_file_means_the_same_after_it_is_written_again(
    tmp_path, kind, name, way, is_known
):
    path = tmp_path / FILE
    path.write_text(json.dumps({"version": 2, "failures": EDITED}), encoding="utf-8-sig")
    write_baseline(path, read_baseline(path))
    assert json.loads(path.read_text())["failures"] == EDITED
    assert bool(KnownFailures(read_baseline(path).failures, kind).excuse(name, [way])) == is_known


def test_pasted_spaces_do_not_change_a_pin(tmp_path):
    pins = {" Ascend\xa0910B4": {"a": {"fails": " exit\xa01:  bad "}}}
    (tmp_path / FILE).write_text(json.dumps({"version": 2, "failures": pins}))
    known = KnownFailures(read_baseline(tmp_path / FILE).failures, "Ascend 910B4")
    assert known.excuse("a", ["exit 1: bad"]) == "known failure: exit 1: bad"


@pytest.mark.parametrize(
    ("pins", "words"),
    [
        ('"a": {}, "a": {}', '"a" is there twice'),
        ('"a": {"flakey": true}', 'Did you mean "flaky"'),
        ('"a": {"flaky": "maybe"}', "host > a > flaky"),
        ('"a": {"since": "01/02/2025"}', "year, month and day"),
        ('"a": {"fails": []}', "host > a > fails"),
        ('\n"a": {},', ":2: is not JSON"),
    ],
)
def test_a_slip_in_the_file_is_refused_by_its_place(tmp_path, pins, words):
    (tmp_path / FILE).write_text(f'{{"version": 2, "failures": {{"host": {{{pins}}}}}}}')
    with pytest.raises(InputError, match=words):
        read_baseline(tmp_path / FILE)
