"""From a suite's path and the options to a plan: load, select, find the cards, estimate, order."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from npuflow.devices.card import Card
from npuflow.devices.cpus import auto_jobs, auto_make_jobs, usable_cpus
from npuflow.devices.discovery import Found, find_cards, presmoke_arch
from npuflow.history.estimates import fill_estimates
from npuflow.history.samples import Past
from npuflow.history.store import History
from npuflow.history.suite_identity import suite_key
from npuflow.presmoke.options import PresmokeOptions
from npuflow.processes.commands import without_prefect
from npuflow.runner.options import PlanOptions
from npuflow.runner.schedule_file import check_schedule, read_schedule, write_schedule
from npuflow.scheduling.batching.batches import batched
from npuflow.scheduling.ordering.strategies import make_plan
from npuflow.scheduling.workload import Estimate, Plan, Pools, Workload
from npuflow.sources.environment import suite_environment
from npuflow.sources.presmoke.host import (
    cann_environment,
    cann_script,
    emptying_vendors,
    with_make_cap,
)
from npuflow.sources.presmoke.tree import PresmokeSettings, read_presmoke_tree
from npuflow.sources.registry import load_suite, locate_suite
from npuflow.suites.case import Case, Suite
from npuflow.suites.errors import InputError
from npuflow.suites.quantities import parse_bytes, split_ids
from npuflow.suites.selection import select, split_skipped

Notify = Callable[[str], None]


@dataclass(frozen=True, slots=True)
class RunSetup:
    """What to run and on what."""

    suite: Suite
    cases: Sequence[Case]
    """The selection, skipped cases included."""
    environ: Mapping[str, str]
    device: str
    card_ids: tuple[str, ...]
    cards: tuple[Card, ...]
    """Empty if no case uses one, or if the cards were only counted."""
    card_kind: str | None
    pools: Pools
    presmoke: PresmokeSettings | None


@dataclass(frozen=True, slots=True)
class RunPlan:
    cases: Sequence[Case]
    """The cases to dispatch, numbered as in `workload`."""
    skipped: Mapping[str, str]
    """The reason, by id, for each of the others."""
    workload: Workload
    plan: Plan
    timings: Mapping[str, Estimate]
    """What is really known, by id. The workload has guesses for the rest."""
    listed: Sequence[str]
    """The ids in the schedule file."""
    history: History | None
    past: Mapping[str, Past]


def set_up(path: Path, options: PlanOptions, notify: Notify, *, count_only: bool) -> RunSetup:
    """With `count_only`, cards that are named need not exist on this machine."""
    jobs = auto_jobs() if options.jobs == "auto" else int(options.jobs)
    wanted = split_ids(options.cards)
    # The drop-in means the tree even where a suite file stands beside it.
    located = path.resolve() if isinstance(options, PresmokeOptions) else locate_suite(path)
    if located.is_dir():
        suite, presmoke, environ, found = _open_tree(located, options, jobs, count_only)
    else:
        suite, presmoke, found = load_suite(located), None, None
        environ = (
            dict(os.environ)
            if count_only
            else suite_environment(suite, without_prefect(os.environ))
        )
    selection = select(suite, options.filter, options.exact_filter, options.exclude)
    for notice in selection.notices:
        notify(notice)

    card_ids: tuple[str, ...]
    device = (suite.device or "auto") if options.device == "auto" else options.device
    if not needs_card(selection.cases):
        found, card_ids = Found("host", ()), ()
    elif count_only and wanted and device != "host":
        found, card_ids = None, tuple(dict.fromkeys(wanted))
    else:
        if found is None or (count_only and wanted):
            found = find_cards(options.device, wanted, required=suite.device, environ=environ)
        card_ids = tuple(card.id for card in found.cards)
        for notice in found.notices:
            notify(notice)

    cpu_slots = usable_cpus() if options.cpu_run_slots == "auto" else int(options.cpu_run_slots)
    budget = parse_bytes(options.memory) if options.memory else None
    return RunSetup(
        suite=suite,
        cases=selection.cases,
        environ=environ,
        device=found.device if found else device,
        card_ids=card_ids,
        cards=found.cards if found else (),
        card_kind=(found.cards[0].kind if found.cards else "host") if found else None,
        pools=Pools(jobs, len(card_ids), options.npu_slots, cpu_slots, budget),
        presmoke=presmoke,
    )


def plan_cases(setup: RunSetup, options: PlanOptions, notify: Notify) -> RunPlan:
    suite = setup.suite
    cases, skipped = split_skipped(setup.cases)
    history = None
    if not options.no_history:
        history = History(suite_key(suite.name, suite.path), setup.card_kind, notify)
    past = history.past() if history else {}
    timings = {case: known.estimate for case, known in past.items() if known.estimate}
    for case, timing in reported_timings(setup, options).items():
        learned_bytes = timings.get(case, timing).memory_bytes
        timings[case] = replace(timing, memory_bytes=timing.memory_bytes or learned_bytes)

    workload = Workload.of(cases, fill_estimates(cases, timings))
    listed = _listed(setup, cases, options, notify)
    plan = make_plan(
        options.schedule,
        workload,
        setup.pools,
        timings=timings,
        listed=listed,
        frontload_count=options.schedule_frontload_count,
    )
    if options.batch == "auto":
        plan = batched(workload, setup.pools, plan, [case.batch for case in cases])
    if options.export_schedule:
        write_schedule(
            options.export_schedule, list(dict.fromkeys(cases[i].name for i in plan.order))
        )
    return RunPlan(cases, skipped, workload, plan, timings, listed, history, past)


def reported_timings(setup: RunSetup, options: PlanOptions) -> dict[str, Estimate]:
    if not options.schedule_report:
        return {}
    from npuflow.history.timing_files import read_timings  # off the path to the first case

    return read_timings(options.schedule_report, setup.suite.cases)


def needs_card(cases: Sequence[Case]) -> bool:
    return any(case.run and case.uses_card and not case.skip for case in cases)


def _open_tree(
    root: Path, options: PlanOptions, jobs: int, count_only: bool
) -> tuple[Suite, PresmokeSettings, dict[str, str], Found | None]:
    """The cards are found here only if they must tell the arch."""
    arch = options.arch or os.environ.get("PRESMOKE_ARCH")
    environ = dict(os.environ) if count_only and arch else cann_environment(root)
    found = None
    if not arch:
        wanted = None if count_only else split_ids(options.cards)
        found = find_cards(options.device, wanted, environ=environ)
        arch = presmoke_arch(found.cards)
    if not arch:
        raise InputError("No card here tells the arch. Pass --arch dav-2201 or --arch dav-3510.")
    state_dir = os.environ.get("PRESMOKE_SHARED_STATE_DIR")
    settings = PresmokeSettings(
        arch=arch,
        modes=tuple(split_ids(options.modes) or ()),
        make_jobs=auto_make_jobs(jobs) if options.make_jobs == "auto" else int(options.make_jobs),
        werror=options.werror,
        cpu_run_timeout_s=options.cpu_run_timeout,
        stages=options.stages,
        keep_artifacts=options.keep_artifacts,
        state_dir=Path(state_dir) if state_dir else None,
        env_script=cann_script(),
    )
    suite = read_presmoke_tree(root, settings)
    if not count_only:
        environ = with_make_cap(root, environ)
        if isinstance(options, PresmokeOptions) and options.empty_vendors:
            # As a `prepare` command it runs under the checkout's lock, once all input is accepted.
            suite = replace(suite, prepare=emptying_vendors(environ))
    return suite, settings, environ, found


def _listed(
    setup: RunSetup, cases: Sequence[Case], options: PlanOptions, notify: Notify
) -> list[str]:
    """The schedule file names cases, and each name stands for all of its variants."""
    path = options.schedule_file
    if path is None and options.schedule == "fixed" and (presmoke := setup.presmoke):
        name = f"{presmoke.arch}_{presmoke.modes[0]}.txt"
        path = setup.suite.folder / "scripts" / "presmoke" / "schedules" / name
    if path is None:
        if options.schedule == "fixed":
            raise InputError("--schedule fixed needs an order. Pass --schedule-file FILE.")
        if options.strict_schedule:
            notify("--strict-schedule has no effect without --schedule-file.")
        return []
    names = read_schedule(path)
    if options.schedule != "fixed":
        notify(f"{path} has no effect without --schedule fixed.")
    ids: dict[str, list[str]] = {}
    for case in cases:
        ids.setdefault(case.name, []).append(case.id)
    if options.strict_schedule:
        check_schedule(path, names, ids, {case.name for case in setup.suite.cases})
    listed = [case for name in names for case in ids.get(name, ())]
    if cases and not listed and options.schedule == "fixed":
        notify(f"{path} names none of the cases to run, so they keep the suite's order.")
    return listed
