import random
import subprocess
import sys
from collections import deque
from dataclasses import replace
from itertools import pairwise
from unittest.mock import patch

import networkx as nx
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from planning_workloads import pools, workload_of, workloads

from npuflow.scheduling.batching import batches as batching
from npuflow.scheduling.batching.batches import batched, candidates, short_cases
from npuflow.scheduling.batching.task_costs import (
    MOST_CASES,
    idle_share,
    overhead_s,
    task_count,
    window_count,
)
from npuflow.scheduling.dispatcher import Dispatcher
from npuflow.scheduling.simulator import simulate
from npuflow.scheduling.workload import Batch, Plan, Pools

POOLS = Pools(jobs=4, cards=2)


def uniform(count, stage_s, **edges):
    return workload_of(dict.fromkeys(range(count), (stage_s,) * 3), **edges)


def in_suite_order(workload, pools=POOLS, may_batch=None):
    plan = Plan(range(len(workload)))
    return batched(workload, pools, plan, may_batch or [True] * len(workload))


def members(batches):
    return [case for batch in batches for case in batch.cases]


@st.composite
def suites(draw):
    """Mostly short cases with edges, in any order. Some are long, and some opt out."""
    workload = draw(workloads(max_cases=40))
    rng = draw(st.randoms(use_true_random=True))
    seconds = [tuple(0.02 * s for s in times) for times in workload.seconds]
    orders = [rng.sample(range(len(workload)), len(workload)) for _ in range(3)]
    plan = Plan(*orders[: rng.randint(1, 3)])
    may_batch = [rng.random() < 0.9 for _ in seconds]
    return replace(workload, seconds=seconds), draw(pools()), plan, may_batch


def eagerly_batched(*suite, node_cap=batching.NODE_CAP):
    with patch.multiple(batching, _NEGLIGIBLE_CPU_S=0, NODE_CAP=node_cap):
        return batched(*suite)


def assert_sound(workload, batches, may_batch):
    cases = members(batches)
    assert len(cases) == len(set(cases))
    assert all(may_batch[case] for case in cases)
    batch_of = {case: batch for batch in batches for case in batch.cases}
    tasks = []
    for case, has_stage in enumerate(workload.has_stage):
        batch = batch_of.get(case, Batch((case,), True, ""))
        tasks.append([(batch, s if batch.by_stage else None) for s in range(3) if has_stage[s]])
        assert len({workload.uses_card[member] for member in batch.cases}) == 1
    graph = nx.DiGraph()
    for case, own in enumerate(tasks):
        nx.add_path(graph, dict.fromkeys(own))
        for other in (*workload.needs[case], *workload.after[case]):
            if tasks[other][-1][0] == own[0][0]:
                assert not batch_of[case].by_stage
            else:
                graph.add_edge(tasks[other][-1], own[0])
    assert nx.is_directed_acyclic_graph(graph)
    assert len(graph) == task_count(workload, batches)


@given(suites(), st.integers(2, 60))
def test_the_graph_of_tasks_is_acyclic_and_the_plan_no_longer(suite, node_cap):
    workload, pools, plan, may_batch = suite
    result = eagerly_batched(*suite, node_cap=node_cap)
    assert_sound(workload, result.batches, may_batch)
    assert sorted(result.order) == sorted(plan.order)
    before, after = (simulate(workload, pools, each).makespan_s for each in (plan, result))
    assert after <= before + 1e-9
    assert eagerly_batched(*suite, node_cap=node_cap) == result


@given(suites(), st.booleans())
def test_every_candidate_is_sound_and_within_its_limit(suite, coarsen):
    workload, pools, plan, may_batch = suite
    short = short_cases(workload, may_batch)
    found = candidates(workload, simulate(workload, pools, plan), short, coarsen=coarsen)
    for (limit_s, _), batches in zip(batching._LIMITS_S, found, strict=True):
        assert_sound(workload, batches, short)
        for batch in batches:
            assert sum(sum(workload.seconds[case]) for case in batch.cases) <= limit_s + 1e-9


def verdicts(workload, pools, plan, failing):
    dispatcher = Dispatcher(workload, pools, plan)
    for slot in range(pools.cards * pools.slots):
        dispatcher.cards.open(slot)
    found, running = {}, deque()
    while dispatcher.unfinished:
        running += dispatcher.starts()
        case, stage, _ = running.popleft()
        passed = (case, stage) not in failing
        if dispatcher.stage_ended(case, passed):
            found[case] = "passed" if passed else f"failed in stage {stage}"
            found |= {skipped: "skipped" for skipped, _ in dispatcher.case_ended(case, passed)}
    return found


@settings(max_examples=60)
@given(suites(), st.sets(st.tuples(st.integers(0, 39), st.integers(0, 2)), min_size=1))
def test_a_batched_plan_gives_the_same_verdicts_under_any_failures(suite, failing):
    workload, pools, plan, _ = suite
    result = eagerly_batched(*suite)
    assume(result.batches)
    assert verdicts(workload, pools, result, failing) == verdicts(workload, pools, plan, failing)


@pytest.mark.parametrize(("count", "stage_s"), [(20, 0.05), (500, 0.2), (500, 0)])
def test_a_small_a_slow_and_an_untimed_suite_are_left_alone(count, stage_s):
    assert in_suite_order(uniform(count, stage_s)) == Plan(range(count))


