"""Choose what to run after an earlier run: the rest of it, or what went wrong in it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from npuflow.records.events import Outcome
from npuflow.records.journal import read_record
from npuflow.records.record import CaseRecord, Record
from npuflow.runner.options import RunOptions
from npuflow.runner.results.folder import DEFAULT_ROOT, earlier_results
from npuflow.runner.selection.case_options import as_options_say
from npuflow.runner.setup import RunSetup
from npuflow.sources.registry import locate_suite
from npuflow.suites.blocking import blocked, dependents_in
from npuflow.suites.case import Case
from npuflow.suites.errors import InputError
from npuflow.suites.fingerprint import is_fingerprint_of
from npuflow.suites.messages import quoted_list
from npuflow.suites.selection import with_all_they_need, without_outside_edges
from npuflow.suites.suite import Suite


def earlier_run(target: Path | Suite, options: RunOptions) -> Record | None:
    """The run that `--resume` or `--rerun-failed` means."""
    if options.resume and options.rerun_failed:
        raise InputError("--resume and --rerun-failed exclude each other. Resume first.")
    if options.resume and options.dry_run:
        raise InputError("--resume and --dry-run exclude each other.")
    if options.resume and options.results:
        return read_record(options.results.absolute())
    if not (options.resume or options.rerun_failed):
        return None
    path = target.path if isinstance(target, Suite) else locate_suite(target)
    record = None
    for record in map(read_record, earlier_results(options.results, path)):
        # Someone who repeats one of a night's failures must not lose sight of the others.
        if options.resume or record.start.kind == "full" or _to_rerun(record):
            break
    if record is None:
        raise InputError(
            f"{options.results or DEFAULT_ROOT}: no earlier run of this suite is there. "
            "Name its folder with --results DIR."
        )
    return record


def with_kept(earlier: Record, options: RunOptions) -> RunOptions:
    """A resumed run keeps its cards, and every kept option that is not given anew."""
    if not options.resume:
        return options
    start = earlier.start
    given = {name: getattr(options, name) for name in options.model_fields_set}
    kept = {
        name: value for name, value in start.options.items() if name in type(options).model_fields
    }
    # These shaped the cases that have already run, so they cannot change.
    fixed = {name: kept[name] for name in (*start.settings.keys() - {"timeout"},) if name in kept}
    fixed |= {"device": start.device, "cards": ",".join(start.cards) or None}
    return type(options).model_validate(kept | given | fixed)


def check_unchanged(earlier: Record, suite: Suite, commit: str | None) -> None:
    start = earlier.start
    if start.dry_run:
        raise InputError(f"{earlier.folder}: that was a dry run. Leave --resume out.")
    if start.kind == "repeat":
        raise InputError(f"{earlier.folder}: repeats cannot be resumed. Start them again.")
    if start.commit != commit or not is_fingerprint_of(suite, start.fingerprint):
        raise InputError(
            f"{earlier.folder}: the suite has changed since that run started, so its results "
            "would not be this suite's. Start a new run."
        )


def rest_of(earlier: Record, setup: RunSetup, options: RunOptions) -> RunSetup:
    """The cases that have no result yet, on the same pools, so that the whole run adds up."""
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
    cases = [case for case in as_options_say(cases, options) if case.id in unfinished]
    cases = _with_blocked(earlier, cases)
    return replace(setup, cases=without_outside_edges(cases), pools=start.pools)


def _with_blocked(earlier: Record, cases: Sequence[Case]) -> list[Case]:
    """A kill can fall between a failure and the results of the cases that it blocks."""
    how = {
        name: "failed" if _went_wrong(earlier, case) else "skipped"
        for name, case in earlier.cases.items()
        if case.ended and case.status != "PASS"
    }
    by_id = {case.id: case for case in cases}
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


def failures_of(earlier: Record, setup: RunSetup) -> RunSetup:
    """What failed, was blocked by a failure or was not run, and all that those need."""
    selected = {case.id: case for case in setup.cases}
    wrong = _to_rerun(earlier)
    # A file that could not be collected was one case, and is now the family of its tests.
    # So was an entry, if the run stopped before it was listed.
    again = [c.id for c in setup.cases if not wrong.isdisjoint((c.id, c.family, c.entry))]
    # The others may be tests that must be discovered anew, or whose file is broken now.
    if not wrong <= selected.keys():
        again += (case.id for case in setup.cases if case.placeholder or case.always_selected)
    if not again:
        raise InputError(f"{earlier.folder}: no selected case failed there, so nothing is rerun.")
    chosen = with_all_they_need(again, selected)
    cases = [case for case in setup.cases if case.id in chosen]
    return replace(setup, cases=without_outside_edges(cases), asked=frozenset(again))


def _to_rerun(record: Record) -> set[str]:
    return {
        case.case.original_id
        for case in record.cases.values()
        if _went_wrong(record, case) or case.outcome is Outcome.NOT_RUN
    }


def _went_wrong(record: Record, case: CaseRecord) -> bool:
    return record.cause_of(case).status == "FAIL"
