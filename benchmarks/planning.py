"""How planning time and memory grow with the suite, and how near the bound plans end.

    python benchmarks/planning.py [speed] [quality]

Exits 1 if a limit is missed. Each speed figure is the least of three fresh processes.
"""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from random import Random
from statistics import geometric_mean

from npuflow.scheduling.bounds import lower_bound
from npuflow.scheduling.ordering.strategies import Strategy, make_plan
from npuflow.scheduling.simulator import makespan
from npuflow.scheduling.workload import Estimate, Plan, Pools, Workload

AUTO_LIMITS_S = {500: 2.0, 5_000: 10.0}
MAX_GROWTH = 15
MAX_MEMORY_MB = 1_000
SHAPES = {
    "card-bound": (300, Pools(jobs=32, cards=6), False),
    "build-bound": (200, Pools(jobs=8, cards=4), False),
    "balanced": (150, Pools(jobs=8, cards=2), False),
    "edges": (400, Pools(jobs=16, cards=4), True),
    "small, edges": (40, Pools(jobs=8, cards=2), True),
}


def generated(count: int, edges: bool, seed: int = 0) -> Workload:
    """Log-normal times. With edges, 3 cases in 10 have `needs`, and 1 in 10 `after` or a group."""
    rng = Random(seed)

    def earlier(case: int, share: float) -> tuple[int, ...]:
        if not (edges and case and rng.random() < share):
            return ()
        return tuple({rng.randrange(case) for _ in range(rng.randint(1, 3))})

    def stage_times() -> tuple[float, float, float]:
        return rng.lognormvariate(2.7, 0.8), rng.lognormvariate(1.4, 0.6), rng.lognormvariate(0, 1)

    cases = range(count)
    return Workload(
        ids=[f"case_{case}" for case in cases],
        seconds=[stage_times() for _ in cases],
        has_stage=[(True, True, True)] * count,
        needs=[earlier(case, 0.3) for case in cases],
        after=[earlier(case, 0.1) for case in cases],
        groups=[f"g{rng.randrange(5)}" if edges and rng.random() < 0.1 else None for _ in cases],
        cards=[1] * count,
        memory_bytes=[0] * count,
    )


def planned(strategy: Strategy, workload: Workload, pools: Pools) -> Plan:
    timings = {name: Estimate(*s) for name, s in zip(workload.ids, workload.seconds, strict=True)}
    return make_plan(strategy, workload, pools, timings=timings)


def cost(strategy: Strategy, count: int, edges: bool) -> tuple[float, float]:
    """CPU seconds of planning, and the peak megabytes of the process."""
    workload = generated(count, edges)
    started_s = time.process_time()
    planned(strategy, workload, Pools(jobs=16, cards=4))
    return time.process_time() - started_s, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def speed() -> bool:
    print(f"{'strategy':14}{'edges':7}{'500':>8}{'5,000':>8}{'50,000':>8}{'growth':>8}{'peak':>9}")
    met = True
    strategies: list[Strategy] = ["auto", "npu-idle-min"]
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
        for strategy in strategies:
            for edges in (False, True):
                took_s = {}
                for count in (500, 5_000, 50_000):
                    tries = [fresh.submit(cost, strategy, count, edges) for _ in range(3)]
                    took_s[count], peak_mb = min(each.result() for each in tries)
                growth = took_s[50_000] / took_s[5_000]
                times = "".join(f"{seconds:6.2f} s" for seconds in took_s.values())
                print(f"{strategy:14}{edges!s:7}{times}{growth:7.1f}x{peak_mb:6.0f} MB", flush=True)
                met &= growth <= MAX_GROWTH and peak_mb <= MAX_MEMORY_MB
                if strategy == "auto":
                    met &= all(took_s[count] <= limit for count, limit in AUTO_LIMITS_S.items())
    return met


def over_bound(strategy: Strategy, workload: Workload, pools: Pools) -> tuple[float, float]:
    """With exact estimates, and over twenty nights on which they are 20% off."""
    plan, rng = planned(strategy, workload, pools), Random(1)

    def noisy(times: tuple[float, float, float]) -> tuple[float, float, float]:
        build_s, run_s, verify_s = (s * rng.lognormvariate(0, 0.2) for s in times)
        return build_s, run_s, verify_s

    nights = [replace(workload, seconds=list(map(noisy, workload.seconds))) for _ in range(20)]
    exact, *off = (
        makespan(night, pools, plan) / lower_bound(night, pools).seconds
        for night in [workload, *nights]
    )
    return exact, geometric_mean(off)


def quality() -> bool:
    strategies: list[Strategy] = ["auto", "npu-idle-min", "build-desc", "default"]
    print(f"{'exact / noisy':14}", *(f"{strategy:>15}" for strategy in strategies))
    met = True
    for name, (count, pools, edges) in SHAPES.items():
        draws = [generated(count, edges, seed) for seed in range(3)]
        by_draw = ([over_bound(s, draw, pools) for draw in draws] for s in strategies)
        means = [[geometric_mean(each) for each in zip(*pairs, strict=True)] for pairs in by_draw]
        print(f"{name:14}", *(f"  {exact:.3f} / {off:.3f}" for exact, off in means), flush=True)
        met &= means[0] == min(means)
    return met


if __name__ == "__main__":
    parts = {"speed": speed, "quality": quality}
    results = [parts[name]() for name in sys.argv[1:] or parts]
    sys.exit(0 if all(results) else "A limit was missed.")
