"""What the terminal and the files say of failures, repeats and metrics."""

import json
import subprocess
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from staged_runs import BAD, GOOD, HEAD, StagedRun, bad_night, planned

from npuflow.records import events as ev
from npuflow.records.events import Stop
from npuflow.records.outcomes import Ending, InnerTest, Outcome
from npuflow.records.planned import Repeat
from npuflow.reports.commands import repeat_command
from npuflow.reports.explanation import explain
from npuflow.reports.terminal import closing_lines
from npuflow.reports.writer import write_reports


def reports_of(run):
    record = run.record()
    lines = closing_lines(record, write_reports(record))
    document = json.loads((run.folder / "report.json").read_text())
    return SimpleNamespace(
        terminal="\n".join(line.text for line in lines),
        markdown=(run.folder / "summary.md").read_text(),
        page=(run.folder / "report.html").read_text(),
        junit=ElementTree.parse(run.folder / "junit.xml"),
        trace=json.loads((run.folder / "trace.json").read_text())["traceEvents"],
        json=document,
        results={result["id"]: result for result in document["results"]},
    )


@pytest.fixture(scope="module")
def night(tmp_path_factory):
    return reports_of(bad_night(tmp_path_factory.mktemp("night")))


def failing(folder, outputs, **fields):
    run = StagedRun(folder, [planned(name, "r") for name in outputs], **fields)
    for at_s, (name, output) in enumerate(outputs.items()):
        run.ran(name, at_s, at_s + 1, Ending.FAILED, output=output.encode())
    return run.finish()


def test_cases_with_one_compile_error_are_one_problem(night):
    shared, _ = night.json["problems"]
    assert shared["cases"] == ["kernels/add", "kernels/mul", "kernels/softmax"]
    assert shared["blocked"] == ["fused", "model"]
    for text in (night.terminal, night.markdown):
        assert "3 cases failed in the same way" in text and text.count("make: stop") == 1


@pytest.mark.parametrize(
    ("first", "second", "problems"),
    [
        ("02:00:01 ERROR add: bad 0x7f00a1b2", "02:07:44 ERROR mul: bad 0x7f99c3d4", 1),
        ("one\nno device", "one\nno device", 1),
        ("x.c:1: error: no type", "x.c:2: error: no type", 2),
        ("sum is 4\ndone", "out of memory\ndone", 2),
        ("$ ./run", "$ ./run", 2),
    ],
)
def test_failures_are_grouped_only_on_evidence(tmp_path, first, second, problems):
    record = failing(tmp_path, {"add": first, "mul": second}).record()
    assert len(explain(record).problems) == problems


def test_the_shapes_of_one_matrix_may_fail_with_other_numbers(tmp_path):
    outputs = {
        "add[n=1]": "3 of 51 differ: got -0.5.",
        "add[n=2]": "256 of 4352 differ: got 2.3e-06.",
        "add[n=3]": "out of memory",
        "mul[n=1]": "7 of 9 differ: got 1.5.",
    }
    problems = explain(failing(tmp_path, outputs).record()).problems
    assert [len(problem.cases) for problem in problems] == [2, 1, 1]


def test_each_failure_says_since_when_it_has_failed(night):
    keys = ("failing_since", "last_good", "flaky_rate")
    assert [night.results["gtest"][key] for key in keys] == [BAD, GOOD, 0.125]
    assert [night.results["kernels/mul"][key] for key in keys] == [None, GOOD, 0]  # It is dirty.
    old = f"failing since commit {BAD[:12]}; last good commit {GOOD[:12]}; flaky in 12%"
    for text in (night.terminal, night.markdown):
        assert old in text and f"since this run, at commit {HEAD[:12]}" in text
    assert (night.json["branch"], night.json["dirty"]) == ("main", True)


def test_a_new_failure_of_a_clean_tree_fails_since_its_commit(tmp_path):
    reports = reports_of(failing(tmp_path, {"a": ""}, commit=HEAD))
    assert reports.results["a"]["failing_since"] == HEAD


def test_a_merged_case_is_repeated_as_its_own_shard_ran_it(tmp_path):
    own = Repeat(("npuflow", "run", "/other/host"), {"STATE": "/b"})
    run = StagedRun(tmp_path, [planned("a", "r", repeat=own)]).ran("a", 0, 1, Ending.FAILED)
    terminal = reports_of(run.finish()).terminal
    assert "STATE=/b npuflow run /other/host --exact-filter a" in terminal
    assert "STATE=/b npuflow debug /other/host a" in terminal


