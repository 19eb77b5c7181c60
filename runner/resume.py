"""Choose what to run after an earlier run: the rest of it, or what went wrong in it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from npuflow.records.events import Outcome
from npuflow.records.record import CaseRecord, Record
from npuflow.runner.plan import RunSetup
from npuflow.suites.errors import InputError
from npuflow.suites.selection import without_outside_edges


def rest_of(earlier: Record, setup: RunSetup, fingerprint: str, commit: str | None) -> RunSetup:
    """The cases that have no result yet, on the same pools, so that the whole run adds up."""
    start = earlier.start
    if start.dry_run:
        raise InputError(f"{earlier.folder}: that was a dry run. Leave --resume out.")
    if (start.fingerprint, start.commit) != (fingerprint, commit):
        raise InputError(
            f"{earlier.folder}: the suite has changed since that run started, so its results "
            "would not be this suite's. Start a new run."
        )
    if not start.cards:
        setup = replace(setup, cards=(), card_ids=())
    elif setup.card_ids != start.cards:
        raise InputError(
            f"{earlier.folder}: --resume keeps that run's cases. Leave the filters out."
        )
    unfinished = {name for name, case in earlier.cases.items() if case.ended is None}
    blocked = _blocked(earlier)
    cases = [
        replace(case, skip=case.skip or blocked.get(case.id))
        for case in setup.suite.cases
        if case.id in unfinished
    ]
    return replace(setup, cases=without_outside_edges(cases), pools=start.pools)


def _blocked(earlier: Record) -> dict[str, str]:
    """A kill can fall between a failure and the results of the cases that it blocks."""
    dependents = defaultdict(list)
    for name, case in earlier.cases.items():
        for needed in () if case.ended else case.case.needs:
            dependents[needed].append(name)
    causes = [
        (name, "failed" if _went_wrong(case) else "skipped")
        for name, case in earlier.cases.items()
        if case.ended and case.status != "PASS"
    ]
    reasons: dict[str, str] = {}
    for prerequisite, how in causes:
        for name in dependents[prerequisite]:
            if name not in reasons:
                reasons[name] = f"prerequisite {how}: {earlier.cases[prerequisite].case.name}"
                causes.append((name, how))
    return reasons


def pins_of(earlier: Record, card_ids: Sequence[str]) -> dict[str, int]:
    """A resumed group goes back to the card of its last passed run, unless that was quarantined."""
    runs = [
        (stage.start_s, case.case.group, stage.card)
        for case in earlier.cases.values()
        if case.case.group and case.status == "PASS"
        for stage in case.last_attempt
        if stage.card is not None
    ]
    latest = {group: (card, start_s) for start_s, group, card in sorted(runs)}
    return {
        group: card_ids.index(card)
        for group, (card, start_s) in latest.items()
        if card not in earlier.quarantined or earlier.quarantined[card].at_s < start_s
    }


def failures_of(earlier: Record, setup: RunSetup) -> RunSetup:
    """What failed, was blocked by a failure or was not run, and all that those need."""
    selected = {case.id: case for case in setup.cases}
    again = [
        name
        for name, case in earlier.cases.items()
        if name in selected and (_went_wrong(case) or case.outcome is Outcome.NOT_RUN)
    ]
    if not again:
        raise InputError(f"{earlier.folder}: no selected case failed there, so nothing is rerun.")
    chosen = set(again)
    for name in again:
        needed = [other for other in selected[name].needs if other not in chosen]
        chosen.update(needed)
        again += needed
    cases = [case for case in setup.cases if case.id in chosen]
    return replace(setup, cases=without_outside_edges(cases))


def _went_wrong(case: CaseRecord) -> bool:
    blocked = case.outcome is Outcome.BLOCKED and case.reason.startswith("prerequisite failed")
    return blocked or case.status == "FAIL"
