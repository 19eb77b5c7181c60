"""What `--budget` finds in flashinfer's suite, and how long the commands take at its size.

    python benchmarks/budget.py DURATIONS.csv.gz faults
    python benchmarks/budget.py DURATIONS.csv.gz pytest|plain

The file is flashinfer's unit_test_duration_estimates.csv.gz (Apache-2.0). Each id is split at its
hyphens into parameters. `faults` plants faults that depend on one value or on two, and takes about
a minute. The others write the suite in that form, and time `plan` and `list --budget` on eight
cards, in about three minutes. Exits 1 if a target is missed.
"""

import csv
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from random import Random
from statistics import mean

from npuflow.scheduling.budget.capacity import Capacity
from npuflow.scheduling.budget.choice import Urgency, choose
from npuflow.scheduling.workload import Estimate, Pools, Workload
from npuflow.suites.case import Case, Definition, Step
from npuflow.suites.collector import collector_paused
from npuflow.suites.coverage import PAIRS, VALUES, Function, covered_by, functions_of

PROFILE = "sm103-cuda13"
SHARES = (0.01, 0.03, 0.06, 0.11)
FAULTS = 2000
RANDOM_CHOICES = 3
LIMIT_S = 60
CARDS = 8


def read_times(path: str) -> dict[str, float]:
    with gzip.open(path, "rt") as file:
        rows = (row for row in csv.DictReader(file) if row["profile"] == PROFILE)
        return {row["nodeid"]: float(row["estimated_seconds"]) for row in rows}


def definition_of(test_id: str) -> Definition:
    name, _, values = test_id.partition("[")
    file, _, function = name.partition("::")
    parts = map(sys.intern, values.removesuffix("]").split("-") if values else ())
    return Definition(file, function, {sys.intern(f"p{n}"): part for n, part in enumerate(parts)})


def planted(functions: list[Function], size: int, rng: Random) -> list[tuple[int, tuple[int, ...]]]:
    """Each is in a function drawn at random, and fails the cases that have some of its values."""
    places = [(n, sorted(covered_by(own.values(), size))) for n, own in enumerate(functions)]
    places = [place for place in places if len(place[1]) > 1]
    return [(number, rng.choice(parts)) for number, parts in rng.choices(places, k=FAULTS)]


def random_choice(seconds: list[float], limit_s: float, rng: Random) -> set[int]:
    chosen = set()
    for case in rng.sample(range(len(seconds)), len(seconds)):
        if seconds[case] <= limit_s:
            limit_s -= seconds[case]
            chosen.add(case)
    return chosen


def faults(times: dict[str, float]) -> bool:
    run, folder, seconds, rng = (Step("run", ""),), Path(), list(times.values()), Random(0)
    cases = [Case(name, folder, run=run, definition=definition_of(name)) for name in times]
    workload = Workload.of(cases, {name: Estimate(0, run_s) for name, run_s in times.items()})
    functions = functions_of(cases)
    plants = {size: planted(functions, size, rng) for size in (VALUES, PAIRS)}
    pairs = sum(len(covered_by(own.values(), PAIRS)) for own in functions)

    def results(chosen: set[int]) -> list[float]:
        """The shares of both kinds of fault that are found, and that of all pairs."""
        own = [[values for case, values in each.items() if case in chosen] for each in functions]
        covered = {size: [covered_by(values, size) for values in own] for size in plants}
        found = [mean(part in covered[size][n] for n, part in plants[size]) for size in plants]
        return [*found, sum(map(len, covered[PAIRS])) / pairs]

    print(f"{len(cases):,} tests, {sum(seconds) / 3600:.1f} h, {pairs:,} pairs of values")
    print("Time  Choice   One value  Two values   Pairs")
    for share in SHARES:
        limit_s, same = share * sum(seconds), [0] * len(cases)
        capacity = Capacity(workload, Pools(jobs=1, cards=1), limit_s, {})
        ours = results(set(choose(capacity, functions, Urgency([], [], same, same, set()))))
        draws = [results(random_choice(seconds, limit_s, rng)) for _ in range(RANDOM_CHOICES)]
        for name, row in (("budget", ours), ("random", list(map(mean, zip(*draws, strict=True))))):
            print(f"{share:4.0%}  {name}  {row[0]:10.1%}  {row[1]:10.1%}  {row[2]:6.1%}")
    return ours[2] == 1