def test_the_terminal_offers_only_the_commands_that_help(night):
    commands = [line.strip() for line in night.terminal.splitlines() if "npuflow " in line]
    assert commands[:-1] == [
        "repeat: npuflow run /suites/kernels --exact-filter kernels/add",
        "bisect: npuflow bisect /suites/kernels kernels/add",
        "repeat: npuflow run /suites/kernels --exact-filter gtest",
        "debug: npuflow debug /suites/kernels gtest",
        "bisect: npuflow bisect /suites/kernels gtest",
    ]
    assert "--rerun-failed --results /" in commands[-1]


@pytest.mark.parametrize("name", ["a  b", "it's", "a\nb\x1b[1m", "##[error]'\\", "矩阵\t"])
def test_a_shell_reads_a_repeat_command_back_as_it_was_meant(tmp_path, name):
    command = ("sh", "-c", 'printf "%s\\0" "$STATE" "$@"', "sh")
    fields = {"repeat_command": command, "repeat_env": {"STATE": "a b"}, "repeat_end": ("--", "-x")}
    record = failing(tmp_path, {name: ""}, **fields).record()
    line = repeat_command(record, record.failures[0])
    words = subprocess.check_output(["bash", "-c", line]).decode().split("\0")
    assert words == ["a b", "--exact-filter", name, "--", "-x", ""]
    assert line.isprintable() and "##[" not in line


def test_inner_tests_are_in_every_report(night):
    tests = [(test["name"], test["status"]) for test in night.results["gtest"]["tests"]]
    assert tests == [("Add.Small", "PASS"), ("Add.Large", "FAIL"), ("Add.Half", "SKIP")]
    inner = night.junit.findall(".//testcase[@classname='gtest']")
    assert [[child.tag for child in test] for test in inner] == [[], ["failure"], ["skipped"]]
    assert "test Add.Large: expected 4, got 5" in night.terminal
    assert "| Add.Large | expected 4, got 5 |" in night.markdown


def test_an_expected_inner_failure_leaves_junit_green(tmp_path):
    run = StagedRun(tmp_path, [planned("known", "r"), planned("fine", "r")]).ran("fine", 0, 1)
    run.stage("known", "run", 1, 2, Ending.FAILED, card="0", tests=(InnerTest("t", "FAIL"),))
    junit = reports_of(run.ended("known", 2, Outcome.XFAILED).finish()).junit
    assert junit.find(".//testcase[@name='t']/skipped") is not None
    assert junit.find(".//failure") is None


def test_metrics_are_shown_and_a_drift_is_a_warning(night):
    result = night.results["allreduce"]
    assert (result["status"], result["metrics"]) == ("PASS", {"latency_us": 52.5})
    assert (result["tags"], result["cards"], result["card"]) == (["comm", "slow"], 2, "0,1")
    assert "Warning: latency_us of allreduce drifted to 52.5 (+31%)" in night.terminal
    assert "drifted to 52.5" in night.markdown


def test_a_stage_without_output_names_no_log(night):
    result = night.results["allreduce"]
    assert (result["log_file"], result["stage_log_files"]) == ("", [])
    assert ".log" not in night.junit.findtext(".//testcase[@name='allreduce']/system-out")


def test_the_trace_has_a_wide_run_on_each_card_and_a_track_for_each_share(night):
    tracks = {e["tid"]: e["args"]["name"] for e in night.trace if e["name"] == "thread_name"}
    runs = [(e["name"], tracks[e["tid"]]) for e in night.trace if e.get("cat") == "run"]
    assert [track for name, track in runs if name == "allreduce"] == ["card 0", "card 1"]
    assert [track for name, track in runs if "small" in name] == [
        f"card 2 share {number}" for number in (1, 2, 3)
    ]
    assert night.json["npu_stats"]["busy_s"] == 6 + 2 * 10 + 3 * 8 / 4 + 5


def test_an_inconclusive_attempt_is_no_failure_and_a_pass_keeps_its_reason(tmp_path):
    run = StagedRun(tmp_path, [planned("a", "r")])
    run.stage("a", "run", 0, 1, Ending.FAILED, card="0", inconclusive=True)
    run.stage("a", "run", 1, 2, card="0", attempt=2).ended("a", 2, reason="passes only alone")
    reports = reports_of(run.finish())
    assert reports.results["a"]["outcome"] == "passed"
    assert reports.results["a"]["earlier_attempts"][0]["inconclusive"]
    assert reports.junit.find(".//flakyFailure") is None
    assert "a: passes only alone" in reports.markdown


