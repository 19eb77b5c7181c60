"""The first event of a run: all that a report must know of the suite, the host and the plan."""

import socket
import uuid
from collections.abc import Sequence
from dataclasses import fields
from datetime import datetime
from operator import attrgetter

from npuflow.devices.cpus import usable_memory_bytes
from npuflow.history.samples import Past
from npuflow.records.events import Replanned, RunStarted
from npuflow.records.planned import PlannedBatch, PlannedCase, Shard
from npuflow.runner.git.state import run_kind
from npuflow.runner.options import RunOptions
from npuflow.runner.planning.plan import RunPlan
from npuflow.runner.setup import RunSetup
from npuflow.scheduling.planner import Prediction, with_prediction
from npuflow.scheduling.workload import Estimate, Workload
from npuflow.suites.case import ALL_CARDS, Case
from npuflow.suites.options import Role

_OF_THE_CASE = [field.name for field in fields(PlannedCase) if hasattr(Case, field.name)]
_values_of = attrgetter(*_OF_THE_CASE)
_OF_ITS_PAST = {field.name for field in fields(PlannedCase)} & {*Past._fields} - {"estimate"}


def start_event(
    setup: RunSetup,
    planned: RunPlan,
    options: RunOptions,
    fingerprint: str,
    shard: Shard | None = None,
) -> RunStarted:
    suite, workload, plan = setup.suite, planned.workload, planned.plan
    estimates = dict(workload.estimates())

    head, kind = setup.git.head, run_kind(suite, options)
    # The build of a repeated case has the case's id, and its pass would read as a fix.
    past = planned.past if kind in ("full", "partial") else {}
    kept = set(options.with_role(Role.KEPT))
    first = plan_event(workload, with_prediction(workload, setup.pools, plan), 0.0)
    return RunStarted(
        run_id=str(uuid.uuid4()),
        suite=suite.name,
        suite_path=str(suite.path),
        fingerprint=fingerprint,
        started_at=datetime.now().astimezone(),
        host=socket.gethostname(),
        host_memory_bytes=usable_memory_bytes(),
        commit=head.commit,
        commit_problem=head.problem,
        branch=head.branch,
        default_branch=head.default_branch,
        dirty=bool(setup.git.dirty()),
        kind=kind,
        changed_since=options.changed_since,
        device=setup.device,
        card_kind=setup.card_kind or setup.device,
        cards=setup.card_ids,
        pools=setup.pools,
        schedule=options.schedule,
        cases=tuple(
            planned_case(case, estimates.get(case.id), past.get(case.id)) for case in setup.cases
        ),
        order=first.order,
        run_order=first.run_order,
        verify_order=first.verify_order,
        batches=first.batches,
        predicted_s=first.predicted_s,
        is_draft=bool(planned.planner),
        awaits_batches=bool(planned.planner and planned.planner.may_make_batches),
        budget=planned.budget,
        known_failures=planned.known_failures.summary(),
        shard=shard,
        dry_run=options.dry_run,
        repeat_command=_repeat_command(setup, options),
        repeat_end=suite.command_end,
        repeat_env=suite.repeat_env,
        options=options.model_dump(mode="json", include=kept) | dict(suite.options),
        settings=suite.settings,
        suggestions=suite.suggestions,
    )


def plan_event(workload: Workload, predicted: Prediction, at_s: float) -> Replanned:
    def ids(numbers: Sequence[int]) -> tuple[str, ...]:
        return tuple(workload.ids[number] for number in numbers)

    plan = predicted.plan
    return Replanned(
        at_s=at_s,
        order=ids(plan.order),
        run_order=None if plan.run_order is None else ids(plan.run_order),
        verify_order=None if plan.verify_order is None else ids(plan.verify_order),
        batches=tuple(PlannedBatch(ids(b.cases), b.by_stage, b.mode) for b in plan.batches),
        predicted_s=predicted.predicted_s,
    )


def planned_case(case: Case, estimate: Estimate | None, past: Past | None) -> PlannedCase:
    known = dict(zip(_OF_THE_CASE, _values_of(case), strict=True))
    known |= {name: getattr(past, name) for name in _OF_ITS_PAST} if past else {}
    known["cards"] = 1 if case.cards == ALL_CARDS else case.cards
    return PlannedCase(**known, estimate=estimate)


def _repeat_command(setup: RunSetup, options: RunOptions) -> tuple[str, ...]:
    suite = setup.suite
    command = ["npuflow", *(suite.command or ("run", str(suite.path))), "--no-prefect"]
    for name in options.with_role(Role.REPEATED):
        value = suite.options.get(name, getattr(options, name))
        if name in suite.options or value != type(options).model_fields[name].default:
            flag = f"--{name.replace('_', '-')}"
            command += [flag] if value is True else [flag, str(value)]
    return tuple(command)
