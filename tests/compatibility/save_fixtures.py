"""Save what an installed release writes, as the fixtures that every later release must open.

    RELEASE_VENV/bin/python tests/compatibility/save_fixtures.py WORK_DIR tests/compatibility/COMMIT

The files name WORK_DIR and the host, so choose neutral ones.
"""

import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from importlib import import_module
from pathlib import Path

NPUFLOW = Path(sys.executable).with_name("npuflow")
COMMANDS = [
    *("run", "plan", "up", "deploy", "fleet join", "fleet deploy", "presmoke"),
    *("report", "merge", "history", "doctor", "schema"),
]
ENTRYPOINTS = [
    "npuflow.flows.deployed_flow.suite_run",
    "npuflow.flows.fleet_flow.fleet_run",
    "npuflow.flows.shard_flow.shard_run",
]
SUITE = """\
version: 1
name: kernels
device: host
fatal_markers: ["^ERROR"]
defaults: {env: {LEVEL: "2"}}
cases:
  - {name: library, build: sleep 0.05}
  - name: softmax
    needs: [library]
    matrix: {dtype: [fp16, fp32]}
    build: "true"
    run: sleep 0.05
    verify: "true"
  - {name: broken, run: "echo wrong sum; exit 3"}
  - {name: blocked, needs: [broken], run: "true"}
  - name: flaky
    retries: 1
    run: 'cd "$NPUFLOW_WORK_DIR"; test -e once || { touch once; exit 1; }'
  - {name: known, xfail: a known fault, build: "false"}
  - {name: skipped, skip: not on this card, run: "true"}
  - {name: reference, card: false, run: "false; echo only the last line counts"}
  - {name: last, after: [softmax, flaky, known], group: g, run: 'sleep "${HOLD_S:-0}"'}
"""
RUN = ["run", "--no-prefect", "--cards", "0,1", "--jobs", "2"]


def save_run(work, target, name, *flags):
    subprocess.run([NPUFLOW, *RUN, "--results", work / name, *flags], stdout=subprocess.DEVNULL)
    keep(work / name, target / name)


def save_interrupted_run(work, target):
    journal = work / "interrupted" / "journal.jsonl"
    command = [NPUFLOW, *RUN, "--no-history", "--results", journal.parent]
    with subprocess.Popen(command, env=os.environ | {"HOLD_S": "60"}) as runner:
        while not (journal.exists() and '"case":"last"' in journal.read_text()):
            time.sleep(0.1)
        runner.kill()
    keep(journal.parent, target / "interrupted")


def keep(results, target):
    target.mkdir(parents=True)
    for name in ("journal.jsonl", "report.json", "timings.tsv"):
        if (results / name).exists():
            shutil.copy(results / name, target)


def flags_of(command):
    wide = os.environ | {"COLUMNS": "250"}
    done = subprocess.run([NPUFLOW, *command.split(), "--help"], capture_output=True, env=wide)
    rows = re.findall(r"^[│|] +(?:[A-Z_-]+,? +)?(--[a-z-]+)", done.stdout.decode(), re.MULTILINE)
    return sorted(set(rows))


def parameters_of(entrypoint):
    module, _, name = entrypoint.rpartition(".")
    form = getattr(import_module(module), name).parameters.properties
    return {name: field.get("default") for name, field in form.items()}


def main():
    work, target = (Path(argument).absolute() for argument in sys.argv[1:])
    work.mkdir(parents=True)
    os.chdir(work)
    os.environ |= {"NPUFLOW_HOME": str(work / "home"), "NPUFLOW_LOCK_DIR": str(work / "locks")}
    for folder in (work, target):
        (folder / "npuflow.yaml").write_text(SUITE)
    save_run(work, target, "finished")
    save_interrupted_run(work, target)
    for number in (1, 2):
        save_run(work, target, f"shard-{number}", "--shard", f"{number}/2")
    (history,) = (work / "home").glob("history*.sqlite*")
    with closing(sqlite3.connect(history)) as database:
        database.execute("VACUUM INTO ?", [str(target / history.name)])
    surface = {
        "flags": {command: flags_of(command) for command in COMMANDS},
        "parameters": {entrypoint: parameters_of(entrypoint) for entrypoint in ENTRYPOINTS},
        "coarsening": sorted(import_module("npuflow.scheduling.coarsening").__all__),
    }
    (target / "surface.json").write_text(json.dumps(surface, indent=1) + "\n")


if __name__ == "__main__":
    main()
