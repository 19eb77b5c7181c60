"""No default of a suite file hides a failure, whatever version the file names."""

import pytest
from commands import npuflow, results_of, write_suite

pytestmark = pytest.mark.slow

ONCE = 'cd "$NPUFLOW_WORK_DIR"; test -e kernel.o || { touch kernel.o; exit 1; }'
CASES = [
    {"name": "two lines", "run": "false\necho done"},
    {"name": "pipe", "run": "sh -c 'kill -SEGV $$' | cat"},
    {"name": "list", "verify": "false; true"},
    {"name": "stale output", "build": ONCE, "retries": 1},
    {"name": "does not compile", "build": "false", "run": "true", "xfail": "wrong sum"},
    {"name": "wrong sum", "build": "true", "run": "false", "xfail": "wrong sum"},
    {"name": "skips", "run": "echo checking; echo no bf16 here; exit 77"},
    {"name": "skips in silence", "run": "exit 77"},
    {"name": "own code", "build": "echo no compiler; exit 5", "skip_exit_codes": [5]},
    {"name": "no codes", "run": "exit 77", "skip_exit_codes": []},
    {"name": "faults and skips", "run": "echo FATAL; exit 5", "skip_exit_codes": 5},
]


def run(folder, cases=CASES, **keys):
    done = npuflow(*write_suite(folder, cases, fatal_markers="^FATAL", **keys), "--no-prefect")
    return done, {name: result["outcome"] for name, result in results_of(folder).items()}


@pytest.mark.parametrize("keys", [{}, {"version": 1}, {"version": 2}])
def test_no_default_hides_a_failure(tmp_path, keys):
    _, outcomes = run(tmp_path, **keys)
    assert outcomes == {
        "wrong sum": "xfailed",
        "own code": "skipped",
        "no codes": "failed",
        "faults and skips": "failed",
        **dict.fromkeys(("two lines", "pipe", "list", "stale output"), "failed"),
        "does not compile": "failed",
        "skips": "skipped",
        "skips in silence": "skipped",
    }
    results = results_of(tmp_path)
    assert [results[name]["reason"] for name in ("skips", "skips in silence", "own code")] == [
        "no bf16 here",
        "exit 77",
        "no compiler",
    ]
    assert len(list((tmp_path / "out" / "work").glob("stale*/kernel.o"))) == 2


def test_prepare_has_the_strict_shell_too(tmp_path):
    done, outcomes = run(tmp_path, [{"name": "a", "run": "true"}], prepare="false | cat")
    assert (done.returncode, outcomes) == (1, {"a": "not_run"})


def test_stages_build_runs_only_the_builds_of_any_suite(tmp_path):
    cases = [
        {"name": "data", "run": "touch ran"},
        {"name": "a", "needs": "data", "build": "touch built", "run": "touch ran", "xfail": "slow"},
    ]
    arguments = write_suite(tmp_path, cases)
    done = npuflow(*arguments, "--no-prefect", "--stages", "build", "--werror", "--modes", "cpu")
    assert done.returncode == 0
    assert (tmp_path / "built").exists() and not (tmp_path / "ran").exists()
    assert "--werror has no effect" in done.stderr and "--modes has no effect" in done.stderr


def test_a_retry_that_skips_does_not_clear_the_failure(tmp_path):
    def once(marker, then):
        return f"test -e {marker} || {{ touch {marker}; exit 1; }}; {then}"

    no_tests = "echo '<testsuite><testcase name=\"a\"><skipped/></testcase></testsuite>'"
    cases = [
        {"name": "passes", "run": once("a", "true")},
        {"name": "wedges its card", "run": once("b", "echo no device; exit 77")},
        {"name": "skips its tests", "run": once("c", f'{no_tests} > "$NPUFLOW_JUNIT"')},
        {"name": "only skips", "run": "exit 77"},
    ]
    done, outcomes = run(tmp_path, cases, defaults={"retries": 1})
    assert outcomes == {
        "passes": "flaky",
        "wedges its card": "failed",
        "skips its tests": "failed",
        "only skips": "skipped",
    }
    assert done.returncode == 1
    assert "skipped (no device) after attempt 1 failed" in done.stdout
