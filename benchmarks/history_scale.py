"""The history of a million tests: the CPU time and the memory that each use of it takes.

    python benchmarks/history_scale.py [CASES]

It takes about a minute. Each step is a process of its own, whose memory is counted from the
moment at which it has the tests' ids.
"""

import os
import random
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from tempfile import TemporaryDirectory

from npuflow.history.database import history_path
from npuflow.history.runs import Run, Viewpoint
from npuflow.history.samples import Sample
from npuflow.history.store import History

NIGHTS = 5
HISTORY = History("kernels", "host", print)


def add(ids: list[str]) -> None:
    """One test in a thousand fails."""
    at_s = time.time()
    chance = random.Random(history_path().stat().st_size if history_path().exists() else 0)
    samples = [
        Sample("", at_s, "passed", (None, round(chance.lognormvariate(-2, 2), 4), None))
        for _ in range(9_990)
    ]
    samples += [Sample("", at_s, "failed", (None, None, None))] * 10
    by_id = dict(zip(ids, chance.choices(samples, k=len(ids)), strict=True))
    HISTORY.add_run(Run(str(at_s), at_s, f"{at_s}", "main", "main"), by_id, "host")


def read(ids: list[str]) -> None:
    past = HISTORY.past(Viewpoint("main", "main", is_full=True))
    assert all(past[case_id].last_run_epoch_s for case_id in ids)


def remember(ids: list[str]) -> None:
    HISTORY.remember("device_memory_bytes", dict(zip(ids, range(1, len(ids) + 1), strict=True)))


def facts(ids: list[str]) -> None:
    assert len(HISTORY.facts("device_memory_bytes")) == len(ids)


def measured(step: Callable[[list[str]], None], cases: int) -> str:
    ids = [
        f"tests/attention/test_{n // 5000}.py::test_batch_prefill[float16-True-NHD-128-{n}]"
        for n in range(cases)
    ]
    before = resource.getrusage(resource.RUSAGE_SELF)
    step(ids)
    after = resource.getrusage(resource.RUSAGE_SELF)
    cpu_s = sum(after[:2]) - sum(before[:2])
    return f"{step.__name__:<9} {cpu_s:5.1f} s {(after.ru_maxrss - before.ru_maxrss) >> 10:5} MiB"


if __name__ == "__main__":
    cases = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
    with TemporaryDirectory() as scratch:
        os.environ["NPUFLOW_HOME"] = scratch
        for step in (*[add] * NIGHTS, read, remember, facts):
            with ProcessPoolExecutor(1) as pool:
                print(pool.submit(measured, step, cases).result())
        print(f"The file has {history_path().stat().st_size >> 20} MiB.")
