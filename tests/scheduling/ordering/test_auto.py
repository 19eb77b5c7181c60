import subprocess
import sys
from dataclasses import replace
from random import Random
from statistics import mean

import pytest
from hypothesis import given, settings
from planning_workloads import names, pools, timings_of, workload_of, workloads

from npuflow.scheduling.bounds import lower_bound
from npuflow.scheduling.ordering.candidates import Candidates, Weights
from npuflow.scheduling.ordering.strategies import STRATEGIES, make_plan
from npuflow.scheduling.simulator import makespan
from npuflow.scheduling.workload import Pools


def planned(workload, pools, strategy="auto"):
    listed = workload.ids[::-1]
    return make_plan(strategy, workload, pools, timings=timings_of(workload), listed=listed)


def nightly(seed, count=100):
    """Skewed stage times, with one chain of long builds at the end of the suite."""
    rng = Random(seed)
    seconds = {
        f"c{case}": [rng.lognormvariate(mu, 0.7) for mu in (2.5, 1.5, 0)] for case in range(count)
    }
    seconds |= {"library": (40, 3, 1), "package": (60, 3, 1), "user": (20, 5, 1)}
    return workload_of(seconds, needs={"package": ["library"], "user": ["package"]})


@settings(max_examples=60)
@given(workloads(), pools())
def test_auto_is_never_worse_than_a_classic_strategy(workload, pools):
    ends = {s: makespan(workload, pools, planned(workload, pools, s)) for s in STRATEGIES}
    assert ends["auto"] == min(ends.values())


@settings(max_examples=40)
@given(workloads(), pools())
def test_every_order_of_a_plan_holds_each_case_once(workload, pools):
    plan = planned(workload, pools)
    for order in filter(None, (plan.order, plan.run_order, plan.verify_order)):
        assert sorted(order) == list(range(len(workload)))


@pytest.mark.slow
@pytest.mark.parametrize("pools", [Pools(jobs=12, cards=3), Pools(jobs=6, cards=4)])
def test_auto_ends_near_the_bound_and_stays_there_when_estimates_are_wrong(pools):
    workload = nightly(seed=pools.jobs)
    plan = planned(workload, pools)

    def over_bound(night):
        return makespan(night, pools, plan) / lower_bound(night, pools).seconds

    rng = Random(99)
    nights = (
        [tuple(s * rng.lognormvariate(0, 0.2) for s in times) for times in workload.seconds]
        for _ in range(20)
    )
    assert over_bound(workload) < 1.02
    assert mean(over_bound(replace(workload, seconds=night)) for night in nights) < 1.04


def test_the_same_input_gives_the_same_plan():
    first, second = (planned(nightly(1, count=20), Pools(4, 2)) for _ in range(2))
    assert first == second


def test_a_card_takes_first_the_run_with_the_longest_verify():
    workload = workload_of({"quick": (1, 5, 0), "slow": (2, 5, 30), "first": (0.5, 2, 0)})
    plan = planned(workload, Pools(3, 1))
    assert makespan(workload, Pools(3, 1), plan) == 37.5


def test_with_no_timings_the_cases_that_others_wait_for_go_first():
    workload = workload_of(
        dict.fromkeys(["x", "y", "late", "probe", "app", "lib", "base"], (0, 0, 0)),
        needs={"app": ["lib"], "lib": ["base"]},
        after={"late": ["probe"]},
    )
    plan = make_plan("auto", workload, Pools(2, 1), timings={})
    assert names(workload, plan.order) == ["base", "lib", "probe", "x", "y", "late", "app"]


def test_a_fan_of_needs_is_planned_and_reduced_without_loading_networkx():
    script = """
import sys
from npuflow.scheduling.graph import reduced
from npuflow.scheduling.ordering.strategies import make_plan
from npuflow.scheduling.workload import Pools, Workload
fan = Workload(
    "abc", [(1, 2, 3)] * 3, [(True,) * 3] * 3, [(), (0,), (0,)], [()] * 3, [None] * 3,
    [1] * 3, [0] * 3,
)
make_plan("auto", reduced(fan), Pools(2, 1), timings={})
assert "networkx" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_draft_keeps_short_builds_for_when_a_critical_link_falls_ready():
    seconds = {"library": (20, 1, 0), "package": (100, 1, 0)}
    seconds |= {f"long{n}": (18, 0.1, 0) for n in range(4)}
    seconds |= {f"short{n}": (1, 0.1, 0) for n in range(20)}
    workload, two = workload_of(seconds, needs={"package": ["library"]}), Pools(2, 1)
    candidates = Candidates(workload, two, end_s=122)
    careless, careful = candidates.plans(Weights(window=window) for window in (0, 0.2))
    assert makespan(workload, two, careful) < 123.5 < 135 < makespan(workload, two, careless)


@pytest.mark.parametrize("build_s", [None, 0.1])
def test_a_suite_too_large_to_compare_orders_still_ends_near_its_bound(build_s, monkeypatch):
    monkeypatch.setattr("npuflow.scheduling.ordering.auto._TOO_LARGE_TO_COMPARE", 100)
    rng, pools = Random(0), Pools(jobs=8, cards=8)
    runs_s = sorted(rng.lognormvariate(0, 1.3) for _ in range(500))
    workload = workload_of({f"c{n}": (build_s, run_s, None) for n, run_s in enumerate(runs_s)})
    bound_s = lower_bound(workload, pools).seconds
    assert makespan(workload, pools, planned(workload, pools)) < 1.01 * bound_s
    assert makespan(workload, pools, planned(workload, pools, "default")) > 1.05 * bound_s
