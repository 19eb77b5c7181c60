import subprocess
import sys
import tempfile
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
from chaos import play
from chaos_plan import ENTRY, Fault, Plan, command
from process_marks import planted

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("chaos.py")

NO_SWEEP = """
from npuflow.processes.supervised import Supervised
sweep = Supervised.sweep
Supervised.sweep = lambda self, *seen: self.rc is not None or sweep(self, *seen)
"""
EVERY_EXIT_IS_0 = """
from npuflow.processes.supervised import Supervised
exited = Supervised.exited
Supervised.exited = lambda self, status, peak_bytes: exited(self, 0, peak_bytes)
"""
RESUME_FORGETS = """
from npuflow.records import journal
read_record = journal.read_record
def forgetful(folder):
    record = read_record(folder)
    for case in record.cases.values():
        case.ended = None
    return record
journal.read_record = forgetful
"""


EVERY_FAILURE_IS_RETRIED = """
from npuflow.runner.retries.policy import RetryPolicy
RetryPolicy._retries_of = lambda self, case: 1
"""
RESUME_SEES_NO_EDIT = """
import npuflow.runner.run
npuflow.runner.run.outdated_passes = lambda *_: set()
"""


def in_a_row(*habits, **keys):
    """Each of these cases starts when the one before it has ended."""
    cases = [{"name": f"c{n}", "run": command("run", habit)} for n, habit in enumerate(habits)]
    for earlier, later in pairwise(cases):
        later["after"] = [earlier["name"]]
    return Plan(cases, {f"c{n}": habit for n, habit in enumerate(habits)}, **keys)


def test_a_few_drawn_rounds_pass():
    arguments = ["--seed=1", "--rounds=2", "--server-share=0"]
    done = subprocess.run([sys.executable, SCRIPT, *arguments], capture_output=True, text=True)
    assert done.returncode == 0 and "2 of 2 rounds passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("tool", ["pytest", "ctest"])
def test_a_tools_suite_on_a_shared_card_survives_a_kill_while_it_collects_and_an_edit(tool):
    habits = {"c0": "sound", "c1": "hungry", "c2": "sound", "c3": "broken"}
    tests = [{"name": name, "run": "", "is_test": True} for name in habits]
    faults = [
        Fault("runner killed", ENTRY, "collect"),
        Fault("runner terminated", "c2", "run", edit="undone"),
    ]
    _, played = play(0, Plan(tests, habits, faults, slots=2, tool=tool, in_git=True), None)
    assert played.problems == [] and played.exit_code == 1
    assert played.struck["runner killed while it collects"] and played.struck["tree edited"]


KILLED = in_a_row("sound", "sound", faults=[Fault("runner killed", "c1", "run")])
EDITED = replace(KILLED, faults=[Fault("runner terminated", "c1", "run", edit="kept")], in_git=True)


@pytest.mark.parametrize(
    ("fault", "plan", "finding"),
    [
        (NO_SWEEP, in_a_row("stray", "sound"), "overlap"),
        (EVERY_EXIT_IS_0, in_a_row("broken"), "false green"),
        (EVERY_FAILURE_IS_RETRIED, in_a_row("flaky"), "false green"),
        (RESUME_FORGETS, KILLED, "lost result"),
        (
            RESUME_SEES_NO_EDIT,
            EDITED,
            "false green",
        ),
    ],
    ids=["no sweep", "every exit is 0", "free retry", "resume forgets", "resume sees no edit"],
)
def test_a_planted_fault_is_caught(tmp_path, monkeypatch, fault, plan, finding):
    monkeypatch.setenv("PYTHONPATH", planted(tmp_path / "planted", fault)["PYTHONPATH"])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    _, played = play(0, plan, None)
    assert finding in {problem.partition(":")[0] for problem in played.problems}
