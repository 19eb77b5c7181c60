import json
import os
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest
from commands import npuflow

# Every suite can call `note(...)`, which records what a process saw.
NOTES = """
import json, os

FILE = os.path.join(os.path.dirname(__file__), "notes.jsonl")

def note(what, **facts):
    line = {"what": what, "pid": os.getpid(), "card": os.environ.get("NPUFLOW_CARD"), **facts}
    with open(FILE, "a") as file:
        file.write(json.dumps(line) + "\\n")

note("import")
"""


@dataclass
class Run:
    folder: Path
    rc: int
    output: str

    @property
    def results(self):
        """By test id, without the file."""
        report = json.loads((self.folder / "out" / "report.json").read_text())
        return {result["example"].split("::", 1)[-1]: result for result in report["results"]}

    @property
    def statuses(self):
        return {name: result["status"] for name, result in self.results.items()}

    @property
    def failed(self):
        return {name for name, status in self.statuses.items() if status == "FAIL"}

    @property
    def started(self):
        """A test's id for each attempt, in their order."""
        events = map(json.loads, (self.folder / "out/journal.jsonl").read_text().splitlines())
        return [e["case"].split("::")[-1] for e in events if e.get("event") == "stage_started"]

    def log(self, name):
        return (self.folder / "out" / self.results[name]["log_file"]).read_text()

    def notes(self, what):
        lines = (self.folder / "notes.jsonl").read_text().splitlines()
        return [note for note in map(json.loads, lines) if note["what"] == what]


@dataclass
class Project:
    """A folder with a pytest suite, which runs without the plugins that happen to be installed."""

    folder: Path
    env: dict
    device: str = "host"

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(textwrap.dedent(text))

    def npuflow(self, *words, **options):
        done = npuflow(*words, cwd=self.folder, env=self.env, **options)
        assert "Traceback" not in done.stderr, done.stderr
        return Run(self.folder, done.returncode, done.stdout + done.stderr)

    def pytest(self, *words, cards="0"):
        return self.npuflow("pytest", *self.flags(cards), *words)

    def run(self, *words, cards="0"):
        return self.npuflow("run", *self.flags(cards), *words)

    def flags(self, cards):
        return "--no-prefect", "--device", self.device, "--cards", cards, "--results", "out"


@pytest.fixture(scope="module")
def project(tmp_path_factory, own_environment):
    def make(files):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        env = {**own_environment, "PATH": path}
        made = Project(tmp_path_factory.mktemp("project"), env)
        made.write({"pytest.ini": "[pytest]\n", "notes.py": NOTES, **files})
        return made

    return make
