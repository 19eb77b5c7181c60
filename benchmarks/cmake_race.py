"""Race `npuflow ctest` on two cards against `cmake --build build -j N && ctest -j 2`, interleaved.

    python benchmarks/cmake_race.py [--rounds 3] [--size 0.5] [--only built] [--no-server]
    python benchmarks/cmake_race.py --only project --project DIR [-D NAME=VALUE]...

N is the number of CPUs. Configuring the tree is not timed. Run it on an idle machine.
"""

import argparse
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import runners
from runners import NO_PREFECT, WITH_SERVER

CARDS = 2
JOBS = len(os.sched_getaffinity(0))
COLUMNS = "| Project | Runner | Wall time, s | Over the peer | Beyond the peer, s | Target |"
PEER = "cmake && ctest"

_BUILD = f"cmake --build build -j {JOBS}"
_HEAD = "cmake_minimum_required(VERSION 3.20)\nproject(generated C)\nenable_testing()\n"
_MAIN = """#include <stdlib.h>
#include <unistd.h>
int main(int count, char **words) { return usleep(atof(words[1]) * 1e6); }
"""
_KERNEL = """void kernel_{0}(float *a, float *b, int n) {{
  for (int i = 0; i < n; i++) for (int j = 0; j < n; j++) a[i * n + j] += b[j] * a[j] + {0};
}}
"""


@dataclass(frozen=True)
class Workload:
    write: Callable[[Path, float], list[str]]
    """Writes the project at a size, where 1 is the usual one. Returns CMake's arguments."""
    target: str
    """What is good enough with --no-prefect."""
    is_built: bool = False
    """Whether each lap starts from a built tree, and not from one that is only configured."""


def write_lists(folder: Path, tests: Sequence[tuple[int, float]]) -> list[str]:
    """Each test is the number of a program, and the seconds for which it keeps its card."""
    programs = dict.fromkeys(program for program, _ in tests)
    lines = [f"add_executable(p{program} p{program}.c)" for program in programs]
    lines += (f"add_test(NAME t{n} COMMAND p{p} {s:.4f})" for n, (p, s) in enumerate(tests))
    (folder / "CMakeLists.txt").write_text(_HEAD + "\n".join(lines) + "\n")
    return ["-S", str(folder), "-DCMAKE_BUILD_TYPE=Release"]


def balanced(folder: Path, size: float) -> list[str]:
    """40 uneven programs for the real compiler. Their tests sleep for as long as a build takes."""
    generator = random.Random(0)
    for program in range(40):
        kernels = range(round(25 * size * generator.lognormvariate(0, 0.5)))
        (folder / f"p{program}.c").write_text(_MAIN + "".join(map(_KERNEL.format, kernels)))
    configure(folder, write_lists(folder, [(program, 0) for program in range(40)]))
    card_s = CARDS * runners.timed(["sh", "-c", _BUILD], folder, os.environ).wall_s
    weights = [generator.lognormvariate(0, 0.5) for _ in range(40)]
    return write_lists(folder, list(enumerate(card_s * each / sum(weights) for each in weights)))


def short_tests(folder: Path, size: float) -> list[str]:
    """300 tests that end at once, ten for each program."""
    tests = [(number // 10, 0.0) for number in range(round(300 * size))]
    for program, _ in tests:
        (folder / f"p{program}.c").write_text(_MAIN)
    return write_lists(folder, tests)


def project(source: Path, definitions: Sequence[str]) -> Workload:
    """A real project that is nearly all build. Every one of its tests must pass."""
    arguments = ["-S", str(source.resolve()), *(f"-D{each}" for each in definitions)]
    return Workload(lambda folder, size: arguments, "at most 1.05 times")


WORKLOADS = {
    "balanced": Workload(balanced, "at most 0.70 times"),
    "built": Workload(short_tests, "at most 1.5 s more", is_built=True),
}


def configure(folder: Path, arguments: Sequence[str]) -> None:
    """The generator is Ninja, unless the variable CMAKE_GENERATOR names another."""
    shutil.rmtree(folder / "build", ignore_errors=True)
    command, environ = ["cmake", "-B", "build", *arguments], {"CMAKE_GENERATOR": "Ninja"}
    subprocess.run(
        command, cwd=folder, env=environ | dict(os.environ), stdout=subprocess.DEVNULL, check=True
    )


def race(
    workload: Workload, size: float, rounds: int, environ: Mapping[str, str]
) -> dict[str, list[runners.Timed]]:
    """npuflow also runs with a server if `environ` names one. It has no history to plan from."""
    npuflow = [str(Path(sys.executable).with_name("npuflow")), "ctest", "build", "--no-history"]
    npuflow += ["--device", "host", "--cards", ",".join(map(str, range(CARDS)))]
    npuflow += ["--jobs", str(JOBS)]
    commands = {
        PEER: ["sh", "-c", f"{_BUILD} && ctest --test-dir build -j {CARDS}"],
        NO_PREFECT: [*npuflow, "--no-prefect"],
    }
    if "PREFECT_API_URL" in environ:
        commands[WITH_SERVER] = npuflow
    laps: dict[str, list[runners.Timed]] = {name: [] for name in commands}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        arguments = workload.write(folder, size)
        if workload.is_built:
            configure(folder, arguments)
            runners.timed(["sh", "-c", _BUILD], folder, environ)
        for _ in range(rounds):
            for name, command in commands.items():
                if not workload.is_built:
                    configure(folder, arguments)
                laps[name].append(runners.timed(command, folder, environ))
    return laps


def rows(name: str, target: str, laps: Mapping[str, list[runners.Timed]]) -> Iterator[str]:
    """The medians of the rounds."""
    for runner, own in laps.items():
        cells = [f"{statistics.median(lap.wall_s for lap in own):.1f}", "", "", ""]
        if runner != PEER:
            pairs = [(a.wall_s, b.wall_s) for a, b in zip(own, laps[PEER], strict=True)]
            cells[1] = f"{statistics.median(ours / theirs for ours, theirs in pairs):.2f}"
            cells[2] = f"{statistics.median(ours - theirs for ours, theirs in pairs):+.2f}"
            cells[3] = target if runner == NO_PREFECT else ""
        yield f"| {' | '.join((name, runner, *cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--size", type=float, default=1.0, help="scales each generated project")
    parser.add_argument("--only", action="append", choices=[*WORKLOADS, "project"])
    parser.add_argument("--no-server", action="store_true", help="run only with --no-prefect")
    parser.add_argument("--project", type=Path, help="the source folder of a real project")
    parser.add_argument("-D", action="append", default=[], help="a variable for its CMake cache")
    args = parser.parse_args()
    workloads = WORKLOADS | ({"project": project(args.project, args.D)} if args.project else {})
    if not workloads.keys() >= set(args.only or ()):
        parser.error("--only project needs --project DIR")

    print(COLUMNS, "|---|---|---|---|---|---|", sep="\n")
    with tempfile.TemporaryDirectory() as scratch:
        environ = runners.scratch_home(Path(scratch))
        with nullcontext({}) if args.no_server else runners.running_server() as api:
            for name in args.only or workloads:
                laps = race(workloads[name], args.size, args.rounds, environ | api)
                print(*rows(name, workloads[name].target, laps), sep="\n", flush=True)


if __name__ == "__main__":
    main()
