"""What batching makes of generated suites of short cases, and what Sarkar adds to packing.

    python benchmarks/batching.py [--cases N]

Each pair of figures is the number of tasks, and the share of the batches' Running time in which
none of their commands runs. Time is CPU time, also given in simulations of the same suite.
"""

import argparse
import random
import time
from collections.abc import Callable, Sequence

from npuflow.scheduling.batching.batches import batched, candidates, short_cases
from npuflow.scheduling.batching.task_costs import idle_share, task_count
from npuflow.scheduling.ordering.strategies import make_plan
from npuflow.scheduling.simulator import simulate
from npuflow.scheduling.workload import Batch, Pools, Workload

POOLS = Pools(jobs=4, cards=2)
STAGE_S = (0.05, 0.03, 0.02)
SHAPES: dict[str, Callable[[int], Sequence[int]]] = {
    "independent": lambda case: (),
    "chains of 8": lambda case: (case - 1,) if case % 8 else (),
    "fans of 8": lambda case: (case - case % 8,) if case % 8 else (),
    "one fan": lambda case: (0,) if case else (),
    "one chain": lambda case: (case - 1,) if case else (),
}
"""What each case needs."""


def generated(cases: int, needs: Callable[[int], Sequence[int]]) -> Workload:
    rng = random.Random(0)

    def seconds() -> tuple[float, float, float]:
        build_s, run_s, verify_s = (round(s * rng.lognormvariate(0, 0.4), 3) for s in STAGE_S)
        return build_s, run_s, verify_s

    return Workload(
        ids=[f"case{case}" for case in range(cases)],
        seconds=[seconds() for _ in range(cases)],
        has_stage=[(True, True, True)] * cases,
        needs=[needs(case) for case in range(cases)],
        after=[()] * cases,
        groups=[None] * cases,
        cards=[1] * cases,
        memory_bytes=[0] * cases,
    )


def report(name: str, workload: Workload) -> None:
    may_batch = [True] * len(workload)
    plan = make_plan("auto", workload, POOLS, timings={})
    started_s = time.process_time()
    plan = batched(workload, POOLS, plan, may_batch)
    batched_s = time.process_time()
    timeline = simulate(workload, POOLS, plan)
    cpu_s, simulation_s = batched_s - started_s, time.process_time() - batched_s

    def figures(batches: Sequence[Batch]) -> str:
        return f"{task_count(workload, batches):6} {idle_share(timeline, batches):4.0%}"

    print(f"{name}: {cpu_s:.1f} s, {cpu_s / simulation_s:.0f} simulations")
    print("  chosen           ", figures(plan.batches))
    short = short_cases(workload, may_batch)
    for label, coarsen in (("packing, by limit", False), ("Sarkar, by limit ", True)):
        found = candidates(workload, timeline, short, coarsen=coarsen)
        print(f"  {label}", *map(figures, found), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cases", type=int, default=2000)
    cases = parser.parse_args().cases
    for name, needs in SHAPES.items():
        report(name, generated(cases, needs))


if __name__ == "__main__":
    main()
