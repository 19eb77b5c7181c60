"""report.json and junit.xml."""

import json
from xml.etree import ElementTree

import pytest
from staged_runs import StagedRun, planned

from npuflow.records import events as ev
from npuflow.records.events import Stop
from npuflow.records.outcomes import Ending, Outcome
from npuflow.reports.document import report_json
from npuflow.reports.explanation import explain
from npuflow.reports.junit import LOGS_BYTES, junit_xml
from npuflow.suites.case import Variant
from npuflow.suites.suite import Suggestion

NPU = Variant("dav-2201", "npu")


def document(run):
    record = run.record()
    return json.loads("".join(report_json(record, explain(record))))


def junit(run):
    return ElementTree.fromstring("".join(junit_xml(run.record())))


def counts(root):
    keys = ("tests", "failures", "errors", "skipped")
    return tuple(sum(int(suite.get(key)) for suite in root) for key in keys)


@pytest.fixture
def presmoke_run(tmp_path):
    cases = [planned(name, variant=NPU) for name in ("z/y/hangs", "add", "blocked", "skipped")]
    hangs, add, blocked, skipped = (case.id for case in cases)
    run = StagedRun(
        tmp_path,
        cases,
        jobs=2,
        order=(hangs, add, blocked),
        settings={"arch": "dav-2201", "modes": "npu", "make_jobs": 4, "werror": True},
        suggestions=(Suggestion("skipped", "case-runner", "info", "Skipped", "no TensorFlow"),),
    )
    run.ended(skipped, 0, Outcome.SKIPPED, "no TensorFlow").stage(hangs, "build", 0, 1)
    run.stage(hangs, "run", 1, 5, Ending.TIMED_OUT, card="0", output=b"stuck\n")
    run.ended(hangs, 5, Outcome.TIMED_OUT, "timeout").ended(blocked, 5, Outcome.BLOCKED, "needs")
    run.stage(add, "build", 0, 2).stage(add, "run", 5, 7, card="0").stage(add, "verify", 7, 8)
    return run.ended(add, 8).finish()


@pytest.fixture
def retried_run(tmp_path):
    run = StagedRun(tmp_path, [planned("a", "r")], cards=("0", "1"))
    run.stage("a", "run", 0, 1, Ending.FAILED, card="0", output=b"first try\n")
    return run.stage("a", "run", 1, 3, card="1", attempt=2).ended("a", 3).finish()


def test_results_are_sorted_and_keep_the_meaning_of_presmokes_fields(presmoke_run, tmp_path):
    report = document(presmoke_run)
    add, blocked, skipped, hangs = report["results"]
    assert (add["duration_s"], add["rc"], add["failing_step"]) == (8, 0, None)
    assert [(s["start_s"], s["wait_s"], s["card"], s["npu_slot"]) for s in add["steps"]] == [
        (0, 0, None, False),
        (5, 3, "0", True),
        (7, 0, None, False),
    ]
    assert (blocked["status"], blocked["rc"], skipped["rc"]) == ("SKIP", 0, None)
    assert (hangs["status"], hangs["outcome"], hangs["reason"]) == ("FAIL", "timed_out", "timeout")
    assert (hangs["rc"], hangs["failing_step"], hangs["steps"][1]["timeout"]) == (
        124,
        "./run",
        True,
    )
    assert hangs["log_file"].startswith(f"{tmp_path}/")
    assert (tmp_path / hangs["log_file"]).read_text() == "stuck\n"
    assert (report["exit_code"], report["summary"]) == (1, {"PASS": 1, "FAIL": 1, "SKIP": 2})
    stats = report["npu_stats"]
    assert (stats["busy_s"], stats["idle_s"], stats["utilization"]) == (6, 2, 0.75)


def test_report_has_every_field_of_presmokes(presmoke_run, shared_data):
    def fields(value, path=""):
        if isinstance(value, list):
            return {field for item in value for field in fields(item, path)}
        items = value.items() if isinstance(value, dict) else ()
        return {path} | {field for key, item in items for field in fields(item, f"{path}.{key}")}

    theirs = json.loads((shared_data / "presmoke/outputs/report.json").read_text())
    assert fields(theirs) - fields(document(presmoke_run)) == set()


def test_a_presmoke_tree_gets_presmokes_junit_names(presmoke_run):
    root = junit(presmoke_run)
    assert [suite.get("name") for suite in root] == ["presmoke.dav-2201.npu"]
    hangs, add, *_ = root.iter("testcase")
    assert (hangs.get("classname"), hangs.get("name")) == ("z.y", "hangs [npu]")
    assert add.get("classname") == "presmoke"
    assert hangs.find("failure").attrib == {"message": "timeout rc=124", "type": "PresmokeFailure"}
    assert "stuck" in hangs.findtext("system-out")
    assert counts(root) == (4, 1, 0, 2)