def write_pytest(folder: Path, times: dict[str, float]) -> None:
    files: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for test_id in times:
        name, _, values = test_id.partition("[")
        file, _, function = name.partition("::")
        files[file][function].append(values.removesuffix("]"))
    for file, functions in files.items():
        lines, last_class = ["from grids import grid"], ""
        for function, ids in sorted(functions.items()):
            owner, _, name = function.rpartition("::")
            if owner and owner != last_class:
                lines.append(f"class {owner}:")
            last_class, indent = owner, "    " if owner else ""
            names = [f"p{n}" for n in range(max(map(len, (i.split("-") for i in ids))))]
            if ids == [""]:
                names = []
            else:
                lines.append(f"{indent}@grid({names}, {chr(10).join(ids)!r})")
            lines.append(
                f"{indent}def {name}({', '.join(['self', *names] if owner else names)}): 0"
            )
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text("\n".join(lines) + "\n")
    (folder / "grids.py").write_text(
        "import pytest\n"
        "def grid(names, text):\n"
        "    ids = text.split('\\n')\n"
        "    rows = [(*i.split('-'), *[None] * len(names))[: len(names)] for i in ids]\n"
        "    return pytest.mark.parametrize(names, rows, ids=ids)\n"
    )
    (folder / "pytest.ini").write_text(
        "[pytest]\npythonpath = .\naddopts = --import-mode=importlib\n"
        "disable_test_id_escaping_and_forfeit_all_rights_to_community_support = true\n"
    )


def write_plain(folder: Path, times: dict[str, float]) -> None:
    cases = [{"name": name, "run": "true"} for name in times]
    (folder / "npuflow.json").write_text(json.dumps({"cases": cases}))


def commands(times: dict[str, float], form: str) -> bool:
    budget = ("--budget", f"{SHARES[-1] * sum(times.values()) / CARDS:.0f}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (write_pytest if form == "pytest" else write_plain)(folder, times)
        with (folder / "times.tsv").open("w", newline="") as file:
            table = csv.writer(file, delimiter="\t")
            table.writerow(("example", "build_s", "run_s", "verify_s"))
            table.writerows((test, "", run_s, "") for test, run_s in times.items())
        flags = ("--device", "host", "--cards", ",".join(map(str, range(CARDS))), "--no-history")
        flags += ("--schedule-report", str(folder / "times.tsv"))
        return all([timed(folder, "plan", *flags), timed(folder, "list", *budget, *flags)])


def timed(folder: Path, command: str, *flags: str) -> bool:
    programs = Path(sys.executable).parent
    environ = {**os.environ, "PATH": f"{programs}:{os.environ['PATH']}"}
    environ["NPUFLOW_LOCK_DIR"] = str(folder / "locks")
    started_s = time.monotonic()
    with (folder / "output").open("w") as output:
        words = [programs / "npuflow", command, folder, *flags]
        process = subprocess.Popen(words, stdout=output, env=environ)
        _, status, usage = os.wait4(process.pid, 0)
    wall_s, cpu_s = time.monotonic() - started_s, usage.ru_utime + usage.ru_stime
    lines = (folder / "output").read_text().splitlines()
    print(*(lines[:3] if command == "plan" else lines[-1:]), sep="\n")
    print(f"{command}: {wall_s:.0f} s, {cpu_s:.0f} s of CPU, {usage.ru_maxrss >> 10} MB at most\n")
    return not status and wall_s <= LIMIT_S


if __name__ == "__main__":
    with collector_paused():
        durations, part = read_times(sys.argv[1]), sys.argv[2]
        is_met = faults(durations) if part == "faults" else commands(durations, part)
    sys.exit(0 if is_met else 1)
