"""What a run costs beside its cases: the start, the finish, and each case of a large suite.

python benchmarks/overhead.py
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import runners
import workloads

ROUNDS = 3
EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "kernels"
COLUMNS = "| Prefect | Cases | To the first build, s | Outside, s | CPU a case, ms | Memory, MB |"

_RECORDER_EXIT_S = 2.0


@contextmanager
def new_home(environ: Mapping[str, str]) -> Iterator[tuple[Path, dict[str, str]]]:
    """A scratch folder. Its removal ends the background recorder, which would slow the next lap."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        yield Path(scratch), {**environ, "NPUFLOW_HOME": f"{scratch}/home"}
    time.sleep(_RECORDER_EXIT_S)


def generated(count: int, environ: Mapping[str, str], *flags: str) -> tuple[float, ...]:
    shape = workloads.Shape(count, cards=4, jobs=8, mean_s=(0.02, 0.02, 0.01))
    cases = workloads.generate(shape)
    with new_home(environ) as (folder, environ):
        workloads.write_suite(cases, folder)
        began_at, cpu_s = time.time(), -children_cpu_s()
        took = runners.timed(runners.npuflow(shape, *flags), folder, environ)
        cpu_s += children_cpu_s()
        makespan_s, _ = workloads.judge(cases, shape, folder)
        first_at = min(start for start, _ in workloads.stamps(folder).values())
    return first_at - began_at, took.wall_s - makespan_s, 1000 * cpu_s / count, took.peak_mb


def example(environ: Mapping[str, str]) -> tuple[float, ...]:
    """The wall time of the example, and the lower bound for the times that its stages took."""
    npuflow = str(Path(sys.executable).with_name("npuflow"))
    with new_home(environ) as (folder, environ):
        took = runners.timed([npuflow, "run", str(EXAMPLE), "--results", "out"], folder, environ)
        plan = [npuflow, "plan", str(EXAMPLE), "--json", "--schedule-report", "out"]
        planned = subprocess.run(plan, cwd=folder, env=environ, capture_output=True, check=True)
    bound_s = json.loads(planned.stdout)["lower_bound_s"]
    return took.wall_s, bound_s, took.wall_s / bound_s


def prefect_import() -> tuple[float, ...]:
    began_s = time.monotonic()
    script = "import os, prefect.flow_engine, prefect.task_engine; os._exit(0)"
    subprocess.run([sys.executable, "-P", "-c", script], check=True)
    return (time.monotonic() - began_s,)


def medians(lap: Callable[[], tuple[float, ...]], rounds: int = ROUNDS) -> list[float]:
    laps = [lap() for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*laps, strict=True)]


def print_row(label: str, count: int, environ: Mapping[str, str], *flags: str) -> None:
    figures = medians(partial(generated, count, environ, *flags), ROUNDS if count < 1000 else 1)
    cells = [f"{figure:.{digits}f}" for figure, digits in zip(figures, (2, 2, 1, 0), strict=True)]
    print("|", " | ".join((label, f"{count:,}", *cells)), "|", flush=True)


def children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    print("Importing Prefect's engine takes {:.2f} s.".format(*medians(prefect_import)))
    with tempfile.TemporaryDirectory() as scratch:
        environ = runners.scratch_home(Path(scratch))
        line = "The example takes {:.2f} s. Its lower bound is {:.2f} s, and the ratio is {:.2f}."
        print(line.format(*medians(partial(example, environ))))
        print(COLUMNS, "|---|---|---|---|---|---|", sep="\n")
        print_row("embedded, new home", 300, environ)
        with runners.running_server() as api:
            for count in (300, 5_000):
                print_row("none", count, environ, "--no-prefect")
                print_row("a running server", count, environ | api)


if __name__ == "__main__":
    main()
