"""`npuflow run --shard K/N` and `npuflow merge`, as a CI system calls them."""

import json
import os
import shutil

import pytest
from commands import background, eventually, npuflow, results_of, write_suite
from pydantic import ValidationError

from npuflow.records.journal import read_record
from npuflow.runner.options import RunOptions
from npuflow.sources.presmoke.source import CASES

pytestmark = pytest.mark.slow


def run_shard(suite, shard, results, *more, **options):
    return npuflow(
        "run", suite, "--no-prefect", "--shard", shard, "--results", results, *more, **options
    )


def test_hosts_with_other_histories_and_pools_cover_the_suite_once(tmp_path):
    cases = [{"name": f"c{index}", "run": "true"} for index in range(6)]
    cases += [
        {"name": "slow", "run": "sleep 0.3"},
        {"name": "lib", "build": "echo no such header; false"},
        {"name": "user", "run": "true", "needs": ["lib"]},
    ]
    write_suite(tmp_path / "a", cases, name="ops")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    seasoned = os.environ | {"NPUFLOW_HOME": str(tmp_path / "home")}
    npuflow("run", tmp_path / "a", "--no-prefect", "--results", tmp_path / "past", env=seasoned)

    run_shard(tmp_path / "a", "1/2", tmp_path / "ci/1", "--cards", "0,1,2", env=seasoned)
    run_shard(tmp_path / "b", "2/2", tmp_path / "ci/2", "--cards", "0", "--jobs", "7")
    first, second = (read_record(tmp_path / "ci" / number) for number in "12")
    assert (first.start.predicted_s is None, second.start.predicted_s is None) == (False, True)
    merge = npuflow("merge", tmp_path / "ci", "--results", tmp_path / "out")
    shutil.rmtree(tmp_path / "ci")

    assert merge.returncode == 1, merge.stderr
    assert "no such header" in merge.stdout
    assert "ops: 7 passed, 1 failed, 1 skipped" in merge.stdout
    before = results_of(tmp_path)
    assert before["user"]["outcome"] == "blocked"
    assert before["c0"]["card"].startswith(f"{first.start.host}/")
    assert npuflow("report", tmp_path / "out").returncode == 0
    assert results_of(tmp_path) == before
    refused = npuflow(
        "run", tmp_path / "a", "--no-prefect", "--resume", "--results", tmp_path / "out"
    )
    assert (refused.returncode, "merge of shards" in refused.stderr) == (2, True)


def test_a_timing_report_weighs_the_split(tmp_path):
    write_suite(tmp_path, [{"name": name, "run": "true"} for name in "abcd"])
    rows = [
        {"example": name, "status": "PASS", "steps": [{"kind": "run", "duration_s": seconds}]}
        for name, seconds in zip("abcd", (1, 1, 9, 1), strict=True)
    ]
    (tmp_path / "times.json").write_text(json.dumps({"results": rows}))
    run_shard(tmp_path, "1/2", tmp_path / "out", "--schedule-report", tmp_path / "times.json")
    assert list(results_of(tmp_path)) == ["c"]


def test_a_killed_shard_is_red_until_it_is_resumed_and_an_empty_one_is_fine(tmp_path):
    cases = [
        {"name": "first", "run": "echo once >> count"},
        {"name": "held", "run": "test -e go || { touch waiting; sleep 60; }", "needs": ["first"]},
    ]
    write_suite(tmp_path, cases)
    one, two = tmp_path / "1", tmp_path / "2"
    empty = run_shard(tmp_path, "2/2", two)
    assert empty.returncode == 0
    assert "Shard 2/2 has no cases" in empty.stdout + empty.stderr
    with background("run", tmp_path, "--no-prefect", "--shard", "1/2", "--results", one):
        eventually((tmp_path / "waiting").exists)
    assert npuflow("merge", one, two, "--results", tmp_path / "out").returncode == 3

    (tmp_path / "go").touch()
    wrong = run_shard(tmp_path, "2/2", one, "--resume")
    assert (wrong.returncode, "was shard 1/2" in wrong.stderr) == (2, True)
    assert run_shard(tmp_path, "1/2", one, "--resume").returncode == 0
    assert npuflow("merge", one, two, "--results", tmp_path / "out").returncode == 0
    assert (tmp_path / "count").read_text() == "once\n"


def test_rerunning_a_shards_failures_leaves_none_out(tmp_path):
    write_suite(tmp_path, [{"name": name, "run": "false"} for name in "abcd"])
    run_shard(tmp_path, "1/2", tmp_path / "out")
    failed = list(results_of(tmp_path))
    assert run_shard(tmp_path, "1/2", tmp_path / "out", "--rerun-failed").returncode == 1
    assert list(results_of(tmp_path)) == failed == ["a", "c"]


def test_a_presmoke_tree_is_sharded_across_checkouts(tmp_path):
    for number in "12":
        for name in ("x/a", "x/b", "y/c"):
            (tmp_path / number / CASES / name).mkdir(parents=True)
            (tmp_path / number / CASES / name / "run.sh").write_text("true")
            (tmp_path / number / "examples" / name).mkdir(parents=True)
        flags = ("--device", "host", "--arch", "dav-2201", "--make-jobs", number)
        ran = run_shard(tmp_path / number, f"{number}/2", tmp_path / f"r{number}", *flags)
        assert ran.returncode == 0, ran.stdout + ran.stderr
    for folders, code, passed in ((["r1"], 3, 2), (["r1", "r2"], 0, 3)):
        assert npuflow("merge", *folders, "--results", "out", cwd=tmp_path).returncode == code
        results = results_of(tmp_path)
        assert {n: r["arch"] for n, r in results.items()} == dict.fromkeys(
            ("x/a", "x/b", "y/c"), "dav-2201"
        )
        assert sum(result["status"] == "PASS" for result in results.values()) == passed


@pytest.mark.parametrize("text", ["0/2", "3/2", "2", "1/0", "-1/2", "a/b", "1/9999", "", "/"])
def test_a_shard_that_is_not_k_of_n_is_refused(text):
    with pytest.raises(ValidationError, match="K from 1 to N"):
        RunOptions(shard=text)
