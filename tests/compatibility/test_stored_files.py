"""What a release stored opens whole."""

import json
import os
import shutil
from pathlib import Path

import pytest
from commands import npuflow

from npuflow.history.store import History
from npuflow.history.suite_identity import suite_key
from npuflow.records.journal import read_record
from npuflow.sources.registry import load_suite
from npuflow.suites.fingerprint import is_fingerprint_of

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/npuflow.yaml"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "kernels")


def report_in(folder):
    return json.loads((folder / "report.json").read_text())


def verdicts(report):
    keys = ("status", "outcome", "reason", "rc", "source")
    return {result["id"]: [result[key] for key in keys] for result in report["results"]}


def keys_of(value, path=""):
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item, path)}
    if not isinstance(value, dict):
        return set()
    return {f"{path}.{key}" for key in value}.union(
        *(keys_of(item, f"{path}.{key}") for key, item in value.items())
    )


def test_every_release_is_checked():
    assert [path.name for path in RELEASES] == ["bda8325", "e136a37"]


def test_a_suite_file_defines_the_same_cases(stored):
    start = read_record(stored / "finished").start
    assert is_fingerprint_of(load_suite(stored), start.fingerprint)


@pytest.mark.slow
def test_a_suite_file_gives_the_same_verdicts_except_where_it_hid_a_failure(stored):
    done = npuflow("run", stored, "--no-prefect", "--cards", "0,1", "--results", stored / "new")
    assert done.returncode == 1
    old, new = (verdicts(report_in(stored / name)) for name in ("finished", "new"))
    hidden = {"reference": "FAIL", "flaky": "FAIL"} if stored_version(stored) == 1 else {}
    assert {name: new[name][0] for name in old if new[name] != old[name]} == hidden


def stored_version(stored):
    return read_record(stored / "finished").start.version


@pytest.mark.slow
def test_a_baseline_still_judges_its_metric(tmp_path):
    stored = shutil.copytree(Path(__file__).with_name("bda8325"), tmp_path / "kernels")
    arguments = ("run", stored, "--no-prefect", "--filter", "measured", "--results", stored / "new")
    assert npuflow(*arguments, env=os.environ | {"LATENCY": "20"}).returncode == 1
    assert "worse than its baseline of 10" in report_in(stored / "new")["results"][0]["detail"]


def test_a_history_keeps_every_case(stored):
    home = Path(os.environ["NPUFLOW_HOME"])
    home.mkdir(parents=True, exist_ok=True)
    shutil.copy(stored / "history.sqlite3", home)
    start = read_record(stored / "finished").start
    past = History(suite_key(start.suite, Path(start.suite_path)), "host", pytest.fail).past()
    assert past["broken"].last_status == "FAIL" and past["library"].estimate.build_s > 0.04


def test_a_journal_gives_the_same_results_and_every_field_of_its_report(stored):
    old = report_in(stored / "finished")
    assert npuflow("report", stored / "finished").returncode == 0
    new = report_in(stored / "finished")
    assert verdicts(new) == verdicts(old)
    assert keys_of(old) - keys_of(new) == set()
    assert (new["summary"], new["exit_code"]) == (old["summary"], old["exit_code"])


def test_a_journal_keeps_who_used_a_card_and_what_blocked_a_case(stored):
    record = read_record(stored / "finished")
    assert [name for name, case in record.cases.items() if not case.case.uses_card] == ["reference"]
    assert record.cause_of(record.cases["blocked"]).case.id == "broken"


@pytest.mark.slow
def test_an_interrupted_run_resumes(stored):
    before = read_record(stored / "interrupted")
    done = npuflow("run", stored, "--no-prefect", "--resume", "--results", stored / "interrupted")
    assert done.returncode == 1, done.stderr
    assert verdicts(report_in(stored / "interrupted")) == verdicts(report_in(stored / "finished"))
    after = read_record(stored / "interrupted")
    assert after.cases["library"].stages == before.cases["library"].stages


@pytest.mark.slow
def test_the_failures_of_a_run_can_be_run_again(stored):
    npuflow("run", stored, "--no-prefect", "--rerun-failed", "--results", stored / "finished")
    assert set(verdicts(report_in(stored / "finished"))) == {"broken", "blocked"}


@pytest.mark.slow
def test_shards_merge(stored):
    done = npuflow("merge", stored / "shard-1", stored / "shard-2", "--results", stored / "all")
    assert done.returncode == 1, done.stderr
    assert verdicts(report_in(stored / "all")) == verdicts(report_in(stored / "finished"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["report.json", "timings.tsv", "."])
def test_a_run_still_gives_its_timings(stored, name):
    timings = stored / "finished" / name
    done = npuflow("list", stored, "--json", "--no-history", "--schedule-report", timings)
    expected_s = {row["name"]: row["expected_s"] for row in json.loads(done.stdout)}
    (build,) = read_record(stored / "finished").cases["library"].stages
    assert expected_s["library"] == pytest.approx(build.duration_s, abs=0.01)
