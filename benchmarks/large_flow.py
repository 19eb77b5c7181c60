"""What the flow's process costs for a suite of tiny tests. The journal is made up, so no test runs.

python benchmarks/large_flow.py [CASES...]
"""

import os
import sys
import tempfile
import time
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import runners

from npuflow.processes.children import start_child
from npuflow.records.events import BatchPassed, RunEnded, RunStarted
from npuflow.records.journal import JOURNAL_NAME, Journal
from npuflow.records.planned import PlannedCase
from npuflow.runner.flow.messages import Begin, End, Follow, Introduce
from npuflow.scheduling.workload import Pools
from npuflow.server.api import Api
from npuflow.suites.case import Stage

BATCH = 256
TEST_S = 0.001


def write_journal(folder: Path, count: int) -> int:
    """Return where its stages start."""
    ids = tuple(f"tests/test_{n // 1000}.py::test_op[float16-{n}]" for n in range(count))
    names = ("run_id", "suite", "suite_path", "fingerprint", "host", "device", "card_kind")
    texts: dict[str, Any] = dict.fromkeys((*names, "schedule"), "large")
    journal, now = Journal(folder, ids), datetime.now(UTC)
    cases = tuple(PlannedCase(name, (Stage.RUN,)) for name in ids)
    sizes = {"host_memory_bytes": 0, "cards": ("0", "1"), "pools": Pools(1, 2)}
    journal.append(RunStarted(**texts | sizes, started_at=now, cases=cases, order=ids))
    offset = (folder / JOURNAL_NAME).stat().st_size
    for first in range(0, count, BATCH):
        own, card = ids[first : first + BATCH], str(first // BATCH % 2)
        starts_s = tuple((first + n) * TEST_S for n in range(len(own)))
        times: dict[str, Any] = {"starts_s": starts_s, "durations_s": (TEST_S,) * len(own)}
        journal.append(BatchPassed(at_s=starts_s[-1], card=card, slot=0, cases=own, **times))
    journal.append(RunEnded(at_s=count * TEST_S, finished_at=now))
    journal.close()
    return offset


def measure(folder: Path, count: int, offset: int, environ: Mapping[str, str]) -> str:
    quiet = {**environ, "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "ERROR"}
    process, channel = start_child("npuflow.flows.local_flow", environ=quiet)
    channel.send(Introduce(None))
    channel.send(Begin(folder.name, "large", str(folder), time.time()))
    channel.send(Follow(folder, offset, "large", "large", "", None, time.time(), count, 0, 0, ()))
    channel.send(End(0, "It is made up."))
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return f"{usage.ru_utime + usage.ru_stime:.1f} | {usage.ru_maxrss / 1024:.0f}"


def main() -> None:
    print("| Cases | CPU, s | Peak memory, MB | Tasks |", "|---|---|---|---|", sep="\n")
    with runners.running_server() as settings, Api(settings) as api:
        for count in map(int, sys.argv[1:] or (1000, 50_000, 200_000, 500_000)):
            with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1) as apart:
                # A child inherits its parent's peak memory, so this process must stay small.
                offset = apart.submit(write_journal, Path(scratch), count).result()
                before = api.post("/task_runs/count", json={}).json()
                cost = measure(Path(scratch), count, offset, os.environ | settings)
            time.sleep(3)  # the server stores tasks once a second
            tasks = api.post("/task_runs/count", json={}).json() - before
            print(f"| {count:,} | {cost} | {tasks} |", flush=True)


if __name__ == "__main__":
    main()
