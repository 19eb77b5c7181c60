"""Generated suites of sleeping cases, which stamp their own start and end."""

import json
import statistics
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

from npuflow.scheduling.bounds import lower_bound
from npuflow.scheduling.workload import Estimate, Pools, Workload
from npuflow.sources.registry import load_suite

STAGES = ("build", "run", "verify")

_STAGE_SCRIPT = """\
began=$EPOCHREALTIME
sleep "$3"
echo "$1 $2 $began $EPOCHREALTIME" >> stamps
"""


@dataclass(frozen=True)
class Shape:
    cases: int
    cards: int
    jobs: int
    mean_s: tuple[float, ...]
    """By stage. Times are log-normal around these."""
    with_needs: float = 0.0
    """The share of cases that need an earlier one."""
    widths: tuple[int, ...] = (1,)
    """The cases take these numbers of cards in turn."""

    def scaled(self, factor: float) -> "Shape":
        return replace(self, mean_s=tuple(factor * seconds for seconds in self.mean_s))


SHAPES = {
    "eight cards": Shape(160, cards=8, jobs=32, mean_s=(1.5, 0.6, 0.1), with_needs=0.02),
    "slow builds": Shape(80, cards=2, jobs=12, mean_s=(1.6, 0.3, 0.05), with_needs=0.02),
    "many edges": Shape(120, cards=4, jobs=16, mean_s=(1.0, 0.35, 0.1), with_needs=0.4),
    "tiny cases": Shape(500, cards=2, jobs=4, mean_s=(0.05, 0.04, 0.02)),
    "mixed widths": Shape(
        60, cards=8, jobs=16, mean_s=(0.3, 0.8, 0.05), widths=(1, 1, 1, 1, 1, 1, 2, 2, 4, 8)
    ),
}


@dataclass(frozen=True)
class Case:
    name: str
    estimated_s: tuple[float, ...]
    """What every runner is told."""
    actual_s: tuple[float, ...]
    needs: tuple[str, ...]
    cards: int

    def command(self, stage: int) -> list[str]:
        return ["bash", "stage.sh", self.name, STAGES[stage], str(self.actual_s[stage])]


def generate(shape: Shape, noise: float = 0.0, seed: int = 1) -> list[Case]:
    """`noise` is the sigma by which actual times differ from the estimates."""
    rng = Random(seed)

    def around(mean: float, sigma: float) -> float:
        return round(mean * rng.lognormvariate(-sigma * sigma / 2, sigma), 3)

    cases: list[Case] = []
    for number in range(shape.cases):
        estimated_s = tuple(around(mean, 0.7) for mean in shape.mean_s)
        actual_s = tuple(around(seconds, noise) for seconds in estimated_s)
        needs = (rng.choice(cases).name,) if cases and rng.random() < shape.with_needs else ()
        cards = shape.widths[number % len(shape.widths)]
        cases.append(Case(f"case{number}", estimated_s, actual_s, needs, cards))
    rng.shuffle(cases)
    return cases


def write_suite(cases: list[Case], folder: Path) -> None:
    (folder / "stage.sh").write_text(_STAGE_SCRIPT)
    entries = [
        {"name": case.name, "needs": case.needs}
        | ({"cards": case.cards} if case.cards > 1 else {})
        | {name: " ".join(case.command(stage)) for stage, name in enumerate(STAGES)}
        for case in cases
    ]
    (folder / "npuflow.yaml").write_text(
        json.dumps({"version": 2, "device": "host", "cases": entries})
    )
    rows = [("example", "build_s", "run_s", "verify_s")]
    rows += [(case.name, *map(str, case.estimated_s)) for case in cases]
    (folder / "timings.tsv").write_text("".join("\t".join(row) + "\n" for row in rows))


def bound_s(cases: list[Case], shape: Shape, folder: Path) -> float:
    actual = {case.name: Estimate(*case.actual_s) for case in cases}
    workload = Workload.of(load_suite(folder).cases, actual)
    return lower_bound(workload, Pools(shape.jobs, shape.cards)).seconds


def stamps(folder: Path) -> dict[tuple[str, str], tuple[float, float]]:
    """The start and the end, by case and stage."""
    rows = [line.split() for line in (folder / "stamps").read_text().splitlines()]
    at = {(name, stage): (float(began), float(ended)) for name, stage, began, ended in rows}
    if len(at) < len(rows):
        raise SystemExit("A stage ran twice.")
    return at


def judge(cases: list[Case], shape: Shape, folder: Path) -> tuple[float, float]:
    """The makespan and the median hand-off gap in the stamps, which must show a legal run."""
    at = stamps(folder)
    if len(at) < len(STAGES) * len(cases):
        raise SystemExit("Not every stage ran.")
    for case in cases:
        build, run, verify = (at[case.name, stage] for stage in STAGES)
        edges = [(build, run), (run, verify), *((at[n, "verify"], build) for n in case.needs)]
        if any(later[0] < earlier[1] for earlier, later in edges):
            raise SystemExit(f"A stage of {case.name} started too early.")

    gaps_s = []
    for stage in STAGES:
        # In a full pool, the nth end makes room for the start that comes `width` later.
        width = shape.cards if stage == "run" else shape.jobs
        takers = [case for case in cases for _ in range(case.cards if stage == "run" else 1)]
        starts = sorted((at[case.name, stage][0], at[case.name, "build"][1]) for case in takers)
        ends = sorted(at[case.name, stage][1] for case in takers)
        for (start, built), end in zip(starts[width:], ends, strict=False):
            if start < end:
                raise SystemExit(f"More than {width} {stage} stages ran at once.")
            if stage == "run" and built < end:
                gaps_s.append(start - end)
    makespan_s = max(end for _, end in at.values()) - min(start for start, _ in at.values())
    return makespan_s, statistics.median(gaps_s)
