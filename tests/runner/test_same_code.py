"""A result belongs to one commit and one set of uncommitted edits."""

import sys
import time
from dataclasses import replace

import pytest
from bad_nights import arguments, case, finish, names_run
from commands import background, eventually, results_of
from git_repos import commit_all, git
from staged_runs import StagedRun, planned

from npuflow.records.edits import differing_files, edits_digest
from npuflow.records.events import EditsFound
from npuflow.records.journal import read_record
from npuflow.runner.git.state import GitState
from npuflow.runner.selection.same_code import outdated_passes
from npuflow.sources.pytest.source import PytestEntry
from npuflow.sources.source import one_entry_suite
from npuflow.suites.errors import InputError
from npuflow.suites.fingerprint import suite_fingerprint

TICK_S = 0.02
"""More than a step of the disk's clock."""


@pytest.fixture
def top(tmp_path):
    files = {"kernel.c": "one", "golden.bin": "", ".gitignore": "ignored*\nout\nran\n*.hung"}
    commit_all(tmp_path / "top", [("main", files, ())])
    return tmp_path / "top"


def looked_at(top):
    time.sleep(TICK_S)
    state = GitState(top)
    state.look_for_edits(pytest.fail)
    state.edits.result()
    return state


def stopped_run(top, meanwhile=lambda: None, **facts):
    """Its case "early" passes, then `meanwhile` is called, and then "late" passes."""
    state = looked_at(top)
    began_s = time.time()
    time.sleep(TICK_S)
    meanwhile()
    time.sleep(TICK_S)
    now_s = time.time() - began_s
    cases = [planned(name, "r") for name in ("early", "late", "unfinished")]
    run = StagedRun(top, cases, commit=state.head.commit, **facts)
    run.stage("early", "run", 0, 0, card="0").ended("early", 0)
    record = run.stage("late", "run", 0, now_s, card="0").ended("late", now_s).finish().record()
    files, since_s = state.edits.result(), state.since_epoch_s
    record.apply(EditsFound(at_s=0, at_epoch_s=began_s, since_epoch_s=since_s, files=files))
    time.sleep(TICK_S)
    return record


@pytest.mark.parametrize(
    "change",
    [
        lambda top: (top / "kernel.c").write_text("three"),
        lambda top: git(top, "checkout", "kernel.c"),
        lambda top: (top / "kernel.c").chmod(0o755),
        lambda top: (top / "golden.bin").unlink(),
        lambda top: (top / "conftest.py").touch(),
        lambda top: git(top, "commit", "-qam", "Another"),
    ],
)
def test_a_change_after_the_run_stopped_is_other_code(top, change):
    (top / "kernel.c").write_text("two")
    record = stopped_run(top)
    assert outdated_passes(record, looked_at(top), pytest.fail) == set()
    change(top)
    with pytest.raises(InputError, match="belong to other code"):
        outdated_passes(record, looked_at(top), print)


def test_what_the_run_wrote_and_what_is_no_code_are_no_edits(top):
    record = stopped_run(top, (top / "generated.h").touch)
    for name in ("ignored.py", "notes.txt", "venv/pyvenv.cfg", "venv/site.py"):
        (top / name).parent.mkdir(exist_ok=True)
        (top / name).touch()
    (top / "kernel.c").touch()
    assert outdated_passes(record, looked_at(top), pytest.fail) == set()
    assert edits_digest(record) == ""


def test_a_case_that_passed_before_a_tracked_file_changed_runs_again(top):
    record = stopped_run(top, lambda: (top / "kernel.c").write_text("two"))
    assert outdated_passes(record, looked_at(top), print) == {"early"}


def test_a_resume_that_cannot_compare_goes_ahead_and_says_so(top, tmp_path):
    said = []
    old = StagedRun(top, [planned("a")], commit=GitState(top).head.commit).record()
    old.start = replace(old.start, version=2)
    assert outdated_passes(old, looked_at(top), said.append) == set()
    outside = StagedRun(tmp_path, [planned("a")], commit=None).record()
    assert outdated_passes(outside, GitState(tmp_path), said.append) == set()
    assert "cannot be compared" in said[0] and "no git commit" in said[1]


