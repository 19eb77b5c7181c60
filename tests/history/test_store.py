import sqlite3
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest
from staged_runs import STARTED_AT, StagedRun, planned

from npuflow.history import database as history_file
from npuflow.history.database import history_path
from npuflow.history.store import History, recorded_suites
from npuflow.history.suite_identity import suite_key
from npuflow.records.home import home
from npuflow.records.outcomes import Ending, Outcome
from npuflow.scheduling.workload import Estimate
from npuflow.suites.case import STAGES, Stage


def night(number, *seconds, last=Ending.PASSED, case="add", kind="host"):
    """A run of one case, whose stages take `seconds` and whose last stage ends as `last`."""
    run = StagedRun(
        Path(),
        [planned(case), planned("never started")],
        run_id=f"night-{number}",
        started_at=STARTED_AT + timedelta(days=number),
        card_kind=kind,
    )
    now_s = 0
    for index, (stage, spent_s) in enumerate(zip(STAGES, seconds, strict=False), 1):
        ending = last if index == len(seconds) else Ending.PASSED
        run.stage(case, stage, now_s, now_s + spent_s, ending, peak_bytes=1000 * index)
        now_s += spent_s
    if last is not Ending.INTERRUPTED:
        run.ended(case, now_s, Outcome(last.value))
    return run.record()


@pytest.fixture
def history():
    return History("suite", "host", pytest.fail)


def test_reading_creates_nothing(history):
    assert history.past() == {}
    assert not home().exists()


def test_an_estimate_shrugs_off_an_outlier_and_follows_a_lasting_change(history):
    for number, run_s in enumerate([3, 90]):
        history.add(night(number, 10, run_s, 1))
    assert history.past()["add"].estimate == Estimate(10, 3, 1, memory_bytes=1000)
    for number in range(2, 12):
        history.add(night(number, 10, 3 if number < 9 else 7, 1))
    assert history.past()["add"].estimate.run_s == 7
    assert list(history.past()) == ["add"]


@pytest.mark.parametrize(
    ("seconds", "last"),
    [((9, 120), Ending.TIMED_OUT), ((9, 0.1), Ending.FAILED), ((9, 1098, 0.2), Ending.FAILED)],
)
def test_failures_teach_nothing_and_never_push_the_passes_out(history, seconds, last):
    history.add(night(0, 9, 3, 1))
    before = history.past()["add"]
    for number in range(1, 16):
        history.add(night(number, *seconds, last=last))
    after = history.past()["add"]
    assert (before.last_status, after.last_status) == ("PASS", "FAIL")
    assert after.estimate == before.estimate
    assert after.timeout_s(Stage.RUN) == before.timeout_s(Stage.RUN) == 60
    assert len(history.samples("add")) == 11


def test_the_learned_limit_tightens_with_evidence_and_covers_the_slowest_pass(history):
    history.add(night(0, 5, last=Ending.FAILED))
    assert history.past()["add"].estimate is None
    assert history.past()["add"].timeout_s(Stage.BUILD) is None
    for number, build_s in enumerate([300, 1, 1], 1):
        history.add(night(number, build_s, 3))
    past = history.past()["add"]
    assert [past.timeout_s(stage) for stage in STAGES] == [610, 40, None]


def test_a_resumed_run_replaces_its_first_half(history):
    history.add(night(0, 9, 1, last=Ending.INTERRUPTED))
    assert history.past()["add"].last_status is None
    history.add(night(0, 9, 3, 1))
    assert [sample.seconds for sample in history.samples("add")] == [[9, 3, 1]]


def test_suites_and_kinds_of_card_do_not_mix():
    History("a", "slow", pytest.fail).add(night(0, 1, 9))
    History("a", None, pytest.fail).add(night(1, 1, 2, kind="fast"))
    History("b", "slow", pytest.fail).add(night(2, 1, 5))

    def run_s(key, kind):
        return History(key, kind, pytest.fail).past()["add"].estimate.run_s

    assert [run_s("a", "slow"), run_s("a", "fast"), run_s("a", None)] == [9, 2, 2]
    assert History("b", "fast", pytest.fail).past() == {}


def test_what_nobody_has_run_for_half_a_year_is_forgotten(history, monkeypatch):
    History("other", "host", pytest.fail).add(night(0, 1))
    history.add(night(0, 1, case="removed"))
    later = time.time() + 200 * 86_400
    monkeypatch.setattr(time, "time", lambda: later)
    history.add(night(200, 1))
    assert [(suite.key, suite.cases) for suite in recorded_suites()] == [("suite", 1)]


def test_a_remembered_number_stays_until_it_is_replaced_or_zero(history):
    history.remember("cards", {"add": 2, "mul": 4})
    history.remember("device_memory_bytes", {"add": 80 << 30})
    assert history.past() == {}
    history.remember("cards", {"mul": 0, "sub": 8})
    assert history.facts("cards") == {"add": 2, "sub": 8}
    history.add(night(0, 1))
    assert history.facts("device_memory_bytes") == {"add": 80 << 30}
    assert History("suite", "another card", pytest.fail).facts("cards") == {}


def test_a_time_of_hours_is_kept(history):
    history.add(night(0, 1, 20_000))
    assert history.past()["add"].estimate.run_s == 20_000


