"""A run begins on a draft, and its journal ends with the plan that `npuflow plan` shows."""

import json
import random

import pytest
from commands import npuflow, write_suite

from npuflow.records.events import Replanned, StageStarted
from npuflow.records.journal import JOURNAL_NAME, JournalTail, read_record

pytestmark = pytest.mark.slow


def timed_suite(folder, longest_s):
    """The arguments that plan 45 cases with timings, which take no time at all."""
    rng, names = random.Random(0), [f"case{number}" for number in range(45)]
    stages = dict.fromkeys(("build", "run", "verify"), "true")
    write_suite(folder, [{"name": name, **stages} for name in names])
    rows = [("example", "build_s", "run_s", "verify_s")]
    rows += [(name, *(f"{rng.uniform(0.01, longest_s):.3f}" for _ in stages)) for name in names]
    (folder / "timings.tsv").write_text("".join("\t".join(row) + "\n" for row in rows))
    pools = ("--cards", "0,1", "--jobs", "2")
    return folder, *pools, "--no-history", "--schedule-report", folder / "timings.tsv"


def run(folder, *args):
    done = npuflow("run", *args, "--no-prefect", "--results", folder / "out")
    assert done.returncode == 0, done.stdout + done.stderr
    return JournalTail(folder / "out").read()


@pytest.mark.parametrize("longest_s", [0.6, 0.1])
def test_the_first_build_starts_on_a_draft_and_the_journal_gets_the_final_plan(tmp_path, longest_s):
    args = timed_suite(tmp_path, longest_s)
    plan = json.loads(npuflow("plan", *args, "--json").stdout)
    events = run(tmp_path, *args)

    kinds = list(map(type, events))
    assert kinds.index(StageStarted) < kinds.index(Replanned)
    start = read_record(tmp_path / "out").start
    assert events[0].is_draft and not start.is_draft
    assert list(start.order) == plan["order"] != list(events[0].order)
    assert start.predicted_s == pytest.approx(plan["makespan_s"], abs=0.001)
    assert bool(start.batches) == events[0].awaits_batches == (longest_s == 0.1)


def test_an_exported_schedule_is_the_final_one(tmp_path):
    args = timed_suite(tmp_path, 0.6)
    npuflow("plan", *args, "--export-schedule", tmp_path / "planned.txt")
    events = run(tmp_path, *args, "--export-schedule", tmp_path / "run.txt")
    assert (tmp_path / "run.txt").read_text() == (tmp_path / "planned.txt").read_text()
    assert not events[0].is_draft


@pytest.mark.parametrize(("ended", "has_batches"), [(1, True), (40, False)])
def test_a_run_that_was_killed_on_its_draft_gets_a_final_plan_when_it_is_resumed(
    tmp_path, ended, has_batches
):
    args = timed_suite(tmp_path, 0.1)
    run(tmp_path, *args)
    # What is left decides the plan, so the cut goes by name, and not by which cases ended first.
    names = {f"case{number}" for number in range(ended)}
    journal = tmp_path / "out" / JOURNAL_NAME
    first, *lines = journal.read_text().splitlines(keepends=True)
    journal.write_text(first + "".join(x for x in lines if json.loads(x).get("case") in names))
    killed = read_record(tmp_path / "out")
    assert killed.start.is_draft and killed.summary["PASS"] == ended

    run(tmp_path, *args, "--resume")
    record = read_record(tmp_path / "out")
    assert record.summary["PASS"] == 45 and not record.start.is_draft
    assert bool(record.start.batches) == has_batches
    assert set(record.start.order[:ended]) == names
    assert sorted(record.start.order) == sorted(record.cases)
    assert record.start.predicted_s == killed.start.predicted_s


def test_a_run_whose_search_dies_goes_on_with_its_draft(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if 'npuflow.runner.planning.search_process' in sys.orig_argv: os._exit(9)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    first = run(tmp_path, *timed_suite(tmp_path, 0.6))[0]
    record = read_record(tmp_path / "out")
    assert record.start.order == first.order and not record.start.is_draft
    assert any("search for a better order has failed" in n.message for n in record.notices)
