"""`--budget`: from the selection and its history to the cases that fit, and their order."""

import math
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from npuflow.history.estimates import fill_estimates
from npuflow.history.samples import Past
from npuflow.history.store import History
from npuflow.history.table import LEFT_OUT
from npuflow.records.planned import Budget
from npuflow.runner.options import PlanOptions
from npuflow.runner.selection.case_options import files_changed
from npuflow.runner.setup import RunSetup
from npuflow.scheduling.budget.capacity import Capacity
from npuflow.scheduling.budget.choice import Urgency, choose
from npuflow.scheduling.planner import Planner
from npuflow.scheduling.simulator import simulate
from npuflow.scheduling.workload import Estimate, Plan, Pools, Workload, numbered
from npuflow.suites.affected import own_changes
from npuflow.suites.case import Case
from npuflow.suites.coverage import coverage_of, functions_of
from npuflow.suites.errors import InputError
from npuflow.suites.messages import Notify
from npuflow.suites.quantities import parse_seconds
from npuflow.suites.selection import split_skipped, with_all_they_need, without_outside_edges
from npuflow.suites.text import duration

_LONG = 0.25
"""A case that takes this share of the time goes first, unless more telling ones lose by that."""


class Choice(NamedTuple):
    cases: Sequence[Case]
    """With those that the suite skips, since they take no time."""
    estimates: Mapping[str, Estimate]
    plan: Plan | None
    """The most telling cases first. None leaves the order to the strategy."""
    budget: Budget


def within_budget(
    setup: RunSetup,
    options: PlanOptions,
    history: History | None,
    past: Mapping[str, Past],
    timings: Mapping[str, Estimate],
    notify: Notify,
) -> Choice:
    cases, skipped = split_skipped(setup.cases)
    estimates = fill_estimates(cases, timings)
    budget_s = parse_seconds(options.budget or "")
    setup_s = history.usual_setup_s() if history else 0.0
    limit_s = budget_s - setup_s

    functions = functions_of(cases)
    urgency = _urgency(setup, cases, options, history, past)

    def attempt(work_s: float) -> tuple[Sequence[Case], Plan, list[Case]]:
        """Also the cases with `after` edges that were taken, and then came too late."""
        rounds = choose(_capacity(cases, estimates, setup.pools, work_s), functions, urgency)
        taken = [cases[number] for number in sorted(rounds)]
        by_id = {cases[number].id: round_ for number, round_ in rounds.items()}
        in_time, plan = _in_time(taken, by_id, estimates, setup.pools, limit_s)
        ids = {case.id for case in in_time}
        return in_time, plan, [case for case in taken if case.after and case.id not in ids]

    chosen, plan, lost = attempt(limit_s)
    if lost:  # A case that runs after many others needs time to be left for it.
        ends = (estimates[case.id] for case in lost)
        fewer, their_plan, _ = attempt(limit_s - max(end.run_s + end.verify_s for end in ends))
        if {case.id for case in lost} <= {case.id for case in fewer}:
            chosen, plan = fewer, their_plan
    if cases and not chosen and not setup.of_all_shards:
        before = f", since a run takes {duration(setup_s)} to start" if setup_s else ""
        raise InputError(f"--budget {options.budget} is too small for any case{before}. Give more.")

    if cases and not timings:
        notify("No case has a known time yet. So they start in order until the budget is spent.")
    if setup.of_all_shards:
        functions = functions_of(split_skipped(setup.of_all_shards)[0])
    budget = Budget(budget_s, len(cases) - len(chosen), coverage_of(functions))
    surely_fits = not budget.left_out and all(case.id in timings for case in cases)
    keeps_order = surely_fits or options.schedule != "auto"
    by_id = {case.id: case for case in chosen}
    kept = [
        case if keeps_order else by_id.get(case.id, case)
        for case in setup.cases
        if case.id in by_id or case.id in skipped
    ]
    return Choice(without_outside_edges(kept), estimates, None if keeps_order else plan, budget)


def remember_left_out(history: History, cases: Iterable[Case], past: Mapping[str, Past]) -> None:
    """A case is new only once. Or else, in a suite that has never run whole, nearly all are."""
    never_ran = (case.id for case in cases if case.id not in past)
    history.remember(LEFT_OUT, dict.fromkeys(never_ran, int(time.time())))


def _capacity(
    cases: Sequence[Case], estimates: Mapping[str, Estimate], pools: Pools, limit_s: float
) -> Capacity:
    numbers = {case.id: number for number, case in enumerate(cases)}
    companions = {n: numbered(c.companions, numbers) for n, c in enumerate(cases) if c.companions}
    return Capacity(Workload.of(cases, estimates), pools, limit_s, companions)


