"""Choose what to run after an earlier run: the rest of it, or what went wrong in it."""

from collections.abc import Collection, Sequence, Set
from dataclasses import replace

from npuflow.records.record import CaseRecord, Record
from npuflow.runner.options import RunOptions
from npuflow.runner.selection.case_options import as_options_say
from npuflow.runner.setup import RunSetup
from npuflow.suites.blocking import blocked, dependents_in
from npuflow.suites.case import Case
from npuflow.suites.errors import InputError
from npuflow.suites.fingerprint import is_fingerprint_of
from npuflow.suites.messages import quoted_list
from npuflow.suites.selection import with_all_they_need, without_outside_edges
from npuflow.suites.suite import Suite


def check_flags(options: RunOptions) -> None:
    if options.resume and options.rerun_failed:
        raise InputError("--resume and --rerun-failed exclude each other. Resume first.")
    if options.resume and options.dry_run:
        raise InputError("--resume and --dry-run exclude each other.")


def with_kept(earlier: Record, options: RunOptions) -> RunOptions:
    """A resumed run keeps its cards, and every kept option that is not given anew."""
    start = earlier.start
    given = {name: getattr(options, name) for name in options.model_fields_set}
    kept = {
        name: value for name, value in start.options.items() if name in type(options).model_fields
    }
    # These shaped the cases that have already run, so they cannot change.
    fixed = {name: kept[name] for name in (*start.settings.keys() - {"timeout"},) if name in kept}
    device = "auto" if start.device == "other" else start.device  # the variable then decides
    fixed |= {"device": device, "cards": ",".join(start.cards) or None}
    return type(options).model_validate(kept | given | fixed)


def check_unchanged(earlier: Record, suite: Suite) -> None:
    start = earlier.start
    if start.dry_run:
        raise InputError(f"{earlier.folder}: that was a dry run. Leave --resume out.")
    if start.kind == "repeat":
        raise InputError(f"{earlier.folder}: repeats cannot be resumed. Start them again.")
    if not is_fingerprint_of(suite, start.fingerprint):
        raise InputError(
            f"{earlier.folder}: the suite has changed since that run started, so its results "
            "would not be this suite's. Start a new run."
        )


def rest_of(earlier: Record, setup: RunSetup, options: RunOptions, outdated: Set[str]) -> RunSetup:
    """The cases that are still to run, on the same pools, so that the whole run adds up.

    `outdated` are those that may have passed on other code.
    """
    start = earlier.start
    if not start.cards:
        setup = replace(setup, cards=(), card_ids=())
    elif set(setup.card_ids) != set(start.cards):
        raise InputError(
            f"{earlier.folder}: --resume keeps that run's cases. Leave the filters out."
        )
    unfinished = {name for name, case in earlier.cases.items() if case.ended is None}
    cases = [case for case in setup.suite.cases if case.id in earlier.cases]
    if gone := sorted(unfinished - {case.id for case in cases}):
        raise InputError(
            f"{earlier.folder}: the suite no longer lists {quoted_list(gone)}. Start a new run."
        )
    built_on = [name for name, _ in blocked(sorted(outdated), dependents_in(cases).__getitem__)]
    wanted = {*unfinished, *outdated, *built_on}
    if earlier.stop:
        whole = {name for name, own in setup.executors.items() if own.judges_cases_together}
        wanted.update(case.id for case in cases if case.entry in whole)
    again = _with_fixtures(earlier, cases, wanted)
    cases = [case for case in as_options_say(cases, options) if case.id in again]
    cases = _with_blocked(earlier, cases)
    return replace(setup, cases=without_outside_edges(cases), pools=start.pools)


def _with_fixtures(earlier: Record, cases: Sequence[Case], wanted: Set[str]) -> set[str]:
    """What these cases share with others is set up, used and torn down again.

    A fixture is either a case of its own, or lives in the process that runs a file's tests in
    sequence. Its teardown may fail because of a test that has passed. A failure always stands.
    """
    by_id = {case.id: case for case in cases}
    files: dict[tuple[str | None, str | None], list[str]] = {}
    for case in cases:
        if case.sequence and case.family:
            files.setdefault((case.sequence, case.family), []).append(case.id)
    again, waiting = set[str](), list(wanted)
    while waiting:
        name = waiting.pop()
        if name in again or name not in by_id:
            continue
        case, past = by_id[name], earlier.cases[name]
        if past.ended is None or (past.stages and past.status != "FAIL"):
            again.add(name)
            waiting += (*case.companions, *files.pop((case.sequence, case.family), ()))
    return again


def _with_blocked(earlier: Record, cases: Sequence[Case]) -> list[Case]:
    """A kill can fall between a failure and the results of the cases that it blocks."""
    by_id = {case.id: case for case in cases}
    how = {
        name: "failed" if _went_wrong(earlier, case) else "skipped"
        for name, case in earlier.cases.items()
        if case.ended and case.status != "PASS" and name not in by_id
    }
    for name, cause in blocked(list(how), dependents_in(cases).__getitem__):
        how[name] = how[cause]
        if not by_id[name].skip:
            reason = f"prerequisite {how[name]}: {earlier.cases[cause].case.name}"
            by_id[name] = replace(by_id[name], skip=reason, blocked_by=cause)
    return list(by_id.values())


def pins_of(earlier: Record, card_ids: Sequence[str]) -> dict[str, int]:
    """A resumed group goes back to the card of its last passed run, unless that was quarantined."""
    runs = [
        (stage.start_s, case.case.group, stage.cards[0])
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


def failures_of(unfixed: Collection[str], setup: RunSetup) -> RunSetup:
    """What has failed, was blocked by a failure or was not run, and all that those need."""
    selected, wrong = {case.id: case for case in setup.cases}, set(unfixed)
    again = [name for name in selected if name in wrong]
    # The others may be tests that must be discovered anew, or whose file is broken now.
    if not wrong <= selected.keys():
        again += (case.id for case in setup.cases if case.placeholder or case.always_selected)
    if not again:
        raise InputError("No selected case has failed without passing since, so nothing is rerun.")
    chosen = with_all_they_need(again, selected)
    cases = [case for case in setup.cases if case.id in chosen]
    return replace(setup, cases=without_outside_edges(cases), asked=frozenset(again))


def _went_wrong(record: Record, case: CaseRecord) -> bool:
    return record.cause_of(case).status == "FAIL"