def test_shards_differ_by_a_user_s_edit_and_not_by_what_one_of_them_wrote(top):
    first, second = stopped_run(top, (top / "generated.h").touch), stopped_run(top)
    assert differing_files([first, second]) == []
    (top / "kernel.c").write_text("two")
    third = stopped_run(top)
    assert differing_files([first, third]) == ["kernel.c"]
    assert edits_digest(second) != edits_digest(third)


def test_where_a_tool_writes_its_reports_is_no_part_of_the_suite(tmp_path):
    def fingerprint(*args):
        settings = PytestEntry.model_construct(args=args)
        return suite_fingerprint(one_entry_suite("pytest", settings, tmp_path, (), ()))

    plain = fingerprint("tests")
    assert plain == fingerprint("--junitxml=1.xml", "tests") == fingerprint("--html", "a", "tests")
    assert plain != fingerprint("tests", "-k", "add")


@pytest.mark.slow
def test_a_run_during_which_another_commit_is_checked_out_has_no_verdict(top):
    git(top, "checkout", "-qb", "other")
    (top / "kernel.c").write_text("two")
    git(top, "commit", "-qam", "Another")
    args = arguments(top, [case("a", "git checkout -q main")])
    done = finish(*args, exit_code=2)
    assert "another commit was checked out" in done.stdout
    git(top, "checkout", "-q", "other")
    finish(*args, "--resume", exit_code=1)


@pytest.mark.slow
def test_results_are_not_a_clean_commit_s_if_its_code_changes_during_the_run(top):
    done = finish(*arguments(top, [case("a", "echo | tee kernel.c golden.bin")]), exit_code=0)
    assert '"kernel.c" changed while' in done.stdout + done.stderr
    assert read_record(top / "out").start.dirty


LEAKS = """
import os, time, pytest

@pytest.fixture(scope="module")
def pool():
    buffers = []
    yield buffers
    assert not buffers

def test_leaks(pool):
    pool.append(1)

def test_hangs_once():
    if not os.path.exists("test.hung"):
        open("test.hung", "w").close()
        time.sleep(300)
"""


@pytest.mark.slow
def test_a_resume_refuses_an_edit_and_tears_down_what_a_passed_test_used(top):
    (top / "test_pool.py").write_text(LEAKS)
    cases = [
        case("first"),
        {"name": "unit", "pytest": {"python": sys.executable}, "after": "first"},
    ]
    args, journal = arguments(top, cases), top / "out" / "journal.jsonl"
    with background(*args):
        eventually((top / "test.hung").exists)
        eventually(lambda: journal.read_text().count('"case_ended"') == 2)
    (top / "kernel.c").write_text("two")
    assert '"kernel.c" changed after' in finish(*args, "--resume", exit_code=2).stderr
    (top / "kernel.c").write_text("one\n")
    finish(*args, "--resume", exit_code=1)
    assert results_of(top)["unit/test_pool.py::test_leaks"]["status"] == "PASS"
    assert names_run(top) == ["first"]


@pytest.mark.slow
def test_a_resume_repeats_a_session_that_judges_its_tests_together(top):
    fixture, _, tests = LEAKS.replace("module", "session").partition("def test_leaks")
    (top / "conftest.py").write_text(fixture.replace("assert not", "assert"))
    (top / "test_a.py").write_text("def test_fills(pool): pool.append(1)")
    (top / "test_b.py").write_text("import os, time" + tests.partition("append(1)")[2])
    args = arguments(top, [{"name": "unit", "pytest": {"python": sys.executable}}])
    with background(*args):
        eventually((top / "test.hung").exists)
        eventually(lambda: '"case_ended"' in (top / "out" / "journal.jsonl").read_text())
    finish(*args, "--resume", exit_code=0)
