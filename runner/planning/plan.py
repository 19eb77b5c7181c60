"""From the selected cases to a plan: estimate their times, order them and batch them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from npuflow.history.device_needs import with_device_needs
from npuflow.history.estimates import fill_estimates
from npuflow.history.samples import Past
from npuflow.history.store import History
from npuflow.records.planned import Budget
from npuflow.runner.execution.baseline import Metrics, baseline_path, read_baseline
from npuflow.runner.execution.known_failures import KnownFailures
from npuflow.runner.git.state import run_kind
from npuflow.runner.options import PlanOptions, RunOptions
from npuflow.runner.planning.schedule_file import (
    check_schedule,
    listed_ids,
    read_schedule,
    write_schedule,
)
from npuflow.runner.setup import RunSetup
from npuflow.scheduling.planner import Planner
from npuflow.scheduling.workload import Estimate, Plan, Workload
from npuflow.suites.case import Case
from npuflow.suites.collector import collector_paused
from npuflow.suites.errors import InputError
from npuflow.suites.frozen import frozen
from npuflow.suites.messages import Notify, quoted_list
from npuflow.suites.selection import split_skipped, with_all_they_need


@frozen()
class RunPlan:
    setup: RunSetup
    """Without the cases that the budget leaves out."""
    budget: Budget | None
    cases: Sequence[Case]
    """The cases to dispatch, numbered as in `workload`."""
    skipped: Mapping[str, str]
    """The reason, by id, for each of the others."""
    workload: Workload
    plan: Plan
    planner: Planner | None
    """If `plan` is a draft, this makes the final one."""
    timings: Mapping[str, Estimate]
    """What is really known, by id. The workload has guesses for the rest."""
    listed: Sequence[str]
    """The ids in the schedule file."""
    history: History | None
    past: Mapping[str, Past]
    baseline: Metrics
    """The pinned metrics for this kind of card."""
    known_failures: KnownFailures


class KnownTimings(NamedTuple):
    history: History | None
    past: Mapping[str, Past]
    timings: dict[str, Estimate]


def known_timings(setup: RunSetup, options: PlanOptions, notify: Notify) -> KnownTimings:
    suite, history = setup.suite, None
    if not options.no_history:
        history = History.of(suite, setup.card_kind, notify)
    past = history.past(setup.git.viewpoint(suite, options)) if history else {}
    timings = {case: known.estimate for case, known in past.items() if known.estimate}
    for case, timing in reported_timings(setup, options).items():
        if not timing.memory_bytes and (learned_bytes := timings.get(case, timing).memory_bytes):
            timing = replace(timing, memory_bytes=learned_bytes)
        timings[case] = timing
    if history and (setup.pools.slots > 1 or setup.pools.card_free_bytes):
        timings = with_device_needs(timings, history, setup.pools.slots)
    repeats = (case for case in setup.cases if case.repeat_of and case.original_id in timings)
    timings |= {case.id: timings[case.original_id] for case in repeats}
    return KnownTimings(history, past, timings)


@collector_paused()
def plan_cases(setup: RunSetup, options: PlanOptions, notify: Notify) -> RunPlan:
    """A real run gets a draft where the final plan would keep its first builds waiting."""
    history, past, timings = known_timings(setup, options, notify)
    choice = None
    if options.budget and not (isinstance(options, RunOptions) and options.resume):
        from npuflow.runner.planning.budget import within_budget  # off the path to the first case

        choice = within_budget(setup, options, history, past, timings, notify)
        setup = replace(setup, cases=choice.cases)
    cases, skipped = split_skipped(setup.cases)
    workload = Workload.of(cases, choice.estimates if choice else fill_estimates(cases, timings))
    listed = _listed(setup, cases, options, notify)
    may_stop = isinstance(options, RunOptions) and options.max_failures
    planner = Planner(
        "default" if setup.is_ordered and options.schedule == "auto" else options.schedule,
        workload,
        setup.pools,
        timings,
        listed,
        options.schedule_frontload_count,
        urgent=_likely_failures(cases, past) if may_stop and options.schedule == "auto" else set(),
        may_batch=[case.batch for case in cases] if options.batch == "auto" else (),
        ordered=choice.plan if choice else None,
    )
    may_draft = isinstance(options, RunOptions) and not (options.dry_run or options.export_schedule)
    plan, unfinished = planner.draft() if may_draft else (planner.plan(), None)
    if options.export_schedule:
        write_schedule(options.export_schedule, (cases[i].name for i in plan.order))
    return RunPlan(
        setup,
        choice.budget if choice else None,
        cases,
        skipped,
        workload,
        plan,
        unfinished,
        timings,
        listed,
        history,
        past,
        *_pinned(setup, cases, options, notify),
    )


def reported_timings(setup: RunSetup, options: PlanOptions) -> dict[str, Estimate]:
    if not options.schedule_report:
        return {}
    from npuflow.history.timing_files import read_timings  # off the path to the first case

    return read_timings(options.schedule_report, setup.suite.cases)


def _likely_failures(cases: Sequence[Case], past: Mapping[str, Past]) -> set[int]:
    """A run that stops at a failure should meet these early. They include what they need."""
    by_id = {case.id: case for case in cases}
    failed = [name for name in by_id if name in past and past[name].failed_recently]
    urgent = with_all_they_need(failed, by_id)
    return {number for number, case in enumerate(cases) if case.id in urgent}


def _pinned(
    setup: RunSetup, cases: Sequence[Case], options: PlanOptions, notify: Notify
) -> tuple[Metrics, KnownFailures]:
    if not setup.card_kind:
        return {}, KnownFailures({}, "")
    path = baseline_path(setup.suite)
    baseline = read_baseline(path)
    pinned = baseline.card_kinds.get(setup.card_kind, {})
    ruled = {case.original_id: case.metrics for case in cases if case.metrics}
    if bare := [
        name for name, rules in ruled.items() if rules.keys() - pinned.get(name, {}).keys()
    ]:
        notify(
            f"{path.name} has no baseline for {quoted_list(bare)} on {setup.card_kind} cards, so a "
            "worse number cannot fail them. Pin one with `npuflow baseline SUITE --from RESULTS`."
        )
    # Whoever repeats or bisects a case wants to see it fail.
    is_hunting = run_kind(setup.suite, options) in ("repeat", "bisect")
    return pinned, KnownFailures({} if is_hunting else baseline.failures, setup.card_kind)


def _listed(
    setup: RunSetup, cases: Sequence[Case], options: PlanOptions, notify: Notify
) -> list[str]:
    path = options.schedule_file
    if path is None and options.schedule == "fixed":
        path = setup.suite.schedule_file
    if path is None:
        if options.schedule == "fixed":
            raise InputError("--schedule fixed needs an order. Pass --schedule-file FILE.")
        if options.strict_schedule:
            notify("--strict-schedule has no effect without --schedule-file.")
        return []
    names = read_schedule(path)
    if options.schedule != "fixed":
        notify(f"{path} has no effect without --schedule fixed.")
    if options.strict_schedule:
        check_schedule(path, names, [c.name for c in cases], [c.name for c in setup.suite.cases])
    listed = listed_ids(names, cases)
    if cases and not listed and options.schedule == "fixed":
        notify(f"{path} names none of the cases to run, so they keep the suite's order.")
    return listed
