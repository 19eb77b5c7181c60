"""Race npuflow, CTest and Ninja on the same generated workloads, interleaved.

    python benchmarks/race.py [--rounds 3] [--noise 0.2] [--scale 10] [--only "eight cards"]

Every runner is given the same estimates. A peer first tries each way of setting its priorities,
and races with the better one. Run it on an otherwise idle machine.
"""

import argparse
import shutil
import statistics
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import runners
import workloads

PEERS = {"CTest": runners.ctest, "Ninja": runners.ninja}
COLUMNS = "| Workload | Runner | Makespan / bound | Hand-off, ms | Wall time, s | Memory, MB |"

SetUp = Callable[[Path], list[str]]


@dataclass(frozen=True)
class Lap:
    over_bound: float
    hand_off_ms: float
    wall_s: float
    peak_mb: float


def race(
    shape: workloads.Shape, rounds: int, noise: float, environ: Mapping[str, str]
) -> dict[str, list[Lap]]:
    cases = workloads.generate(shape, noise)

    def lap(set_up: SetUp) -> Lap:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            workloads.write_suite(cases, folder)
            took = runners.timed(set_up(folder), folder, environ)
            makespan_s, gap_s = workloads.judge(cases, shape, folder)
            over_bound = makespan_s / workloads.bound_s(cases, shape, folder)
        return Lap(over_bound, 1000 * gap_s, took.wall_s, took.peak_mb)

    entrants: dict[str, SetUp] = {
        "npuflow": lambda _: runners.npuflow(shape),
        "npuflow --no-prefect": lambda _: runners.npuflow(shape, "--no-prefect"),
    }
    for name, peer in PEERS.items():
        settings = [partial(peer, cases, shape, priority(cases)) for priority in runners.PRIORITIES]
        entrants[name] = min(settings, key=lambda set_up: lap(set_up).over_bound)
    laps: dict[str, list[Lap]] = {name: [] for name in entrants}
    for _ in range(rounds):
        for name, set_up in entrants.items():
            laps[name].append(lap(set_up))
    return laps


def figure(laps: list[Lap], field: str, digits: int) -> str:
    """The median and, of several rounds, half the range."""
    values = [getattr(lap, field) for lap in laps]
    spread = f" ± {(max(values) - min(values)) / 2:.{digits}f}" if len(laps) > 1 else ""
    return f"{statistics.median(values):.{digits}f}{spread}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--noise", type=float, default=0.2, help="sigma of actual over estimated")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every stage time")
    parser.add_argument("--only", action="append", choices=workloads.SHAPES)
    args = parser.parse_args()
    if missing := [tool for tool in ("ctest", "ninja") if not shutil.which(tool)]:
        raise SystemExit(f"{' and '.join(missing)} not found. Install cmake and ninja-build.")

    print(COLUMNS, "|---|---|---|---|---|---|", sep="\n")
    with tempfile.TemporaryDirectory() as scratch:
        environ = runners.scratch_home(Path(scratch))
        with runners.running_server() as api:
            for workload in args.only or workloads.SHAPES:
                shape = workloads.SHAPES[workload].scaled(args.scale)
                for name, laps in race(shape, args.rounds, args.noise, environ | api).items():
                    fields = {"over_bound": 3, "hand_off_ms": 1, "wall_s": 1, "peak_mb": 0}
                    cells = [figure(laps, field, digits) for field, digits in fields.items()]
                    print("|", " | ".join((workload, name, *cells)), "|", flush=True)


if __name__ == "__main__":
    main()