def test_a_test_has_one_history_under_its_tool_and_under_an_entry():
    by_hand = History("folder", "host", pytest.fail)
    nightly = History("suite", "host", pytest.fail, {"unit/": "folder"})
    by_hand.add(night(0, 1, 3))
    by_hand.remember("cards", {"add": 2})
    assert nightly.past()["unit/add"].estimate.run_s == 3
    assert nightly.facts("cards") == {"unit/add": 2}
    nightly.add(night(1, 1, 5, case="unit/add", last=Ending.FAILED))
    nightly.add(night(2, 1, case="shell"))
    assert [sample.outcome for sample in by_hand.samples("add")] == ["passed", "failed"]
    assert by_hand.past().keys() == {"add"}
    assert History("suite", None, pytest.fail).samples("unit/add") == by_hand.samples("add")


def test_entries_that_run_a_test_in_two_ways_keep_their_own_histories():
    by_hand = History("folder", "host", pytest.fail)
    nightly = History("suite", "host", pytest.fail, {"fp16/": "folder", "fp32/": "folder"})
    by_hand.add(night(0, 1))
    nightly.add(night(1, 1, case="fp16/add"))
    nightly.add(night(2, 1, case="fp32/add", last=Ending.FAILED))
    assert len(by_hand.samples("add")) == len(nightly.samples("fp16/add")) == 1


def test_runs_that_write_at_once_lose_nothing(history):
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(history.add, [night(number, 1) for number in range(8)]))
    assert len(history.samples("add")) == 8


def change(statement):
    with closing(sqlite3.connect(history_path())) as db, db:
        db.execute(statement)


@pytest.mark.parametrize(
    "damage",
    [
        lambda: history_path().write_text("not a database" * 100),
        lambda: history_path().write_bytes(history_path().read_bytes()[:5000]),
        lambda: change("UPDATE runs SET marks = x'0102'"),
    ],
)
def test_a_broken_file_is_kept_aside_and_a_new_one_begins(damage):
    warnings = []
    history = History("suite", "host", warnings.append)
    history.add(night(0, 1))
    damage()
    broken = history_path().read_bytes()
    history.past()
    assert history.add(night(1, 2))
    assert history.past()["add"].estimate.build_s == 2
    (aside,) = home().glob("*.broken-*")
    assert aside.read_bytes() == broken
    assert [aside.name in warning for warning in warnings] == [True]


@pytest.mark.parametrize("statement", ["DROP TABLE runs", "DELETE FROM figures"])
def test_a_sound_file_that_is_not_understood_stays_in_place(history, statement):
    history.add(night(0, 1))
    change(statement)
    before, warnings = history_path().read_bytes(), []
    assert History("suite", "host", warnings.append).past() == {}
    assert ["without the history" in warning for warning in warnings] == [True]
    assert history_path().read_bytes() == before


def test_a_mistake_in_a_reader_costs_no_history(history):
    history.add(night(0, 1))
    assert History("suite", "host", print).read(lambda table: table.case_ids[99]) is None
    assert len(history.samples("add")) == 1


def test_runs_that_find_a_broken_file_at_once_set_it_aside_once():
    home().mkdir()
    history_path().write_text("not a database" * 100)
    history = History("suite", "host", print)
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(history.add, [night(number, 1) for number in range(8)]))
    assert len(history.samples("add")) == 8 and len(list(home().glob("*.broken-*"))) == 1


def test_a_newer_version_is_left_alone(history):
    history.add(night(0, 1))
    change("PRAGMA user_version = 99")
    before, warnings = history_path().read_bytes(), []
    older = History("suite", "host", warnings.append)
    assert (older.past(), older.add(night(1, 2))) == ({}, False)
    assert ["version 99" in warning for warning in warnings] == [True]
    assert history_path().read_bytes() == before


def test_a_busy_file_is_not_taken_for_a_broken_one(history, monkeypatch):
    monkeypatch.setattr(history_file, "BUSY_TIMEOUT_S", 0.01)
    history.add(night(0, 1))
    warnings = []
    with closing(sqlite3.connect(history_path())) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert not History("suite", "host", warnings.append).add(night(1, 2))
    assert "locked" in warnings[0]
    assert len(history.samples("add")) == 1


def test_a_home_that_cannot_be_made_only_warns():
    home().write_text("a file")
    warnings = []
    assert not History("suite", "host", warnings.append).add(night(0, 1))
    assert "cannot be written" in warnings[0]


def git(*arguments):
    identity = ["-c", "user.name=t", "-c", "user.email=t@example.com"]
    subprocess.run(["git", *identity, *arguments], check=True, capture_output=True)


def test_worktrees_and_clones_share_a_key_and_strangers_do_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    git("init", "main")
    git("-C", "main", "commit", "--allow-empty", "-m", "start")
    git("-C", "main", "worktree", "add", "../tree")
    git("clone", "main", "clone")
    git("init", "stranger")

    def key(folder):
        return suite_key("tests", Path(folder, "npuflow.yaml"))

    assert key("main") == key("tree") == key("clone")
    assert len({key(folder) for folder in ("main", "main/sub", "stranger", "a", "b")}) == 5


@pytest.mark.parametrize(
    "url",
    [
        "https://ci:secret@git.example.com/team/ops.git",
        "git@git.example.com:team/ops.git",
        "ssh://git@Git.example.com:2222/team/ops/",
    ],
)
def test_a_key_names_the_origin_without_protocol_or_credentials(tmp_path, url):
    git("init", tmp_path)
    git("-C", tmp_path, "remote", "add", "origin", url)
    assert suite_key("x", tmp_path / "npuflow.yaml") == "git.example.com/team/ops:npuflow.yaml"
