"""Choose what to run after an earlier run: the rest of it, or what went wrong in it."""

from collections.abc import Collection
from dataclasses import replace

from npuflow.flows.planning import Setting
from npuflow.records.events import Outcome
from npuflow.records.record import Record
from npuflow.suites.case import Case
from npuflow.suites.errors import InputError


def rest_of(earlier: Record, setting: Setting, fingerprint: str, commit: str | None) -> Setting:
    """The cases that have no result yet, on the same pools, so that the whole run adds up."""
    start = earlier.start
    if start.dry_run:
        raise InputError(f"{earlier.folder}: that was a dry run. Leave --resume out.")
    if (start.fingerprint, start.commit) != (fingerprint, commit):
        raise InputError(
            f"{earlier.folder}: the suite has changed since that run started, so its results "
            "would not be this suite's. Start a new run."
        )
    unfinished = {name for name, case in earlier.cases.items() if case.ended is None}
    cases = []
    for case in _named(setting, unfinished):
        # A kill can fall between a failure and the results of the cases that it blocks.
        ended = (earlier.cases[name] for name in case.needs if name in earlier.cases)
        if blocker := next((c for c in ended if c.ended and c.status != "PASS"), None):
            case = replace(case, skip=f"prerequisite failed: {blocker.case.name}")
        cases.append(_keeping_edges(case, unfinished))
    return replace(setting, cases=cases, pools=start.pools)


def failures_of(earlier: Record, setting: Setting) -> Setting:
    """What failed, was blocked by a failure or was not run, and all that those need."""
    selected = {case.id: case for case in setting.cases}
    again = [
        name
        for name, case in earlier.cases.items()
        if name in selected
        and (
            case.status == "FAIL"
            or case.outcome is Outcome.NOT_RUN
            or (case.outcome is Outcome.BLOCKED and case.reason.startswith("prerequisite failed"))
        )
    ]
    if not again:
        raise InputError(f"{earlier.folder}: no selected case failed there, so nothing is rerun.")
    chosen = set(again)
    for name in again:
        needed = [other for other in selected[name].needs if other not in chosen]
        chosen.update(needed)
        again += needed
    return replace(setting, cases=[_keeping_edges(c, chosen) for c in _named(setting, chosen)])


def _named(setting: Setting, ids: Collection[str]) -> list[Case]:
    wanted = set(ids)
    return [case for case in setting.suite.cases if case.id in wanted]


def _keeping_edges(case: Case, ids: Collection[str]) -> Case:
    needs = tuple(other for other in case.needs if other in ids)
    return replace(case, needs=needs, after=tuple(other for other in case.after if other in ids))
