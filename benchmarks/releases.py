"""Compare the start and the hand-off of several installations of npuflow, side by side.

    python benchmarks/releases.py OLD/bin/npuflow NEW/bin/npuflow [--rounds 25]

They take turns on 60 tiny cases, with no Prefect. A busy machine only ever adds time, so the table
has the best round as well as the median.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import runners
import workloads

SHAPE = workloads.Shape(60, cards=2, jobs=4, mean_s=(0.02, 0.02, 0.01))


def lap(program: str) -> tuple[float, float]:
    """The milliseconds to the first build, and those of the median hand-off."""
    cases = workloads.generate(SHAPE)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        workloads.write_suite(cases, folder)
        environ = runners.scratch_home(folder) | {"PYTHONDONTWRITEBYTECODE": ""}
        began_at = time.time()
        runners.timed([program, *runners.npuflow(SHAPE, "--no-prefect")[1:]], folder, environ)
        first_at = min(start for start, _ in workloads.stamps(folder).values())
        return 1000 * (first_at - began_at), 1000 * workloads.judge(cases, SHAPE, folder)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="+", type=lambda path: str(Path(path).absolute()))
    parser.add_argument("--rounds", type=int, default=25)
    args = parser.parse_args()
    laps: dict[str, list[tuple[float, float]]] = {program: [] for program in args.programs}
    for number in range(args.rounds):
        for program in args.programs[:: 1 if number % 2 else -1]:
            laps[program].append(lap(program))
    print("| npuflow | To the first build, ms | Hand-off, ms |", "|---|---|---|", sep="\n")
    for program, own in laps.items():
        columns = zip(*own, strict=True)
        cells = (f"{statistics.median(each):.1f} (best {min(each):.1f})" for each in columns)
        print("|", " | ".join((program, *cells)), "|")


if __name__ == "__main__":
    main()