def test_short_cases_share_tasks_while_long_ones_and_those_that_opt_out_do_not():
    seconds = dict.fromkeys(range(600), (0.03, 0.02, 0.01)) | {7: (3, 1, 1)}
    workload = workload_of(seconds)
    plan = in_suite_order(workload, may_batch=[case != 300 for case in seconds])
    assert set(seconds) - set(members(plan.batches)) == {7, 300}
    assert all(batch.by_stage for batch in plan.batches)
    assert task_count(workload, plan.batches) < 60


def test_sarkar_makes_single_tasks_of_a_chain_that_packing_cannot_touch():
    workload = uniform(200, 0.02, needs={b: [a] for a, b in pairwise(range(200))})
    batches = in_suite_order(workload).batches
    assert {(batch.mode, batch.by_stage) for batch in batches} == {("LINES", False)}
    assert task_count(workload, batches) < 20


def test_untimed_cases_share_tasks_only_if_they_are_tests_of_files():
    commands = uniform(1000, 0)
    tests = replace(commands, sequences={case: f"file {case // 50}" for case in range(1000)})
    assert not in_suite_order(commands).batches
    assert task_count(tests, in_suite_order(tests).batches) < 100


def test_short_cases_far_apart_in_time_do_not_share_a_task():
    seconds = dict.fromkeys(range(101), (0.02, 0.02, 0.02)) | {50: (600, 1, 1)}
    batches = in_suite_order(workload_of(seconds), Pools(jobs=1, cards=1)).batches
    assert batches
    assert all(max(batch.cases) < 50 or min(batch.cases) > 50 for batch in batches)


def test_a_priority_that_scatters_the_runs_is_lined_up_with_the_builds():
    workload, pools = uniform(600, 0.03), Pools(jobs=4, cards=1)
    plan = Plan(range(600), random.Random(0).sample(range(600), 600))
    result = batched(workload, pools, plan, [True] * 600)
    assert idle_share(simulate(workload, pools, result), result.batches) < 0.1
    assert idle_share(simulate(workload, pools, plan), result.batches) > 0.5


def test_an_order_with_no_priority_for_runs_is_kept():
    plan = Plan(random.Random(0).sample(range(300), 300))
    result = batched(uniform(300, 0.02), POOLS, plan, [True] * 300)
    assert result.batches
    assert replace(result, batches=()) == plan


@pytest.mark.slow
@pytest.mark.parametrize("chained", [False, True])
def test_an_untimed_suite_is_batched_just_under_the_node_cap(chained):
    workload = uniform(3500, 0, needs={b: [a] for a, b in pairwise(range(3500)) if chained})
    assert 9990 < task_count(workload, in_suite_order(workload).batches) < 10_000


def test_a_run_that_prefect_shows_in_windows_of_time_gets_no_batches():
    workload = uniform(MOST_CASES + 1, 0.01)
    assert in_suite_order(workload).batches == ()
    assert not batching.may_need_batches(workload, [True] * len(workload))
    assert window_count(workload, cards=2, makespan_s=12) == 3 * (1 + 2 + 1)


def test_the_node_cap_takes_the_lightest_cases_first():
    workload = workload_of({case: (1 if case % 2 else 60,) * 3 for case in range(40)})
    plan = eagerly_batched(workload, POOLS, Plan(range(40)), [True] * 40, node_cap=100)
    assert task_count(workload, plan.batches) < 100
    assert all(case % 2 for case in members(plan.batches))


def test_nothing_is_packed_for_a_node_cap_that_is_out_of_reach():
    may_batch = [case < 5 for case in range(40)]
    assert not eagerly_batched(
        uniform(40, 9), POOLS, Plan(range(40)), may_batch, node_cap=50
    ).batches


def test_a_batch_has_a_task_for_each_stage_that_any_member_has():
    workload = workload_of({"a": (1, None, None), "b": (1, 1, None), "c": (1, 1, 1)})
    assert task_count(workload, []) == 6
    assert task_count(workload, [Batch((0, 1), True, "PACKING")]) == 5
    assert task_count(workload, [Batch((0, 1), False, "LINES")]) == 4


def test_idle_share_counts_the_pauses_between_a_tasks_commands():
    workload = workload_of({"a": (1, None, None), "b": (6, None, None), "c": (1, None, None)})
    timeline = simulate(workload, Pools(jobs=1, cards=1), Plan(range(3)))
    assert idle_share(timeline, [Batch((0, 2), True, "PACKING")]) == 0.75
    assert idle_share(timeline, [Batch((0, 1), True, "PACKING")]) == 0


def test_tasks_cost_more_when_the_run_is_too_short_to_record_them():
    assert overhead_s(0, 10) == 0
    assert 0 < overhead_s(6000, 3600) == overhead_s(6000, 7200) < overhead_s(6000, 40)


def test_importing_batching_loads_neither_networkx_nor_the_coarsener():
    code = "import sys, npuflow.scheduling.batching.batches; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "npuflow.scheduling.batching.packing" in loaded
    assert {"networkx", "npuflow.scheduling.coarsening"}.isdisjoint(loaded)