def test_a_fatal_marker_gives_the_case_rc_1_and_leaves_the_step_at_0(tmp_path):
    run = StagedRun(tmp_path, [planned("a", "b")]).stage("a", "build", 0, 1, Ending.FAILED, rc=0)
    (result,) = document(run.ended("a", 1, Outcome.FAILED, "fatal log marker").finish())["results"]
    assert (result["rc"], result["steps"][0]["rc"], result["failing_step"]) == (1, 0, "./build")


def test_a_pass_on_retry_is_flaky_and_no_failure(retried_run):
    root = junit(retried_run)
    assert counts(root) == (1, 0, 0, 0)
    assert root.findtext(".//flakyFailure/system-out") == "first try"
    (result,) = document(retried_run)["results"]
    assert (result["status"], result["outcome"]) == ("PASS", "flaky")
    assert [step["card"] for step in result["steps"]] == ["1"]
    assert [attempt["card"] for attempt in result["earlier_attempts"]] == ["0"]


def test_the_victim_of_a_quarantined_card_is_not_flaky(retried_run):
    retried_run.add(ev.CardQuarantined(at_s=2, card="0", reason="it fails every case"))
    retried_run.add(ev.CardQuarantined(at_s=3, card="0", reason="again", victims=("a",)))
    assert junit(retried_run).find(".//flakyFailure") is None
    report = document(retried_run)
    assert report["benched_cards"] == [
        {"card": "0", "at_s": 2, "reason": "it fails every case", "victims": ["a"]}
    ]
    assert report["results"][0]["earlier_attempts"][0]["blamed_card"] == "0"


@pytest.mark.parametrize("stop", [None, Stop("stopped by SIGTERM", 143)])
def test_cases_that_a_killed_or_stopped_run_did_not_finish_are_errors(tmp_path, stop):
    run = StagedRun(tmp_path, [planned(name, "b") for name in "abc"])
    run.stage("a", "build", 0, 1).ended("a", 1).stage("b", "build", 1, None, output=b"halfway")
    if stop:
        run.finish(stop, at_s=2)
    assert counts(junit(run)) == (3, 0, 2, 0)
    assert "halfway" in "".join(junit_xml(run.record()))
    report = document(run)
    assert report["exit_code"] == (143 if stop else 137)
    assert report["stop_reason"]
    assert [result["outcome"] for result in report["results"]] == ["passed", "not_run", "not_run"]


def test_junit_is_red_if_the_run_is_killed_after_its_last_pass(tmp_path):
    run = StagedRun(tmp_path, [planned("a", "b")]).stage("a", "build", 0, 1).ended("a", 1)
    assert counts(junit(run)) == (2, 0, 1, 0)
    assert counts(junit(run.finish())) == (1, 0, 0, 0)


@pytest.mark.parametrize(("dry_run", "errors"), [(False, 1), (True, 0)])
def test_junit_is_red_if_nothing_passed_unless_it_is_a_dry_run(tmp_path, dry_run, errors):
    run = StagedRun(tmp_path, [planned("a")], dry_run=dry_run).ended("a", 0, Outcome.SKIPPED)
    assert counts(junit(run.finish()))[2] == errors
    assert (document(run)["npu_stats"] is None) == dry_run


def test_junit_parses_and_stays_small_whatever_a_case_prints(tmp_path):
    name = 'a <b> "&" \x1b[1m\uffff'
    run = StagedRun(tmp_path, [planned(name, "b")])
    run.stage(name, "build", 0, 1, Ending.FAILED, output=b"")
    with (tmp_path / run.events[0].log).open("wb") as log:
        log.seek(50 * 2**20)
        log.write(b"\n\x1b[31m\x00\xff" + "\uffff]]> the cause\n".encode())
    text = "".join(junit_xml(run.ended(name, 1, Outcome.FAILED).finish().record()))
    (case,) = ElementTree.fromstring(text).iter("testcase")
    assert case.get("name") == 'a <b> "&" '
    assert case.findtext("system-out").endswith("\ufffd]]> the cause")
    assert len(text) < 20_000


@pytest.mark.slow
def test_the_logs_of_many_failures_share_one_allowance(tmp_path):
    names = [f"c{number}" for number in range(600)]
    run = StagedRun(tmp_path, [planned(name, "b") for name in names])
    for at_s, name in enumerate(names):
        run.stage(name, "build", at_s, at_s + 1, Ending.FAILED, output=(b"x" * 99 + b"\n") * 200)
        run.ended(name, at_s + 1, Outcome.FAILED)
    assert sum(map(len, junit_xml(run.finish().record()))) < LOGS_BYTES + 600 * 1000
