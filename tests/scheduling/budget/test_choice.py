"""The rules of `--budget`, with no process."""

from itertools import combinations, product
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npuflow.history.samples import Past
from npuflow.runner.options import PlanOptions
from npuflow.runner.planning.budget import within_budget
from npuflow.scheduling.budget.capacity import Capacity
from npuflow.scheduling.budget.choice import Urgency, choose
from npuflow.scheduling.simulator import makespan, simulate
from npuflow.scheduling.workload import Estimate, Pools, Workload
from npuflow.suites.case import Case, Definition, Step
from npuflow.suites.coverage import Coverage, coverage_of, functions_of
from npuflow.suites.errors import InputError

RUN = (Step("run", "true"),)
ONE_CARD = Pools(jobs=1, cards=1)
PASSED = Past(last_status="PASS", last_run_epoch_s=100)


def case(name, **fields):
    return Case(name, Path(), **{"run": RUN, **fields})


def grid(function, *sizes, **fields):
    cases = []
    for values in product(*map(range, sizes)):
        params = {f"p{axis}": str(value) for axis, value in enumerate(values)}
        cases.append(
            case(f"{function}{values}", definition=Definition("", function, params), **fields)
        )
    return cases


def choice(cases, budget_s, seconds=None, past=None, pools=ONE_CARD):
    """Each case takes a second and has passed, unless it is said otherwise."""
    times = {each.id: (seconds or {}).get(each.id, 1) for each in cases}
    timings = {name: Estimate(1, run_s) for name, run_s in times.items() if run_s}
    pasts = {each.id: PASSED for each in cases} | (past or {})
    setup = SimpleNamespace(cases=cases, pools=pools, of_all_shards=())
    return within_budget(setup, PlanOptions(budget=budget_s), None, pasts, timings, print)


def ids(*args, **options):
    return {each.id for each in choice(*args, **options).cases}


def covered(cases, size):
    return {
        (each.definition.function, part)
        for each in cases
        for part in combinations(sorted(each.definition.params.items()), size)
    }


def test_functions_come_before_values_and_values_before_pairs():
    cases = [*grid("a", 3, 3, 3, 3), *grid("b", 2, 2), *grid("c", 2)]
    slow = {each.id: 3 for each in grid("c", 2)}
    for budget_s, complete in ((5, 0), (11, 1), (28, 2)):
        chosen = choice(cases, budget_s, slow).cases
        assert [covered(chosen, n) == covered(cases, n) for n in range(3)] == [
            n <= complete for n in range(3)
        ]
    assert coverage_of(functions_of(cases)) == Coverage(*(len(covered(cases, n)) for n in range(3)))


def test_a_function_too_large_to_look_at_whole_still_gets_its_rarest_pair():
    cases = grid("a", 7, 7, 7, 7)
    rare = case("rare", definition=Definition("", "a", {"p0": "0", "p1": "odd"}))
    chosen = choice([*cases, rare], 120, {"rare": 30}).cases
    assert covered(chosen, 2) == covered([*cases, rare], 2)


def test_failed_cases_come_first_then_new_ones_and_last_the_longest_without_a_run():
    cases = [*grid("a", 6), case("other")]
    failed, new, stale = (each.id for each in cases[3:6])
    past = {failed: PASSED._replace(last_status="FAIL"), new: Past()}
    assert ids(cases, 5, {failed: 5}, past) == {failed}
    assert ids(cases, 8, {failed: 5, new: 3}, past) == {failed, new}
    twins = [case(name, definition=Definition("", "f")) for name in "abcd"]
    assert ids(twins, 4, {"c": 3}, {"c": PASSED._replace(last_run_epoch_s=1)}) == {"a", "c"}
    assert stale not in ids(cases, 6, {stale: 2})


def test_a_test_that_skips_does_not_stand_for_its_function_however_quick_it_is():
    skips, runs = cases = grid("a", 2)
    past = {skips.id: PASSED._replace(last_status="SKIP")}
    assert ids(cases, 1, {skips.id: 0.01}, past) == {runs.id}


