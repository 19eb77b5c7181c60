"""`--budget` in real runs."""

import json
import sys

import pytest
from bad_nights import case, finish, names_run, outcomes, report_of
from commands import write_suite

pytestmark = pytest.mark.slow


def write_times(folder, names):
    steps = [{"kind": "run", "duration_s": 100}]
    results = [{"example": name, "status": "PASS", "steps": steps} for name in names]
    (folder / "times.json").write_text(json.dumps({"results": results}))


def test_when_time_is_up_what_runs_finishes_and_the_rest_is_left_out_of_a_green_run(tmp_path):
    """Each case outlasts the budget, so exactly one starts on the one card."""
    cases = [case("m", "sleep 4", build="true", verify="true", matrix={"a": [1, 2], "b": [1, 2]})]
    run = (*write_suite(tmp_path, cases), "--no-prefect", "--cards", "0", "--budget")
    done = finish(*run, "4s", exit_code=0)
    report = report_of(tmp_path)
    assert outcomes(tmp_path) == dict.fromkeys(names_run(tmp_path), "passed")
    assert (report["left_out"], len(report["results"]), report["kind"]) == (3, 1, "partial")
    assert [part["share"] for part in report["coverage"].values()] == [1, 0.5, 0.25]
    sentence = "left out 3 cases. It covers 100% of the test functions, 50% of the parameter values"
    for text in (
        done.stdout,
        *((tmp_path / "out" / n).read_text() for n in ("summary.md", "report.html")),
    ):
        assert "Partial run" in text and sentence in text

    listed = finish(
        "list",
        tmp_path,
        "--json",
        "--device",
        "host",
        "--cards",
        "0,1",
        "--budget",
        "59s",
        exit_code=0,
    )
    assert len(json.loads(listed.stdout)) == 4 and "left no case out" in listed.stderr
    assert "too small for any case" in finish(*run, "3s", exit_code=2).stderr
    assert "before any case" in finish(*run, "1ms", "--no-history", exit_code=2).stdout


def test_shards_choose_within_their_share_and_their_merge_adds_them_up(tmp_path):
    cases = [{"name": "m", "run": "true", "matrix": {"n": list(range(8))}}]
    write_suite(tmp_path, cases)
    write_times(tmp_path, [f"m[n={n}]" for n in range(8)])
    flags = ("--device", "host", "--cards", "0", "--schedule-report", tmp_path / "times.json")
    flags += ("--budget", "280s")
    plan = json.loads(finish("plan", tmp_path, "--json", *flags, exit_code=0).stdout)
    assert (plan["makespan_s"], plan["left_out"]) == (200, 6)
    for number in (1, 2):
        shard = ("--shard", f"{number}/2", "--results", tmp_path / f"s{number}", "--no-prefect")
        finish("run", tmp_path, *flags, *shard, exit_code=0)
    finish("merge", tmp_path / "s1", tmp_path / "s2", "--results", tmp_path / "out", exit_code=0)
    report = report_of(tmp_path)
    assert (report["left_out"], report["summary"]["PASS"], len(report["results"])) == (4, 4, 4)
    assert report["coverage"]["values"] == {"covered": 4, "total": 8, "share": 0.5}


def test_pytests_own_parameters_are_covered_and_the_run_is_green_for_pytest_too(tmp_path):
    (tmp_path / "test_grid.py").write_text(
        "import pytest\n"
        "@pytest.mark.parametrize('dtype', ['a-b', 'c-d', 'e-f'], ids=lambda value: 'x')\n"
        "@pytest.mark.parametrize('n', [1, 2, 3])\n"
        "def test_op(dtype, n): pass\n"
        "def test_plain(): pass\n"
    )
    names = [f"test_op[{n}-x{d}]" for n in (1, 2, 3) for d in range(3)] + ["test_plain"]
    write_times(tmp_path, [f"test_grid.py::{name}" for name in names])
    flags = ("--device", "host", "--cards", "0", "--schedule-report", "times.json", "--no-prefect")
    flags += ("--python", sys.executable, "--results", "out", "--budget", "450s")
    finish("pytest", *flags, cwd=tmp_path, exit_code=0)
    report = report_of(tmp_path)
    assert report["left_out"] == 6 and report["summary"]["PASS"] == 4
    counts = [(part["covered"], part["total"]) for part in report["coverage"].values()]
    assert counts == [(2, 2), (6, 6), (3, 9)]