def _urgency(
    setup: RunSetup,
    cases: Sequence[Case],
    options: PlanOptions,
    history: History | None,
    past: Mapping[str, Past],
) -> Urgency:
    starts_s = history.read(lambda t: [int(r.run.at_epoch_s) for r in t.rows()]) if history else []
    starts_s = sorted(starts_s or ())
    seen_before = history.facts(LEFT_OUT) if history else {}
    last_run_s, never_ran = [], Past()
    failed, new, skipping = set[int](), set[int](), set[int]()
    for number, case in enumerate(cases):
        own = past.get(case.id, never_ran)
        last_run_s.append(own.last_run_epoch_s or 0)
        if own.last_status == "FAIL":
            failed.add(number)
        elif own.last_status == "SKIP":
            skipping.add(number)
        elif not own.last_run_epoch_s and case.id not in seen_before:
            new.add(number)
    return Urgency(
        # Nothing is known of the tests that such a case stands for.
        required=[n for n, case in enumerate(cases) if case.placeholder or case.always_selected],
        urgent=(failed, _changed(setup, cases, options), new),
        runs_missed=[len(starts_s) - bisect_right(starts_s, last_s) for last_s in last_run_s],
        last_run_s=last_run_s,
        skipping=skipping,
    )


def _changed(setup: RunSetup, cases: Sequence[Case], options: PlanOptions) -> set[int]:
    """By their own file or their `paths`. A file that no case names makes none of them urgent."""
    if not options.changed_since:
        return set()
    ids = {name for name, _ in own_changes(setup.suite, files_changed(setup.suite, options))}
    return {number for number, case in enumerate(cases) if case.id in ids}


def _in_time(
    cases: Sequence[Case],
    rounds: Mapping[str, int],
    estimates: Mapping[str, Estimate],
    pools: Pools,
    limit_s: float,
) -> tuple[Sequence[Case], Plan]:
    """The cases that the dispatcher would end in time, if it took them round by round."""
    cut = _with_sequences_cut(without_outside_edges(cases), rounds)
    workload = Workload.of(cut, estimates)
    draft, _ = Planner("auto", workload, pools, {}).draft()
    orders = (draft.order, draft.run_order or draft.order, draft.verify_order or draft.order)
    turns = own_turns = [rounds[case.id] for case in cut]

    def plan_of(turns: Sequence[int], numbers: Mapping[int, int] | range) -> Plan:
        builds, runs, verifies = (
            [numbers[case] for case in sorted(order, key=turns.__getitem__) if case in numbers]
            for order in orders
        )
        return Plan(builds, runs, verifies)

    def late(turns: Sequence[int]) -> set[int]:
        plan = plan_of(turns, range(len(cut)))
        spans = simulate(workload, pools, plan).spans if estimates else ()
        return {span.case for span in spans if span.end_s > limit_s * (1 + 1e-9)}

    def first_round_of(cases: Iterable[int]) -> float:
        return min((own_turns[case] for case in cases), default=math.inf)

    too_late = late(turns)
    if long := {case for case in too_late if sum(workload.seconds[case]) > _LONG * limit_s}:
        hurried = [0 if case in long else turn for case, turn in enumerate(turns)]
        if first_round_of(others := late(hurried)) >= first_round_of(too_late):
            turns, too_late = hurried, others
    in_time = (
        case.id
        for number, case in enumerate(cut)
        if number not in too_late or case.placeholder or case.always_selected
    )
    ids = with_all_they_need(in_time, {case.id: case for case in cut})
    kept = [number for number, case in enumerate(cut) if case.id in ids]
    plan = plan_of(turns, {old: new for new, old in enumerate(kept)})
    return [cut[number] for number in kept], plan


def _with_sequences_cut(cases: Sequence[Case], rounds: Mapping[str, int]) -> list[Case]:
    """One part for each round, so that the first files do not take all the time.

    The parts of a file follow each other, unless its tests may be split anyway.
    """
    in_sequence = {case.id for case in cases if case.sequence}
    # With edges of their own, tests could come to wait for each other.
    whole = {c.sequence for c in cases if not in_sequence.isdisjoint((*c.needs, *c.after))}
    parts: defaultdict[str, defaultdict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, case in enumerate(cases):
        if case.sequence and case.sequence not in whole:
            parts[case.sequence][rounds[case.id]].append(number)

    cut = list(cases)
    for sequence, by_round in parts.items():
        *earlier, last = sorted(by_round)
        before: tuple[str, ...] = ()
        for round_ in (*earlier, last):
            numbers = by_round[round_]
            if round_ != last:  # The last is the largest, and so keeps its name and its cases.
                for number in numbers:
                    cut[number] = replace(cut[number], sequence=f"{sequence} #{round_}")
            if before and not (first := cut[numbers[0]]).splittable:
                cut[numbers[0]] = replace(first, after=(*first.after, *before))
            before = (cut[numbers[-1]].id,)
    return cut
