import subprocess
import sys
from pathlib import Path

import pytest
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


def chaos(seed, rounds, **options):
    command = [sys.executable, SCRIPT, f"--seed={seed}", f"--rounds={rounds}", "--server-share=0"]
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_a_few_rounds_pass():
    done = chaos(15, 5)
    assert done.returncode == 0 and "5 of 5 rounds passed" in done.stdout, done.stdout + done.stderr
    for kind in ("runner killed", "supervisor killed", "case killed", "card wedged", "worker"):
        assert kind in done.stdout


@pytest.mark.parametrize(
    ("fault", "seed", "finding"),
    [
        (NO_SWEEP, 2553, "overlap"),
        (EVERY_EXIT_IS_0, 48, "false green"),
        (RESUME_FORGETS, 7, "lost result"),
    ],
    ids=["no sweep", "every exit is 0", "resume forgets"],
)
def test_a_planted_fault_is_caught(tmp_path, fault, seed, finding):
    done = chaos(seed, 1, env=planted(tmp_path / "planted", fault) | {"TMPDIR": str(tmp_path)})
    assert done.returncode == 1 and f"  {finding}: " in done.stdout, done.stdout + done.stderr
