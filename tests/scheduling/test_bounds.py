from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given, settings
from planning_workloads import names, pools, workload_of, workloads

from npuflow.scheduling.bounds import lower_bound
from npuflow.scheduling.simulator import makespan
from npuflow.scheduling.workload import BUILD, RUN, VERIFY, Plan, Pools


def optimum(workload, pools):
    """Try every order of stages and every slot, so schedules that wait on purpose count too."""
    cases = range(len(workload))
    stages = [[s for s in range(3) if workload.has_stage[case][s]] for case in cases]
    widths = {BUILD: pools.jobs, VERIFY: pools.jobs, "cpu": pools.cpu_slots}
    widths |= {("card", card): pools.slots for card in range(pools.cards)}
    pool_names = list(widths)

    def put(values, index, value):
        return (*values[:index], value, *values[index + 1 :])

    def pools_for(case, stage, pins):
        if stage != RUN:
            return [stage]
        if not workload.uses_card[case]:
            return ["cpu"]
        pinned = [pool for group, pool in pins if group == workload.groups[case]]
        return pinned or pool_names[3:]

    @cache
    def best(done, ends, free, pins, now):
        """Stages are placed in order of start, none before `now`."""
        found = []
        for case in (case for case in cases if done[case] < len(stages[case])):
            stage = stages[case][done[case]]
            waits = [*workload.needs[case], *(workload.after[case] if stage != BUILD else ())]
            if any(done[other] < len(stages[other]) for other in waits):
                continue
            for pool in pools_for(case, stage, pins):
                index = pool_names.index(pool)
                start = max(now, ends[case], free[index][0], *(ends[other] for other in waits))
                end = start + workload.seconds[case][stage]
                group = workload.groups[case] if pool in pool_names[3:] else None
                found.append(
                    best(
                        put(done, case, done[case] + 1),
                        put(ends, case, end),
                        put(free, index, tuple(sorted((end, *free[index][1:])))),
                        pins | {(group, pool)} if group else pins,
                        start,
                    )
                )
        return min(found, default=max(ends))

    zeros = (0,) * len(workload)
    return best(zeros, zeros, tuple((0,) * w for w in widths.values()), frozenset(), 0)


@pytest.mark.slow
@settings(max_examples=120)
@given(workloads(max_cases=4), pools(widest=2))
def test_the_bound_never_exceeds_the_optimum(workload, pools):
    assert lower_bound(workload, pools).seconds <= optimum(workload, pools) + 1e-9


@settings(max_examples=200)
@given(workloads(max_cases=20), pools())
def test_the_bound_never_exceeds_a_simulated_run(workload, pools):
    end_s = makespan(workload, pools, Plan(range(len(workload))))
    assert lower_bound(workload, pools).seconds <= end_s + 1e-9


@pytest.mark.parametrize(
    ("times", "options", "resource", "seconds"),
    [
        ((1, 10, 2), {}, "cards", 23),
        ((10, 1, 2), {}, "build", 23),
        ((1, 2, 10), {}, "verify", 23),
        ((1, 10, 2), {"on_cpu": "abcd"}, "cpu", 43),
        ((1, 10, 2), {"groups": dict.fromkeys("abc", "g")}, "group", 33),
        ((None, 10, None), {}, "cards", 20),
    ],
)
def test_the_bound_names_the_busiest_resource(times, options, resource, seconds):
    bound = lower_bound(workload_of(dict.fromkeys("abcd", times), **options), Pools(2, 2))
    assert (bound.resource, bound.seconds, bound.chain) == (resource, seconds, ())


def test_slots_widen_cards_and_groups():
    workload = workload_of(
        dict.fromkeys("abcd", (None, 10, None)), groups=dict.fromkeys("abc", "g")
    )
    assert lower_bound(workload, Pools(1, 1, slots=2)).seconds == 20
    assert lower_bound(workload, Pools(1, 2, slots=2)).seconds == 15


def test_a_chain_counts_the_build_of_a_dependent_and_not_that_of_a_follower():
    seconds = {"z": (8, 1, 1), "a": (5, 1, 1), "b": (5, 1, 1), "other": (1, 1, 1)}
    workload = workload_of(seconds, needs={"b": "a", "other": "a"}, after={"z": "b"})
    bound = lower_bound(workload, Pools(4, 4))
    assert (bound.resource, bound.seconds) == ("chain", 16)
    assert names(workload, bound.chain) == ["a", "b", "z"]


@pytest.mark.parametrize("ran", [(True, False, False), (False, False, False)])
def test_a_case_that_ended_early_is_no_link_in_a_chain(ran):
    seconds = {"a": (None, 10, None), "b": (0, 0, 0), "c": (None, 10, None)}
    workload = workload_of(seconds, after={"b": "a", "c": "b"})
    measured = replace(workload, has_stage=[workload.has_stage[0], ran, workload.has_stage[2]])
    assert lower_bound(workload, Pools(2, 2)).seconds == 20
    assert lower_bound(measured, Pools(2, 2)).seconds == 10


def test_an_empty_workload_takes_no_time():
    assert lower_bound(workload_of({}), Pools(1, 1)).seconds == 0
