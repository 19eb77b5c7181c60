"""A run owns its results folder, removes only what runs wrote, and forgets no failure."""

import json
import time

import pytest
from bad_nights import arguments, case, finish, names_run, until
from commands import background, eventually
from staged_runs import StagedRun, planned

from npuflow.records.outcomes import Ending, Outcome
from npuflow.runner.results.folder import claim
from npuflow.runner.results.note import unfixed_after, writing_in
from npuflow.suites.errors import InputError


def write(path, text="the user's"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def next_tick(folder):
    """A disk's clock moves in steps of some milliseconds."""
    probe = folder.with_name("clock")
    probe.touch()
    before_ns = probe.stat().st_mtime_ns
    while probe.stat().st_mtime_ns == before_ns:
        time.sleep(0.001)
        probe.touch()


def run_in(folder, name, dry_run=False):
    folder.mkdir(exist_ok=True)
    next_tick(folder)
    note = claim(folder, print)
    note.dry_run = dry_run
    next_tick(folder)
    with writing_in(folder, note):
        for file in ("journal.jsonl", "report.json", f"logs/{name}.log", f"work/{name}/built"):
            write(folder / file, name)
    next_tick(folder)


def texts_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name[0] != ".")
    return sorted(path.read_text() for path in files)


@pytest.mark.parametrize("name", ["summary.md", "junit.xml", "logs/train.log", "work/thesis.tex"])
def test_a_folder_whose_files_a_first_run_would_replace_is_refused(tmp_path, name):
    write(tmp_path / name)
    with pytest.raises(InputError, match=f"{name} is not from an npuflow run"):
        claim(tmp_path, print)


@pytest.mark.parametrize(
    "name",
    [
        *("notes.txt", "report.json", "logs/mine.log", "logs/1.log", "work/1/notes.txt"),
        *("previous", "previous/thesis.tex", "previous/logs/note", "previous/report.json/note"),
    ],
)
def test_what_a_user_adds_or_changes_outlasts_every_later_run(tmp_path, name):
    folder = tmp_path / "out"
    run_in(folder, "1")
    write(folder / name)
    for number in "234":
        run_in(folder, number)
    assert texts_in(folder) == [*"33334444", "the user's"]
    assert (folder / "previous" / "report.json").read_text() == "3"


def test_dry_runs_do_not_push_out_the_last_real_one(tmp_path):
    run_in(tmp_path / "out", "1")
    for number in "23":
        run_in(tmp_path / "out", number, dry_run=True)
    assert texts_in(tmp_path / "out") == [*"11113333"]


def test_a_link_in_place_of_previous_is_not_followed(tmp_path):
    for name in ("out", "archive"):
        run_in(tmp_path / name, name)
    (tmp_path / "out" / "previous").symlink_to(tmp_path / "archive")
    with pytest.raises(InputError, match="is a link"):
        claim(tmp_path / "out", print)


@pytest.mark.parametrize(
    ("outcome", "kind", "unfixed"),
    [
        (Outcome.PASSED, "partial", ["mul"]),
        (Outcome.SKIPPED, "partial", ["add", "mul"]),
        (Outcome.FAILED, "partial", ["add", "mul"]),
        (None, "partial", ["add", "mul"]),
        (Outcome.PASSED, "full", []),
    ],
)
def test_a_failure_is_forgotten_once_it_passes_or_leaves_the_suite(
    tmp_path, outcome, kind, unfixed
):
    run = StagedRun(tmp_path, [planned("add", "r")], kind=kind)
    if outcome:
        run.stage("add", "run", 0, 1, Ending(outcome.value), card="0").ended("add", 1, outcome)
    assert unfixed_after(run.finish().record(), ["add", "mul"]) == unfixed


@pytest.mark.slow
def test_rerun_failed_outlasts_a_filtered_run_and_no_green_file_outlasts_a_refusal(tmp_path):
    args = arguments(tmp_path, [case("add", "[ -e fixed ]"), case("mul", "false")])
    finish(*args, exit_code=1)
    (tmp_path / "fixed").touch()
    finish(*args, "--filter", "add", exit_code=0)
    finish(*args, "--no-such-flag", exit_code=2)
    assert not list((tmp_path / "out").glob("[jr]*"))
    assert json.loads((tmp_path / "out/previous/report.json").read_text())["exit_code"] == 0
    finish(*args, "--rerun-failed", exit_code=1)
    assert names_run(tmp_path) == ["add", "mul", "add", "mul"]


@pytest.mark.slow
def test_a_resume_never_answers_for_a_killed_run_with_the_green_one_before_it(tmp_path):
    script = tmp_path / "env.sh"
    script.write_text("")
    run, suite, _, _, *flags = arguments(tmp_path, [case("a")], env_script="env.sh")
    finish(run, suite, *flags, cwd=tmp_path, exit_code=0)
    script.write_text(f"touch {tmp_path}/began; {until(tmp_path / 'go')}")
    with background(run, suite, *flags, cwd=tmp_path):
        eventually((tmp_path / "began").exists)
    (tmp_path / "go").touch()
    done = finish(run, suite, *flags, "--resume", cwd=tmp_path, exit_code=0)
    assert "starts anew" in done.stderr and names_run(tmp_path) == ["a", "a"]
