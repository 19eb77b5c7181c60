"""Retries, expected failures, limits and stopping early."""

import time

import pytest
from bad_nights import arguments, case, finish, junit_of, names_run, outcomes
from commands import results_of

from npuflow.history.runs import Run
from npuflow.history.samples import Sample
from npuflow.history.store import History
from npuflow.history.suite_identity import suite_key

pytestmark = pytest.mark.slow


def second_time(name):
    return f"[ -e {name}.tried ] || {{ touch {name}.tried; false; }}"


def test_flaky_expected_and_skipped_cases_leave_a_run_green(tmp_path):
    cases = [
        case("flaky", second_time("run"), build="echo >> builds"),
        case("flaky verify", verify=second_time("verify"), retries=3),
        case("dependent", needs=["flaky"]),
        case("known", "false", xfail="bug 12"),
        case("after known", needs=["known"]),
        case("off", skip="no such chip here"),
    ]
    done = finish(*arguments(tmp_path, cases, "0,1"), "--retries", 1, exit_code=0)
    assert outcomes(tmp_path) == {
        "flaky": "flaky",
        "flaky verify": "flaky",
        "dependent": "passed",
        "known": "xfailed",
        "after known": "blocked",
        "off": "skipped",
    }
    assert names_run(tmp_path).count("known") == 1 and "2 flaky" in done.stdout
    assert (tmp_path / "builds").read_text() == "\n\n"
    junit = junit_of(tmp_path)
    assert [child.tag for child in junit["flaky"]] == ["flakyFailure", "system-out"]
    assert "bug 12" in junit["known"].find("skipped").get("message")
    assert "no such chip" in junit["off"].find("skipped").get("message")


def test_an_unexpected_pass_spent_retries_and_each_stages_limit_are_failures(tmp_path):
    cases = [
        case("fixed", xfail="bug 12"),
        case("no retry", second_time("run"), retries=0),
        case("broken", "false"),
        case("slow build", build="sleep 300", build_timeout=0.2, retries=0),
        {"name": "slow verify", "verify": ["sleep 0.4"] * 50, "verify_timeout": 1, "retries": 0},
    ]
    finish(*arguments(tmp_path, cases), "--retries", 2, exit_code=1)
    assert outcomes(tmp_path) == {
        "fixed": "xpassed",
        "no retry": "failed",
        "broken": "failed",
        "slow build": "timed_out",
        "slow verify": "timed_out",
    }
    assert sorted(names_run(tmp_path)) == ["broken"] * 3 + ["fixed", "no retry"]
    assert all(each.find("failure") is not None for each in junit_of(tmp_path).values())


def test_a_learned_limit_ends_a_hang_which_stays_out_of_the_history(tmp_path):
    args = arguments(tmp_path, [case("hangs", "sleep 300", timeout="auto")])
    history = History(suite_key(tmp_path.name, tmp_path / "npuflow.yaml"), "host", print)
    for night in range(3):
        sample = Sample(str(night), time.time(), "passed", (None, 0.01, None))
        history.add_run(Run(sample.run_id, sample.at_epoch_s), {"hangs": sample}, "host")
    before = history.past()["hangs"]
    finish(*args, exit_code=1)
    detail = results_of(tmp_path)["hangs"]["detail"]
    assert detail.endswith("still running after 10 s, the limit learned from its history")
    after = history.past()["hangs"]
    assert (after.estimate, after.passes_us) == (before.estimate, before.passes_us)
    assert after.last_status == "FAIL"


def test_max_failures_ends_what_runs_and_reports_the_rest_as_not_run(tmp_path):
    cases = [case("long", "sleep 300"), *(case(f"bad {n}", "false") for n in range(8))]
    done = finish(*arguments(tmp_path, cases, "0,1"), "--max-failures", 2, exit_code=1)
    assert sorted(outcomes(tmp_path).values()) == ["failed"] * 2 + ["not_run"] * 7
    assert len(names_run(tmp_path)) <= 3 and "--max-failures 2 was reached" in done.stdout
