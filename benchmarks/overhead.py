"""What a run costs beside its cases: starting and finishing, and each case of a large suite.

python benchmarks/overhead.py
"""

import resource
import tempfile
from collections.abc import Mapping
from pathlib import Path

import runners
import workloads


def measure(label: str, count: int, environ: Mapping[str, str], *flags: str) -> None:
    shape = workloads.Shape(count, cards=4, jobs=8, mean_s=(0.02, 0.02, 0.01))
    cases = workloads.generate(shape)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        workloads.write_suite(cases, folder)
        cpu_s = -children_cpu_s()
        took = runners.timed(runners.npuflow(shape, *flags), folder, environ)
        cpu_s += children_cpu_s()
        makespan_s, _ = workloads.judge(cases, shape, folder)
    cells = (
        f"{count:,}",
        f"{took.wall_s:.1f}",
        f"{took.wall_s - makespan_s:.1f}",
        f"{1000 * makespan_s / count:.1f}",
        f"{1000 * cpu_s / count:.1f}",
        f"{took.peak_mb:.0f}",
    )
    print("|", " | ".join((label, *cells)), "|", flush=True)


def children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    print(
        "| Prefect | Cases | Wall, s | Outside, s | Span a case, ms | CPU a case, ms | Memory, MB |"
    )
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        environ = runners.scratch_home(Path(scratch))
        measure("embedded, first use", 20, environ)
        measure("embedded", 20, environ)
        with runners.running_server() as api:
            for count in (20, 500, 5_000):
                measure("server", count, environ | api)
                measure("none", count, environ, "--no-prefect")


if __name__ == "__main__":
    main()
