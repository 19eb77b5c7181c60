"""The live view, and what GitHub Actions is told."""

import os
import subprocess
import sys

import pytest
from commands import npuflow, write_suite
from staged_runs import StagedRun, bad_night, planned

from npuflow.cli.live import LiveView, RunProgress, Terminal
from npuflow.cli.summary import print_summary
from npuflow.records import events as ev
from npuflow.records.outcomes import Ending
from npuflow.records.record import Record
from npuflow.reports.explanation import explain


def in_order(run):
    return sorted(run.events, key=lambda event: event.at_s)


def shown(run, capsys):
    with LiveView(Terminal()) as view:
        view.begin(Record(run.folder, run.start))
        for event in [run.start, *in_order(run)]:
            view.hear(event)
    return capsys.readouterr().out.splitlines()


def test_the_status_shows_a_wide_run_on_each_card_and_all_runs_of_a_shared_one(tmp_path):
    run = bad_night(tmp_path)
    progress = RunProgress(Record(tmp_path, run.start))
    for event in in_order(run):
        if event.at_s < 7:
            progress.apply(event)
    cards = [line.text.rpartition("  ")[2] for line in progress.status()[1:5]]
    assert cards == ["allreduce", "allreduce", "small0, small1, small2", "idle"]


def test_the_view_opens_with_the_commit_and_why_cases_were_chosen(tmp_path, capsys):
    heading, choice, *_ = shown(bad_night(tmp_path), capsys)
    assert heading.endswith("commit cccccccccccc on main with uncommitted changes")
    assert choice == "Chose shaky: src/shaky.cpp changed"


def test_a_large_run_of_added_cases_is_counted_rather_than_listed(tmp_path, capsys):
    cases = tuple(planned(f"t{number}", "r") for number in range(4000))
    run = StagedRun(tmp_path, [planned("tests", "r")])
    run.add(ev.CasesAdded(at_s=0, placeholder="tests", cases=cases))
    for at_s, case in enumerate(cases):
        run.ran(case.id, at_s, at_s + 1, Ending.FAILED if at_s % 2 else Ending.PASSED)
    lines = shown(run, capsys)
    assert len(lines) < 130 and "FAIL t1 (1.0 s)" in lines
    assert lines[-1] == "4000/4000 done  2000 passed  2000 failed  0 skipped"


def test_passes_that_come_in_batches_are_counted_too(tmp_path, capsys):
    run = StagedRun(tmp_path, [planned(f"t{number}", "r") for number in range(2100)])
    for first in range(0, 2100, 70):
        ids, zeros = tuple(f"t{first + number}" for number in range(70)), (0.0,) * 70
        times = {"at_s": 0, "starts_s": zeros, "durations_s": zeros}
        run.add(ev.BatchPassed(card="0", slot=0, cases=ids, **times))
    assert sum("/2100 done" in line for line in shown(run, capsys)) == 20


@pytest.mark.slow
def test_the_views_import_nothing_heavy_before_the_first_case():
    code = "import sys, npuflow.cli.summary, npuflow.reports.writer; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"rich", "jinja2", "npuflow.reports.explanation"} & set(modules)


@pytest.mark.slow
def test_github_gets_a_summary_and_annotations_and_no_command_of_a_users(tmp_path):
    name = "a,b::c 100% ##[add-mask]x"
    script = r"printf '::add-mask::x\n ##[group]y\nerror: 5%%\r::stop-commands::z\n'; exit 1"
    cases = [{"name": name, "run": script}, {"name": "::warning::fine", "run": "true"}]
    summary = tmp_path / "step-summary.md"
    summary.write_text("an earlier step")
    env = os.environ | {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(summary)}
    done = npuflow(*write_suite(tmp_path, cases), "--no-prefect", env=env)

    output = done.stdout + done.stderr
    (command,) = (line for line in output.splitlines() if line.lstrip().startswith("::"))
    assert command.startswith("::error title=a%2Cb%3A%3Ac 100%25 ## [add-mask]x failed::a,b::c")
    assert "%0ARepeat it with: npuflow run" in command and "##[" not in output
    assert summary.read_text() == f"an earlier step\n{(tmp_path / 'out/summary.md').read_text()}"


def test_a_job_summary_that_cannot_be_written_hides_no_verdict(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path))
    record = bad_night(tmp_path).record()
    print_summary(Terminal(), record, explain(record))
    output = capsys.readouterr().out
    assert "The job summary was not written" in output and "::warning title=" in output
    assert output.endswith("4 failed, 2 skipped\n")
