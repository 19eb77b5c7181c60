"""Which earlier result a case is compared with, and what stays known of it."""

import itertools
import time
from pathlib import Path

import pytest
from staged_runs import StagedRun, planned

from npuflow.history import retention
from npuflow.history.database import history_path
from npuflow.history.runs import Run, Viewpoint
from npuflow.history.samples import Sample
from npuflow.history.store import History
from npuflow.records.outcomes import Ending, Outcome

NIGHTLY = Viewpoint("main", "main", is_full=True)


class Nights:
    def __init__(self):
        self.history, self._clock = History("suite", "host", pytest.fail), itertools.count()

    def add(self, commit, outcome, branch="main", run_s=1, metrics=None, cases=("add",), **facts):
        at = next(self._clock)
        seconds = (None, run_s if Outcome(outcome).status == "PASS" else None, None)
        sample = Sample(str(at), at, outcome, seconds, 0, metrics)
        run = Run(str(at), at, commit, branch, "main", **facts)
        assert self.history.add_run(run, dict.fromkeys(cases, sample), "host")
        return self

    def past(self, viewpoint=NIGHTLY):
        return self.history.past(viewpoint)["add"]

    def standing(self, viewpoint=NIGHTLY):
        past = self.past(viewpoint)
        return past.last_status, past.failing_since, past.last_good

    def runs(self):
        return self.history.read(lambda table: [row.run for row in table.rows()])


@pytest.fixture
def nights():
    return Nights()


def test_a_failure_dates_from_the_first_in_its_row_whatever_nights_did_not_reach_it(nights):
    for commit, outcome in enumerate(["failed", "flaky", "blocked", "timed_out", "not_run"]):
        nights.add(f"c{commit}", outcome)
    assert nights.add("c5", "failed").add("c6", "skipped").standing() == ("FAIL", "c3", "c1")
    assert nights.past().flaky_rate == 0.25
    assert nights.add("c7", "passed").standing() == ("PASS", None, "c7")
    assert nights.past().failed_recently


def test_a_branch_is_compared_with_itself_or_else_with_the_default_branch(nights):
    side = NIGHTLY._replace(branch="side")
    nights.add("c1", "passed").add("o1", "failed", "other")
    assert nights.standing(side) == nights.standing() == ("PASS", None, "c1")
    nights.add("s1", "failed", "side").add("c2", "passed").add("c3", "failed")
    assert nights.standing(side) == ("FAIL", "s1", "c1")
    assert nights.standing() == nights.standing(Viewpoint()) == ("FAIL", "c3", "c2")


def test_another_branch_s_times_make_a_plan_but_are_never_the_usual_ones(nights):
    nights.add("s1", "passed", "side", run_s=50, metrics={"us": 9})
    assert nights.past().estimate.run_s == 50
    assert (nights.past().usual, nights.past().usual_metrics) == (None, {})
    for value in (2, 4, 3):
        nights.add("c1", "passed", run_s=value, metrics={"us": value / 2})
    for _ in range(5):
        nights.add("s2", "passed", "side", run_s=50, metrics={"us": 9})
    assert (nights.past().usual.run_s, nights.past().usual_metrics) == (3, {"us": 1.5})


@pytest.mark.parametrize(
    "facts",
    [
        {"kind": "partial"},
        {"kind": "repeat"},
        {"kind": "bisect"},
        {"kind": "partial", "builds_only": True},
        {"dirty": True},
        {"branch": None},
    ],
)
def test_a_pass_by_hand_does_not_end_the_nightly_s_row_of_failures(nights, facts):
    nights.add("c1", "passed").add("c2", "failed").add("c2", "passed", **facts)
    assert nights.standing() == nights.standing(Viewpoint("main")) == ("FAIL", "c2", "c1")


def test_someone_at_work_is_compared_with_their_last_try_which_blames_no_commit(nights):
    nights.add("c1", "passed").add("c1", "failed", kind="partial", dirty=True)
    assert nights.standing(Viewpoint("main", dirty=True)) == ("FAIL", None, "c1")
    nights.add("c2", "failed", kind="partial")
    assert nights.standing(Viewpoint("main")) == ("FAIL", "c2", "c1")


def test_repeats_that_disagree_are_one_flaky_result_of_their_case(nights):
    run = StagedRun(
        Path(), [planned(f"add #{n}", "r", repeat_of="add") for n in (1, 2)], kind="repeat"
    )
    run.stage("add #1", "run", 0, 1, card="0").ended("add #1", 1)
    run.stage("add #2", "run", 1, 2, Ending.FAILED, card="0").ended("add #2", 2, Outcome.FAILED)
    nights.add("c1", "passed").history.add(run.record())
    assert nights.history.past().keys() == {"add"}
    assert (nights.past().flaky_rate, nights.past().last_status) == (0.5, "PASS")