def test_a_case_brings_what_it_needs_or_stays_out_and_an_unlisted_file_always_comes():
    cases = [
        case("lib"),
        case("op", needs=("lib",), companions=("clean",)),
        case("clean", after=("op",)),
        case("huge lib"),
        case("big op", needs=("huge lib",)),
        case("broken file", always_selected=True),
        case("off", skip="no such chip"),
    ]
    past = dict.fromkeys(("op", "big op"), PASSED._replace(last_status="FAIL"))
    chosen = choice(cases, 4, {"huge lib": 4}, past)
    assert [each.id for each in chosen.cases] == ["lib", "op", "clean", "broken file", "off"]
    assert chosen.budget.left_out == 2


def test_a_budget_too_small_for_any_case_is_refused():
    with pytest.raises(InputError, match="too small for any case"):
        choice([case("a"), case("off", skip="why")], 0.5)


def test_a_long_case_is_not_lost_by_waiting_for_its_round():
    cases = [*(case(f"short {n}") for n in range(8)), *grid("a", 2)]
    long = cases[-1].id
    assert ids(cases, 9.5, {long: 9}, pools=Pools(jobs=1, cards=2)) == {each.id for each in cases}


def test_time_is_left_for_a_case_that_runs_after_all_others():
    cases = grid("a", 20)
    cases.append(case("summary", after=tuple(each.id for each in cases)))
    chosen = ids(cases, 5, {"summary": 2}, pools=Pools(jobs=1, cards=2))
    assert "summary" in chosen and len(chosen) > 4


def test_with_no_timings_each_file_gets_a_turn_before_any_gets_a_second_and_never_two_cards():
    cases = [each for name in "abc" for each in grid(name, 3, 3, 3, sequence=name)]
    chosen = choice(cases, 60, dict.fromkeys((each.id for each in cases), 0))
    workload = Workload.of(chosen.cases, {each.id: Estimate(0, 1) for each in cases})
    spans = simulate(workload, Pools(jobs=1, cards=2), chosen.plan).spans
    started = [chosen.cases[span.case] for span in spans]
    assert len(started) == len(cases) and covered(started[:3], 0) == covered(cases, 0)
    assert covered(started[:42], 2) == covered(cases, 2)
    assert len({(span.start_s, chosen.cases[span.case].name[0]) for span in spans}) == len(spans)


@pytest.mark.parametrize("cases", [grid("a", 30), grid("a", 3, 3, 3), [case(n) for n in "abcdefg"]])
def test_repeated_runs_reach_the_whole_suite_though_some_cases_cost_more(cases):
    rng = Random(0)
    workload = Workload.of(cases, {each.id: Estimate(0, rng.uniform(1, 3)) for each in cases})
    last_run = [0] * len(cases)
    for run in range(1, 4 * len(cases)):
        urgency = Urgency([], [], [run - 1 - last for last in last_run], last_run, set())
        for number in choose(Capacity(workload, ONE_CARD, 8, {}), functions_of(cases), urgency):
            last_run[number] = run
    assert all(last_run)


@settings(max_examples=60)
@given(st.randoms(use_true_random=True), st.integers(6, 40), st.integers(1, 3))
def test_the_plan_of_any_choice_ends_in_time_and_has_every_prerequisite(rng, budget_s, cards):
    cases = []
    for number in range(30):
        needs = tuple(each.id for each in rng.sample(cases, min(len(cases), rng.randint(0, 1))))
        kind = rng.choice([{}, {"group": "g"}, {"locks": ("port",)}, {"cards": 0}, {"build": RUN}])
        definition = Definition("", f"f{number % 3}", {"n": str(number % 4)})
        cases.append(case(str(number), needs=needs, definition=definition, **kind))
    cases += grid("file", 3, 4, sequence="file")
    pools = Pools(jobs=2, cards=cards)
    chosen = choice(cases, budget_s, {each.id: rng.uniform(1, 5) for each in cases}, pools=pools)
    names = {each.id for each in chosen.cases}
    assert all(names.issuperset(each.needs) for each in cases if each.id in names)
    if chosen.plan:
        workload = Workload.of(chosen.cases, chosen.estimates)
        assert 0 < makespan(workload, pools, chosen.plan) <= budget_s + 1e-6
    assert chosen.budget.left_out == len(cases) - len(names)
