"""Race npuflow, with Prefect and without, against CTest, Ninja and pytest-xdist.

    python benchmarks/race.py [--rounds N] [--scale 5] [--only "eight cards"] [--out .bench]
    python benchmarks/race.py --project DIR [-D NAME=VALUE]...

The runners of a workload take turns, so its ratios come from one run. Use an idle machine. The
folder gets race.json and race.svg. They keep the workloads of earlier calls that this one left out.
"""

import argparse
import json
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import chart
import cmake_race
import pytest_race
import runners
import sharing_race
import stage_race
import workloads

Laps = Mapping[str, Sequence[runners.Timed]]
"""By runner."""
Race = Callable[[int, Mapping[str, str]], Laps]

HEADLINES = (
    "eight cards",
    "pytest, tiny",
    "pytest, shared cards",
    "CMake, balanced",
    "CMake, built",
)
"""These get three rounds, and the others one."""

HEADINGS = ("Workload", "Runner", "Wall time, s", "Over the best peer")
FIELDS = {
    "over_bound": ("Makespan / bound", 3),
    "hand_off_ms": ("Hand-off, ms", 1),
    "peak_mb": ("Memory, MB", 0),
}


def races(scale: float) -> dict[str, Race]:
    staged = {
        name: partial(stage_race.race, shape, scale) for name, shape in workloads.SHAPES.items()
    }
    tests = {
        f"pytest, {name}": partial(pytest_race.race, workload)
        for name, workload in pytest_race.WORKLOADS.items()
    }
    builds = {
        f"CMake, {name}": partial(cmake_race.race, workload)
        for name, workload in cmake_race.WORKLOADS.items()
    }
    return staged | tests | {"pytest, shared cards": sharing_race.race} | builds


def rows(workload: str, laps: Mapping[str, list[dict[str, float]]]) -> Iterator[str]:
    """The medians of the rounds. The wall time also has half its range."""
    ratios = chart.over_best_peer(laps)
    for runner, own in laps.items():
        walls_s = [lap["wall_s"] for lap in own]
        spread = f" ± {(max(walls_s) - min(walls_s)) / 2:.1f}" if len(own) > 1 else ""
        cells = [f"{statistics.median(walls_s):.1f}{spread}", f"{ratios[runner]:.2f}"]
        for field, (_, digits) in FIELDS.items():
            values = [lap[field] for lap in own if field in lap]
            cells.append(f"{statistics.median(values):.{digits}f}" if values else "")
        yield f"| {' | '.join((workload, runner, *cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, help="by default 3 for a headline, else 1")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the stages' sleeps")
    parser.add_argument("--only", action="append", choices=races(1.0))
    parser.add_argument("--out", type=Path, default=Path(".bench"))
    parser.add_argument("--project", type=Path, help="race on this CMake project instead")
    parser.add_argument("-D", action="append", default=[], help="a variable for its CMake cache")
    args = parser.parse_args()
    if missing := [tool for tool in ("cc", "cmake", "ctest", "ninja") if not shutil.which(tool)]:
        raise SystemExit(f"{' and '.join(missing)} not found. Install cmake, ninja and a compiler.")

    every = races(args.scale)
    chosen = {name: every[name] for name in args.only or every}
    if args.project:
        project = cmake_race.project(args.project, args.D)
        chosen = {f"CMake, {args.project.resolve().name}": partial(cmake_race.race, project)}
    args.out.mkdir(parents=True, exist_ok=True)
    saved = args.out / "race.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    headings = [*HEADINGS, *(heading for heading, _ in FIELDS.values())]
    print(f"| {' | '.join(headings)} |", "|---" * len(headings) + "|", sep="\n")
    with tempfile.TemporaryDirectory() as scratch:
        environ = runners.scratch_home(Path(scratch))
        with runners.running_server() as api:
            for name, race in chosen.items():
                laps = race(args.rounds or (3 if name in HEADLINES else 1), environ | api)
                is_scaled = name in workloads.SHAPES and args.scale != 1
                label = f"{name}, {args.scale:g} times as long" if is_scaled else name
                results[label] = {runner: list(map(asdict, own)) for runner, own in laps.items()}
                print(*rows(label, results[label]), sep="\n", flush=True)
                saved.write_text(json.dumps(results, indent=1))
                (args.out / "race.svg").write_text(chart.draw(results))


if __name__ == "__main__":
    main()