def test_a_case_that_passes_and_fails_on_one_clean_commit_is_flaky(nights):
    nights.add("c1", "passed").add("c2", "failed").add("c2", "failed")
    nights.add("c2", "passed", dirty=True).add("c2", "passed", edits="a new file")
    assert nights.past().flaky_rate == 0
    assert nights.add("c2", "passed", kind="partial").past().flaky_rate == round(1 / 6, 4)


def test_a_machine_that_broke_for_good_does_not_make_a_case_flakier_every_night(nights):
    nights.add("c1", "passed")
    for _ in range(9):
        nights.add("c1", "failed")
    assert nights.past().flaky_rate == 0.1


def test_the_usual_setup_is_the_middle_of_the_latest_runs(nights):
    assert nights.history.usual_setup_s() == 0
    for setup_s in (60, 60, 60, 1, 2, 3, 4):
        nights.add("c1", "passed", setup_s=setup_s).add("c1", "passed", setup_s=90, kind="bisect")
    assert nights.history.usual_setup_s() == 3


def test_shards_are_one_run_whose_card_use_counts_a_shared_card_once(nights):
    first = StagedRun(Path(), [planned("a", "r"), planned("b", "r")], run_id="1")
    first.stage("a", "run", 0, 3, card="0").stage("b", "run", 1, 4, card="0").ended("a", 4)
    second = StagedRun(Path(), [planned("c", "r")], run_id="2")
    second.stage("c", "run", 2, 4, card="0").ended("c", 4)
    nights.history.add_shards(first.start, [first.record(), second.record()])
    assert [(run.wall_s, run.card_use) for run in nights.runs()] == [(4, 0.75)]
    assert nights.history.past().keys() == {"a", "b", "c"}


@pytest.fixture
def small_quota(monkeypatch):
    monkeypatch.setattr(retention, "MOST_RUNS", retention.FEWEST_RUNS)
    return retention.FEWEST_RUNS


def test_old_runs_go_but_not_those_that_say_when_a_case_broke(nights, small_quota):
    nights.add("c0", "passed", run_s=7)
    for night in range(1, 3 * small_quota):
        nights.add(f"c{night}", "failed").add(f"s{night}", "failed", "side")
    assert len(nights.runs()) == 2 * small_quota + 2
    assert nights.standing() == ("FAIL", "c1", "c0")
    assert nights.past().estimate.run_s == 7


@pytest.mark.slow
def test_the_file_stops_growing_even_if_every_run_has_new_names(nights, small_quota):
    sizes = []
    for night in range(6 * small_quota):
        nights.add("c", "passed", run_s=night + 1, cases=[f"{night}/{n}" for n in range(200)])
        sizes.append(history_path().stat().st_size)
    assert sizes[-1] <= 1.2 * sizes[3 * small_quota]
    past = nights.history.past()
    assert len(past) == 200 * 2 * small_quota
    assert all(known.estimate.run_s == int(name.split("/")[0]) + 1 for name, known in past.items())


def test_partial_runs_leave_each_case_its_last_run_until_a_full_run_lacks_it(small_quota):
    history, now_s = History("suite", "host", pytest.fail), int(time.time())

    def add(number, cases, kind):
        sample = Sample(str(number), now_s + number, "passed", (None, number + 1, None))
        run = Run(str(number), now_s + number, "c1", "main", kind=kind)
        history.add_run(run, dict.fromkeys(cases, sample), "host")

    count = 3 * small_quota
    for number in range(count):
        add(number, [f"case {number}"], "partial")
    history.remember("cards", {"case 0": 2})
    past = history.past()
    assert len(history.read(lambda table: table.rows())) < count
    assert [known.last_run_epoch_s - now_s for known in past.values()] == list(range(count))
    assert [known.estimate.run_s - 1 for known in past.values()] == list(range(count))
    add(count, ["case 1"], "full")
    add(count + 1, ["new"], "full")
    assert "case 0" not in history.past() and history.facts("cards") == {}


def test_a_file_that_could_not_be_collected_stops_failing_once_its_tests_run(nights, tmp_path):
    nights.add("c1", "failed")
    cases = [planned(f"{name}::test", "r", family=name) for name in ("add", "other")]
    run = StagedRun(tmp_path, cases, commit="c2", branch="main")
    for case in cases:
        run.stage(case.id, "run", 0, 1, card="0").ended(case.id, 1, Outcome.PASSED)
    nights.history.add(run.record())
    assert nights.standing() == ("PASS", None, "c2")
    assert "other" not in nights.history.past()