def test_added_cases_take_the_place_of_their_placeholder(tmp_path):
    run = StagedRun(tmp_path, [planned("lib", "b"), planned("tests", "r", needs=("lib",))])
    run.stage("lib", "build", 0, 1).ended("lib", 1)
    added = tuple(planned(name, "r", needs=("lib",)) for name in "xy")
    run.add(ev.CasesAdded(at_s=1, placeholder="tests", cases=added))
    reports = reports_of(run.ran("x", 1, 2).ran("y", 2, 3).finish())
    assert list(reports.results) == ["lib", "x", "y"]
    assert reports.terminal.endswith("3 passed, 0 failed, 0 skipped")


def test_a_repeat_gives_the_failure_rate_by_card_and_a_command_for_the_case_itself(tmp_path):
    copies = [planned(f"add #{number}", "r", repeat_of="add") for number in range(1, 8)]
    run = StagedRun(tmp_path, copies, cards=("0", "1"), kind="repeat")
    for number, copy in enumerate(copies[:6]):
        ending = Ending.FAILED if number in (1, 3) else Ending.PASSED
        run.ran(copy.id, number, number + 1, ending, card=str(number % 2))
    reports = reports_of(run.finish(Stop("stopped by SIGINT", 130)))
    (repeat,) = reports.json["repeats"]
    assert (repeat["case"], repeat["runs"], repeat["failures"]) == ("add", 6, 2)
    assert [(own["card"], own["failures"]) for own in repeat["cards"]] == [("0", 0), ("1", 2)]
    assert "2 of 6 (33%)\n  card 0: 0 of 3 (0%)\n  card 1: 2 of 3 (67%)" in reports.terminal
    assert "| add | 1 | 2 of 3 (67%) |" in reports.markdown and "2 of 3 (67%)" in reports.page
    assert reports.terminal.count("--exact-filter add\n") == reports.terminal.count("FAILED") == 1


def test_a_run_that_no_change_affects_is_green_and_says_why_in_every_report(tmp_path):
    reports = reports_of(StagedRun(tmp_path, [], changed_since="main").finish())
    reason = "No change since main affects a case."
    assert reason in reports.markdown and reason in reports.page and reason in reports.terminal
    assert reports.junit.findtext(".//skipped") == reason
    assert (reports.json["exit_code"], reports.json["results"]) == (0, [])


def test_a_failed_prepare_shows_its_error(tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "prepare~.log").write_text("fatal: no such remote\n" + "more\n" * 500)
    reports = reports_of(StagedRun(tmp_path, [planned("a")]).finish(Stop("prepare failed", 1)))
    for text in (reports.terminal, reports.markdown, reports.page):
        assert "fatal: no such remote" in text


def test_a_failure_of_no_case_makes_the_run_failed_and_not_stopped(tmp_path):
    run = StagedRun(tmp_path, [planned("a", "r")]).ran("a", 0, 1)
    reports = reports_of(run.add(ev.RunFailed(at_s=1, reason="coverage is 40%")).finish())
    assert "Failed (coverage is 40%)" in reports.markdown
    assert reports.junit.findtext(".//error") == "coverage is 40%"


def test_the_terminal_stays_short_when_hundreds_fail_each_in_its_own_way(tmp_path):
    outputs = {f"c{number}": f"error: code {number}\n" + "x\n" * 50 for number in range(400)}
    reports = reports_of(failing(tmp_path, outputs))
    assert len(reports.terminal.splitlines()) < 300 and len(reports.markdown) < 10_000
    assert "The report has 380 more failed cases." in reports.terminal


def test_a_hang_that_passed_on_another_card_is_reported_by_the_attempt_that_hung(tmp_path):
    run = StagedRun(tmp_path, [planned("a", "r")], cards=("0", "1"))
    run.stage("a", "run", 0, 9, Ending.TIMED_OUT, card="0", output=b"stuck in sync\n")
    run.stage("a", "run", 9, 10, card="1", attempt=2, output=b"all fine\n")
    reports = reports_of(run.ended("a", 10, Outcome.TIMED_OUT, "timeout").finish())
    result = reports.results["a"]
    assert (result["card"], result["rc"], result["earlier_attempts"][0]["card"]) == ("0", 124, "1")
    for text in (reports.terminal, reports.markdown, reports.junit.findtext(".//system-out")):
        assert "stuck in sync" in text and "all fine" not in text


def test_a_very_small_metric_keeps_its_digits(tmp_path):
    run = StagedRun(tmp_path, [planned("a", "r", usual_metrics={"error": 1.5e-9})])
    report = reports_of(run.ran("a", 0, 1, metrics={"error": 4.5e-9}).finish()).json
    (drift,) = report["health"]["changes"]["drifts"]
    assert (drift["usual"], drift["value"]) == (1.5e-9, 4.5e-9)
