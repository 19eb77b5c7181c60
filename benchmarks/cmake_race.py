"""Race `npuflow ctest` on two cards against `cmake --build build -j N && ctest -j 2`.

N is the number of CPUs. Configuring the tree is not timed.
"""

import os
import random
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import runners
from runners import NO_PREFECT, WITH_SERVER

CARDS = 2
JOBS = len(os.sched_getaffinity(0))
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
    write: Callable[[Path], list[str]]
    """Writes the project, and returns CMake's arguments."""
    is_built: bool = False
    """Whether each lap starts from a built tree, and not from one that is only configured."""


def write_lists(folder: Path, tests: Sequence[tuple[int, float]]) -> list[str]:
    """Each test is the number of a program, and the seconds for which it keeps its card."""
    programs = dict.fromkeys(program for program, _ in tests)
    lines = [f"add_executable(p{program} p{program}.c)" for program in programs]
    lines += (f"add_test(NAME t{n} COMMAND p{p} {s:.4f})" for n, (p, s) in enumerate(tests))
    (folder / "CMakeLists.txt").write_text(_HEAD + "\n".join(lines) + "\n")
    return ["-S", str(folder), "-DCMAKE_BUILD_TYPE=Release"]


def balanced(folder: Path) -> list[str]:
    """40 uneven programs for the real compiler. Their tests sleep for as long as a build takes."""
    generator = random.Random(0)
    for program in range(40):
        kernels = range(round(25 * generator.lognormvariate(0, 0.5)))
        (folder / f"p{program}.c").write_text(_MAIN + "".join(map(_KERNEL.format, kernels)))
    configure(folder, write_lists(folder, [(program, 0) for program in range(40)]))
    card_s = CARDS * runners.timed(["sh", "-c", _BUILD], folder, os.environ).wall_s
    weights = [generator.lognormvariate(0, 0.5) for _ in range(40)]
    return write_lists(folder, list(enumerate(card_s * each / sum(weights) for each in weights)))


def short_tests(folder: Path) -> list[str]:
    """300 tests that end at once, ten for each program."""
    tests = [(number // 10, 0.0) for number in range(300)]
    for program, _ in tests:
        (folder / f"p{program}.c").write_text(_MAIN)
    return write_lists(folder, tests)


def project(source: Path, definitions: Sequence[str]) -> Workload:
    """A real project that is nearly all build. Every one of its tests must pass."""
    arguments = ["-S", str(source.resolve()), *(f"-D{each}" for each in definitions)]
    return Workload(lambda _: arguments)


WORKLOADS = {
    "balanced": Workload(balanced),
    "built": Workload(short_tests, is_built=True),
}


def configure(folder: Path, arguments: Sequence[str]) -> None:
    """The generator is Ninja, unless the variable CMAKE_GENERATOR names another."""
    shutil.rmtree(folder / "build", ignore_errors=True)
    command, environ = ["cmake", "-B", "build", *arguments], {"CMAKE_GENERATOR": "Ninja"}
    subprocess.run(
        command, cwd=folder, env=environ | dict(os.environ), stdout=subprocess.DEVNULL, check=True
    )


def race(
    workload: Workload, rounds: int, environ: Mapping[str, str]
) -> dict[str, list[runners.Timed]]:
    """`environ` names a server. npuflow has no history to plan from."""
    npuflow = [str(Path(sys.executable).with_name("npuflow")), "ctest", "build", "--no-history"]
    npuflow += ["--device", "host", "--cards", ",".join(map(str, range(CARDS)))]
    npuflow += ["--jobs", str(JOBS)]
    commands = {
        PEER: ["sh", "-c", f"{_BUILD} && ctest --test-dir build -j {CARDS}"],
        NO_PREFECT: [*npuflow, "--no-prefect"],
        WITH_SERVER: npuflow,
    }
    laps: dict[str, list[runners.Timed]] = {name: [] for name in commands}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        arguments = workload.write(folder)
        if workload.is_built:
            configure(folder, arguments)
            runners.timed(["sh", "-c", _BUILD], folder, environ)
        for _ in range(rounds):
            for name, command in commands.items():
                if not workload.is_built:
                    configure(folder, arguments)
                laps[name].append(runners.timed(command, folder, environ))
    return laps
