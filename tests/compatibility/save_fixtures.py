"""Save what an installed release writes, as the fixtures that every later release must open.

    cd tests/compatibility
    PYTHONPATH=../support RELEASE_VENV/bin/python save_fixtures.py WORK_DIR COMMIT

The files name WORK_DIR and the host, so choose neutral ones.
"""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

from signals import send

NPUFLOW = Path(sys.executable).with_name("npuflow")
SUITE = """\
version: 2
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
    run: 'cd "$NPUFLOW_WORK_ROOT"; test -e once || { touch once; exit 1; }'
  - {name: known, xfail: a known fault, run: "false"}
  - {name: skipped, skip: not on this card, run: "true"}
  - {name: reference, card: false, run: "true"}
  - {name: no bf16, run: "echo no bf16 here; exit 77", tags: [half]}
  - {name: wide, cards: 2, locks: [link], run: "true"}
  - name: measured
    metrics: {latency_us: {better: lower, tolerance: 5%}}
    run: printf '{"latency_us":%s}' "${LATENCY:-10}" > "$NPUFLOW_METRICS"
  - name: last
    after: [softmax, flaky, known, wide, measured]
    group: g
    run: 'sleep "${HOLD_S:-0}"'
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
        send(runner, signal.SIGKILL)
    keep(journal.parent, target / "interrupted")


def keep(results, target):
    target.mkdir(parents=True)
    for name in ("journal.jsonl", "report.json", "timings.tsv"):
        if (results / name).exists():
            shutil.copy(results / name, target)


def main():
    work, target = (Path(argument).absolute() for argument in sys.argv[1:])
    work.mkdir(parents=True)
    target.mkdir(parents=True)
    os.chdir(work)
    os.environ |= {"NPUFLOW_HOME": str(work / "home"), "NPUFLOW_LOCK_DIR": str(work / "locks")}
    for folder in (work, target):
        (folder / "npuflow.yaml").write_text(SUITE)
    save_run(work, target, "finished")
    subprocess.run([NPUFLOW, "baseline", work, "--from", work / "finished"], check=True)
    shutil.copy(work / "npuflow-baseline.json", target)
    save_interrupted_run(work, target)
    for number in (1, 2):
        save_run(work, target, f"shard-{number}", "--shard", f"{number}/2")
    (history,) = (work / "home").glob("history*.sqlite*")
    with closing(sqlite3.connect(history)) as database:
        database.execute("VACUUM INTO ?", [str(target / history.name)])


if __name__ == "__main__":
    main()
