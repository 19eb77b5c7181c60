"""What the history costs: a year of nights of a large suite, and a huge suite of tiny tests.

    PYTHONPATH=tests/support python benchmarks/history.py [FOLDER]

Time is CPU time. Reading and adding are also given as a multiple of reading one run's journal.
The commands' times include starting Python and reading the suite file. With FOLDER, the histories
and their pages stay there.
"""

import os
import random
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from commands import npuflow
from staged_runs import StagedRun, planned

from npuflow.history.database import history_path
from npuflow.history.runs import Run, Viewpoint
from npuflow.history.samples import Sample
from npuflow.history.store import History
from npuflow.history.suite_identity import suite_key
from npuflow.records.journal import read_record
from npuflow.suites.case import STAGES

FIRST_NIGHT_S = 1_735_700_000


def fill(history: History, names: list[str], nights: int, stages: str) -> None:
    """Each night 0.1% of the cases break for a while. 5% are flaky, and 10% have a metric."""
    chance = random.Random(1)
    usual_s = [chance.lognormvariate(1 if "b" in stages else -6, 1) for _ in names]
    broken_until = [0] * len(names)
    for night in range(nights):
        at_s, commit = FIRST_NIGHT_S + night * 86_400, f"{chance.getrandbits(160):040x}"
        wall_s, card_use = chance.gauss(3000 + night, 60), chance.uniform(0.8, 0.95)
        run = Run(str(night), at_s, commit, "main", "main", wall_s=wall_s, card_use=card_use)
        samples = {}
        for number, name in enumerate(names):
            if chance.random() < 0.001:
                broken_until[number] = night + chance.randint(1, 20)
            flaky = number % 20 == 0 and chance.random() < 0.1
            outcome = "failed" if night < broken_until[number] else "flaky" if flaky else "passed"
            seconds = [
                round(usual_s[number] * chance.uniform(0.9, 1.1), 4)
                if stage[0] in stages and (stage == "build" or outcome != "failed")
                else None
                for stage in STAGES
            ]
            memory_bytes = chance.randrange(50_000, 60_000) * 4096 if seconds[0] else 0
            metrics = None if number % 10 else {"latency_us": round(chance.gauss(80, 2), 2)}
            samples[name] = Sample(run.run_id, at_s, outcome, seconds, memory_bytes, metrics)
        history.add_run(run, samples, "host")


def cpu_s(work: Callable[[], object]) -> float:
    def now_s() -> float:
        return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    began_s = now_s()
    work()
    return now_s() - began_s


def command(*words: object) -> None:
    done = npuflow("history", *words)
    assert done.returncode == 0, done.stderr


def measure(folder: Path, cases: int, nights: int, stages: str) -> None:
    (folder / "out").mkdir(parents=True)
    os.environ["NPUFLOW_HOME"] = str(folder)
    suite = folder / "npuflow.yaml"
    matrix = f"{{op: {list(range(cases // 100))}, n: {list(range(100))}}}"
    suite.write_text(f"name: kernels\ncases: [{{name: kernel, run: x, matrix: {matrix}}}]\n")
    names = [f"kernel[op={op},n={n}]" for op in range(cases // 100) for n in range(100)]
    history = History(suite_key("kernels", suite), "host", print)
    fill(history, names, nights, stages)

    run = StagedRun(folder / "out", [planned(name, stages) for name in names], branch="main")
    for number, case in enumerate(run.start.cases):
        for at_s, stage in enumerate(case.stages, 3 * number):
            run.stage(case.id, stage, at_s, at_s + 0.5, card="0" if stage == "run" else None)
        run.ended(case.id, 3 * number + 3)
    run.finish().save()
    record = run.record()
    journal_s = cpu_s(lambda: read_record(folder / "out"))
    print(f"{cases:,} cases, {nights} nights: {history_path().stat().st_size / 2**20:.1f} MiB")
    for what, work in {
        "read before a run": lambda: history.past(Viewpoint("main", "main", is_full=True)),
        "npuflow history": lambda: command(suite),
        "npuflow history --json": lambda: command(suite, "--json"),
        "npuflow history --html": lambda: command(suite, "--html", folder / "history.html"),
        "add after a run": lambda: history.add(record),
    }.items():
        spent_s = cpu_s(work)
        print(f"  {what:<24} {spent_s:5.2f} s  {spent_s / journal_s:5.2f} journals")
    print(f"  the page has {(folder / 'history.html').stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        root = Path(sys.argv[1] if sys.argv[1:] else scratch).resolve()
        measure(root / "year", cases=5_000, nights=365, stages="brv")
        measure(root / "tiny", cases=50_000, nights=45, stages="r")
