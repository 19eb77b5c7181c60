"""Run small suites whose commands write down what they did, in the file `ran`."""

import json
from xml.etree import ElementTree

from commands import npuflow, results_of, write_suite

NOTE = 'echo "$NPUFLOW_CASE $NPUFLOW_CARD" >> ran'


def case(name, then="true", **keys):
    return {"name": name, "run": f"{NOTE}; {then}", **keys}


def until(path):
    """A shell command that waits for a file."""
    return f"until [ -e {path} ]; do sleep 0.02; done"


def arguments(folder, cases, cards="0", **keys):
    """Those of a run without Prefect, whose cases start in the order given."""
    run = write_suite(folder, cases, **keys)
    return (*run, "--no-prefect", "--schedule", "default", "--cards", cards)


def finish(*args, exit_code, **options):
    done = npuflow(*args, **options)
    assert done.returncode == exit_code and "Traceback" not in done.stderr, (
        done.stdout + done.stderr
    )
    return done


def ran(folder):
    """A (case, card) for each run so far."""
    path = folder / "ran"
    lines = path.read_text().splitlines() if path.exists() else []
    return [tuple(line.rsplit(" ", 1)) for line in lines]


def names_run(folder):
    return [name for name, _ in ran(folder)]


def outcomes(folder):
    return {name: result["outcome"] for name, result in results_of(folder).items()}


def report_of(folder):
    return json.loads((folder / "out" / "report.json").read_text())


def junit_of(folder):
    """Each testcase element, by name."""
    root = ElementTree.parse(folder / "out" / "junit.xml")
    return {element.get("name"): element for element in root.iter("testcase")}
