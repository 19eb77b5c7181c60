"""Race npuflow, CTest and Ninja on generated cases that are built, run and verified.

Every runner is given the same estimates. A peer first tries each way of setting its priorities,
and races with the better one.
"""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import runners
import workloads

NOISE = 0.2
"""The sigma of the real durations over the estimates."""

_TRIAL_SCALE = 0.5

SetUp = Callable[[list[workloads.Case], workloads.Shape, Path], list[str]]


@dataclass(frozen=True)
class Judged(runners.Timed):
    over_bound: float
    hand_off_ms: float


def race(
    shape: workloads.Shape, scale: float, rounds: int, environ: Mapping[str, str]
) -> dict[str, list[Judged]]:
    entrants: dict[str, SetUp] = {
        runners.WITH_SERVER: lambda _, shape, __: runners.npuflow(shape),
        runners.NO_PREFECT: lambda _, shape, __: runners.npuflow(shape, "--no-prefect"),
    }
    peers = {"CTest": runners.ctest}
    if max(shape.widths) == 1:  # an edge of Ninja's cannot take several places of a pool
        peers["Ninja"] = runners.ninja
    trial = shape.scaled(min(scale, _TRIAL_SCALE))
    for name, peer in peers.items():
        settings = [partial(_prioritised, peer, each) for each in runners.priorities(shape)]
        entrants[name] = min(settings, key=lambda set_up: _lap(set_up, trial, environ).over_bound)
    laps: dict[str, list[Judged]] = {name: [] for name in entrants}
    for _ in range(rounds):
        for name, set_up in entrants.items():
            laps[name].append(_lap(set_up, shape.scaled(scale), environ))
    return laps


def _prioritised(
    peer: Callable[..., list[str]],
    priority: Callable[[list[workloads.Case]], runners.Priority],
    cases: list[workloads.Case],
    shape: workloads.Shape,
    folder: Path,
) -> list[str]:
    return peer(cases, shape, priority(cases), folder)


def _lap(set_up: SetUp, shape: workloads.Shape, environ: Mapping[str, str]) -> Judged:
    cases = workloads.generate(shape, NOISE)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        workloads.write_suite(cases, folder)
        took = runners.timed(set_up(cases, shape, folder), folder, environ)
        makespan_s, gap_s = workloads.judge(cases, shape, folder)
        over_bound = makespan_s / workloads.bound_s(cases, shape, folder)
    return Judged(took.wall_s, took.peak_mb, over_bound, 1000 * gap_s)
