"""Race `npuflow pytest` on two cards against `pytest -n 2`."""

import random
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import runners
from runners import NO_PREFECT, WITH_SERVER

IMPORT_S = 3
TESTS_PER_FILE = 100
XDIST = "pytest -n 2"


@dataclass(frozen=True)
class Workload:
    write: Callable[[Path], list[str]]
    """Writes the suite, and returns pytest's arguments."""
    has_history: bool = False


def write_tests(folder: Path, bodies: list[str], per_file: int) -> list[str]:
    """The test files import the framework, so xdist's controller does not pay for it."""
    (folder / "pytest.ini").write_text("[pytest]\n")
    (folder / "framework.py").write_text(f"import time\n\ntime.sleep({IMPORT_S})\n")
    for first in range(0, len(bodies), per_file):
        numbered = enumerate(bodies[first : first + per_file], first)
        tests = "".join(f"\n\ndef test_{number}():\n    {body}\n" for number, body in numbered)
        (folder / f"test_{first:06}.py").write_text(f"import time\n\nimport framework\n{tests}")
    return []


def tiny(count: int, folder: Path) -> list[str]:
    return write_tests(folder, ["assert framework"] * count, TESTS_PER_FILE)


def uneven(folder: Path) -> list[str]:
    """Half a minute of sleep in 80 tests. The last one takes a third of it."""
    generator = random.Random(0)
    weights = [generator.lognormvariate(0, 1) for _ in range(79)]
    seconds = [20 * weight / sum(weights) for weight in weights] + [10]
    return write_tests(folder, [f"time.sleep({each:.4f})" for each in seconds], 10)


WORKLOADS = {
    "tiny": Workload(partial(tiny, 5000)),
    "uneven": Workload(uneven, has_history=True),
    "networkx": Workload(lambda _: ["--pyargs", "networkx"]),
    "huge": Workload(partial(tiny, 50_000)),
    "vast": Workload(partial(tiny, 200_000)),
}


def race(
    workload: Workload, rounds: int, environ: Mapping[str, str]
) -> dict[str, list[runners.Timed]]:
    """`environ` names a server."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        arguments = ["-q", *workload.write(folder)]
        pytest = [sys.executable, "-m", "pytest", *arguments]
        npuflow = [str(Path(sys.executable).with_name("npuflow")), "pytest", "--split-files"]
        npuflow += ["--python", sys.executable, "--device", "host", "--cards", "0,1"]
        npuflow += ["--no-history"] * (not workload.has_history)
        commands = {
            XDIST: [*pytest, "-n", "2"],
            NO_PREFECT: [*npuflow, "--no-prefect", "--", *arguments],
            WITH_SERVER: [*npuflow, "--", *arguments],
        }
        # The first process to collect compiles the tests, for all that follow.
        first = commands[NO_PREFECT] if workload.has_history else [*pytest, "--collect-only"]
        environ = {**environ, "PYTHONDONTWRITEBYTECODE": ""}
        runners.timed(first, folder, environ)
        laps: dict[str, list[runners.Timed]] = {name: [] for name in commands}
        for _ in range(rounds):
            for name, command in commands.items():
                laps[name].append(runners.timed(command, folder, environ))
    return laps
