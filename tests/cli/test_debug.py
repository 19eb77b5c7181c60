import os
import pty
import subprocess
from pathlib import Path

import pytest
from commands import NPUFLOW, background, eventually, npuflow, write_suite

pytestmark = pytest.mark.slow

CRASH = "void softmax(int *rows) { *rows = 1; }\nint main(void) { softmax(0); }\n"
CASES = [
    {"name": "data", "run": "echo ran > data"},
    {"name": "other", "build": "touch other-built"},
    {"name": "broken", "build": "echo 'error: no such header'; false", "run": "touch ran"},
    {
        "name": "softmax",
        "needs": "data",
        "matrix": {"n": [64, 128]},
        "timeout": 0.001,
        "build": 'cc -g crash.c -o "$NPUFLOW_WORK_DIR/softmax"',
        "run": 'cd "$NPUFLOW_WORK_DIR" && ./softmax "$n"',
        "verify": "touch verified",
    },
]


@pytest.fixture
def suite(tmp_path, monkeypatch):
    write_suite(tmp_path, CASES, version=2)
    (tmp_path / "crash.c").write_text(CRASH)
    monkeypatch.chdir(tmp_path)
    return tmp_path


class OnTerminal:
    def __init__(self, *arguments):
        self.seen = ""
        self._fd, terminal = pty.openpty()
        self.process = subprocess.Popen(
            ["setsid", "--ctty", "--wait", NPUFLOW, *arguments],
            stdin=terminal,
            stdout=terminal,
            stderr=terminal,
            env=os.environ | {"TERM": "dumb", "SHELL": "/bin/sh", "DEBUGINFOD_URLS": ""},
        )
        os.close(terminal)

    def answer(self, prompt, text):
        start = len(self.seen)
        while prompt not in self.seen[start:]:
            self.seen += os.read(self._fd, 4096).decode()
        os.write(self._fd, text.encode())

    def finish(self):
        try:
            return self.process.wait(100)
        finally:
            os.close(self._fd)


def test_gdb_finds_the_crash_on_a_terminal(suite):
    terminal = OnTerminal("debug", ".", "softmax[n=64]", "--wrapper", "gdb -q -nx --args")
    terminal.answer("(gdb) ", "\x03")
    terminal.answer("Quit", "run\n")
    terminal.answer("SIGSEGV", "bt\n")
    terminal.answer("in main", "kill\ny\nquit\n")
    assert terminal.finish() == 0
    assert "softmax (rows=0x0)" in terminal.seen
    assert "PASS" not in terminal.seen and "FAIL" not in terminal.seen
    assert (suite / "data").exists()
    assert not any(suite.glob("other-built")) and not any(suite.glob("verified"))
    assert not any(Path(os.environ["NPUFLOW_HOME"]).glob("history*"))


def test_a_shell_has_the_cases_variables_and_keeps_its_card_from_other_runs(suite, tmp_path):
    terminal = OnTerminal("debug", ".", "softmax[n=128]", "--shell", "--cards", "1")
    terminal.answer("Leave this shell", 'echo "<$n $NPUFLOW_CARD $(ls $NPUFLOW_WORK_DIR)>"\n')
    assert '(cd "$NPUFLOW_WORK_DIR" && ./softmax "$n")' in terminal.seen
    assert "Its verify stage is: touch verified" in terminal.seen
    rival = tmp_path / "rival"
    arguments = write_suite(rival, [{"name": "a", "run": "touch ran"}])
    with background(*arguments, "--no-prefect", "--cards", "1") as other:
        journal = rival / "out" / "journal.jsonl"
        eventually(lambda: journal.exists() and '"queued"' in journal.read_text())
        assert not (rival / "ran").exists()
        terminal.answer("<128 1 softmax>", "exit 7\n")
        assert (terminal.finish(), other.wait()) == (7, 0)


def test_a_case_that_does_not_build_is_not_started(suite):
    done = npuflow("debug", ".", "broken")
    assert done.returncode == 1 and "error: no such header" in done.stderr
    assert not (suite / "ran").exists()


@pytest.mark.parametrize(("name", "said"), [("softmax", "Name one"), ("dta", 'mean "data"')])
def test_a_name_must_mean_one_case(suite, name, said):
    done = npuflow("debug", ".", name)
    assert done.returncode == 2 and said in done.stderr
    assert not (suite / "data").exists()
