"""Race `npuflow pytest` on two cards against `pytest -n 2`, interleaved.

    python benchmarks/pytest_race.py [--rounds 3] [--size 0.5] [--only tiny] [--no-server]

Each figure is npuflow's wall time over xdist's in the same round. Run it on an idle machine.
"""

import argparse
import random
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import runners

IMPORT_S = 3
TESTS_PER_FILE = 100
COLUMNS = "| Suite | Runner | Wall time, s | Over `pytest -n 2` | Target | Own memory, MB |"
XDIST, NO_PREFECT, WITH_SERVER = "pytest -n 2", "npuflow --no-prefect", "npuflow with a server"


@dataclass(frozen=True)
class Workload:
    write: Callable[[Path, float], list[str]]
    """Writes the suite at a size, where 1 is the usual one. Returns pytest's arguments."""
    targets: Mapping[str, float]
    """For each way of running npuflow, the highest ratio that is good enough."""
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


def tiny(count: int) -> Callable[[Path, float], list[str]]:
    def write(folder: Path, size: float) -> list[str]:
        return write_tests(folder, ["assert framework"] * round(count * size), TESTS_PER_FILE)

    return write


def uneven(folder: Path, size: float) -> list[str]:
    """Half a minute of sleep in 80 tests. The last one takes a third of it."""
    generator = random.Random(0)
    weights = [generator.lognormvariate(0, 1) for _ in range(79)]
    seconds = [20 * weight / sum(weights) for weight in weights] + [10]
    return write_tests(folder, [f"time.sleep({each * size:.4f})" for each in seconds], 10)


def networkx(folder: Path, size: float) -> list[str]:
    """Below size 1, only the tests of its graph classes."""
    return ["--pyargs", "networkx" if size >= 1 else "networkx.classes"]


WORKLOADS = {
    "tiny": Workload(tiny(5000), {NO_PREFECT: 1.15, WITH_SERVER: 1.3}),
    "uneven": Workload(uneven, {NO_PREFECT: 0.85, WITH_SERVER: 0.85}, has_history=True),
    "networkx": Workload(networkx, {NO_PREFECT: 1.15, WITH_SERVER: 1.3}),
    "huge": Workload(tiny(50_000), {NO_PREFECT: 1.15, WITH_SERVER: 1.3}),
}


def race(
    workload: Workload, size: float, rounds: int, environ: Mapping[str, str]
) -> dict[str, list[runners.Timed]]:
    """npuflow also runs with a server if `environ` names one."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        arguments = ["-q", *workload.write(folder, size)]
        pytest = [sys.executable, "-m", "pytest", *arguments]
        npuflow = [str(Path(sys.executable).with_name("npuflow")), "pytest", "--split-files"]
        npuflow += ["--python", sys.executable, "--device", "host", "--cards", "0,1"]
        npuflow += ["--no-history"] * (not workload.has_history)
        commands = {
            XDIST: [*pytest, "-n", "2"],
            NO_PREFECT: [*npuflow, "--no-prefect", "--", *arguments],
        }
        if "PREFECT_API_URL" in environ:
            commands[WITH_SERVER] = [*npuflow, "--", *arguments]
        # The first process to collect compiles the tests, for all that follow.
        first = commands[NO_PREFECT] if workload.has_history else [*pytest, "--collect-only"]
        environ = {**environ, "PYTHONDONTWRITEBYTECODE": ""}
        runners.timed(first, folder, environ)
        laps: dict[str, list[runners.Timed]] = {name: [] for name in commands}
        for _ in range(rounds):
            for name, command in commands.items():
                laps[name].append(runners.timed(command, folder, environ))
    return laps


def rows(name: str, laps: Mapping[str, list[runners.Timed]]) -> Iterator[str]:
    """The medians of the rounds."""
    for runner, own in laps.items():
        cells = [f"{statistics.median(lap.wall_s for lap in own):.1f}", "", "", ""]
        if runner != XDIST:
            ratios = [a.wall_s / b.wall_s for a, b in zip(own, laps[XDIST], strict=True)]
            target, peak_mb = WORKLOADS[name].targets[runner], max(lap.peak_mb for lap in own)
            cells[1:] = f"{statistics.median(ratios):.2f}", f"{target:g}", f"{peak_mb:.0f}"
        yield f"| {' | '.join((name, runner, *cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--size", type=float, default=1.0, help="scales each suite")
    parser.add_argument("--only", action="append", choices=WORKLOADS)
    parser.add_argument("--no-server", action="store_true", help="run only with --no-prefect")
    args = parser.parse_args()

    print(COLUMNS, "|---|---|---|---|---|---|", sep="\n")
    with tempfile.TemporaryDirectory() as scratch:
        environ = runners.scratch_home(Path(scratch))
        with nullcontext({}) if args.no_server else runners.running_server() as api:
            for name in args.only or WORKLOADS:
                laps = race(WORKLOADS[name], args.size, args.rounds, environ | api)
                print(*rows(name, laps), sep="\n", flush=True)


if __name__ == "__main__":
    main()
