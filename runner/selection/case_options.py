"""Apply the options that choose cases, or that change what a case does."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from npuflow.runner.execution.baseline import baseline_path
from npuflow.runner.options import PlanOptions, RunOptions
from npuflow.sources.presmoke.options import TreeOptions
from npuflow.suites.affected import affected
from npuflow.suites.case import ALL_CARDS, Case, Timeout
from npuflow.suites.errors import InputError
from npuflow.suites.messages import Notify, quoted_list
from npuflow.suites.quantities import parse_seconds
from npuflow.suites.selection import (
    Selection,
    passing_filters,
    select,
    split_skipped,
    with_all_they_need,
    without_outside_edges,
)
from npuflow.suites.suite import Suite


def chosen_cases(suite: Suite, options: PlanOptions, notify: Notify) -> Selection:
    """The selection, as the options leave its cases."""
    for notice in _idle_options(suite, options):
        notify(notice)
    reasons = _affected(suite, options) if options.changed_since else None
    filters = (options.filter, options.exact_filter, options.exclude, options.tag)
    selection = select(suite, *filters, reasons)
    for notice in selection.notices:
        notify(notice)
    cases = as_options_say(selection.cases, options)
    wide = [c.id for was, c in zip(selection.cases, cases, strict=True) if c.skip and not was.skip]
    if wide and options.stages == "all":
        notify(f"Skipped, because of --max-cards {options.max_cards}: {quoted_list(wide)}.")
    if cases and not split_skipped(cases)[0]:
        flag = "--stages build" if options.stages == "build" else "--max-cards"
        raise InputError(f"{flag} leaves none of the selected cases with anything to do.")
    return replace(selection, cases=tuple(cases))


def admitted(options: PlanOptions, cards: int, cases: Sequence[Case]) -> list[Case]:
    """Of the tests that were discovered during the run, those that the selection keeps.

    One that wants more cards than the run has raises InputError, as it would at the start.
    """
    filters = (options.filter, options.exact_filter, options.exclude, options.tag)
    kept = with_all_they_need(
        (c.id for c in passing_filters(cases, *filters)), {c.id: c for c in cases}
    )
    chosen = [case for case in cases if case.id in kept]
    return list(fitted_to_cards(as_options_say(chosen, options), cards, options))


def files_changed(suite: Suite, options: PlanOptions) -> list[Path]:
    from npuflow.runner.git.changed_files import changed_files  # off the path to the first case

    changed = changed_files(suite.source_folder or suite.folder, options.changed_since or "")
    if isinstance(options, RunOptions) and options.results:
        results = options.results.resolve()
        if not suite.folder.is_relative_to(results):
            changed = [path for path in changed if not path.is_relative_to(results)]
    return list(changed)


def _affected(suite: Suite, options: PlanOptions) -> dict[str, str]:
    changed, baseline = files_changed(suite, options), baseline_path(suite)
    reasons = affected(suite, changed)
    if baseline in changed:  # whatever `ignore_paths` says, since a pin may be gone
        return dict.fromkeys((c.id for c in suite.cases), f"{baseline.name} changed") | reasons
    return reasons


def _idle_options(suite: Suite, options: PlanOptions) -> Iterator[str]:
    def is_given(name: str) -> bool:
        return bool(getattr(options, name) != PlanOptions.model_fields[name].default)

    for name in TreeOptions.model_fields:
        if is_given(name) and suite.options.keys().isdisjoint(TreeOptions.model_fields):
            yield f"--{name.replace('_', '-')} has no effect, since it is for presmoke trees."
    if is_given("schedule_frontload_count") and options.schedule != "frontload-build-desc":
        yield "--schedule-frontload-count has no effect without --schedule frontload-build-desc."


def as_options_say(cases: Sequence[Case], options: PlanOptions) -> Sequence[Case]:
    if options.stages == "build":
        cases = _builds_only(cases)
    cases = list(map(_with_build_on_card, cases))
    if (most := options.max_cards) is not None:
        cases = [
            replace(case, skip=f"needs {_cards(case)}, and --max-cards is {most}")
            if case.run and not case.skip and _least_cards(case) > most
            else case
            for case in cases
        ]
    if isinstance(options, RunOptions) and options.timeout:
        limit: Timeout = "auto" if options.timeout == "auto" else parse_seconds(options.timeout)
        cases = [c if c.keeps_timeout else replace(c, run_timeout=limit) for c in cases]
    return cases


def _with_build_on_card(case: Case) -> Case:
    if not (case.build and case.build[-1].uses_card):
        return case
    return replace(case, build=case.build[:-1], run=(case.build[-1], *case.run))


def most_cards(count: int, options: PlanOptions) -> int:
    return max(1, min(count, options.max_cards or count))


def fitted_to_cards(cases: Sequence[Case], count: int, options: PlanOptions) -> Sequence[Case]:
    everything = most_cards(count, options)
    cases = [replace(c, cards=everything) if c.cards == ALL_CARDS else c for c in cases]
    if not any(case.cards > max(count, 1) for case in cases):
        return cases
    if wide := [c for c in split_skipped(cases)[0] if c.run and c.cards > max(count, 1)]:
        widest = max(wide, key=lambda case: case.cards)
        others = f" {len(wide) - 1:,} more cases do not fit either." if len(wide) > 1 else ""
        raise InputError(
            f'Case "{widest.id}" needs {_cards(widest)}, and this run has {count}.{others} '
            f"Give more with --cards, or skip such cases with --max-cards {count}."
        )
    return cases


def widest(cases: Sequence[Case]) -> int:
    """How many cards a host must have in order to run these cases."""
    return max((_least_cards(case) for case in split_skipped(cases)[0] if case.run), default=0)


def _least_cards(case: Case) -> int:
    return 1 if case.cards == ALL_CARDS else math.ceil(case.cards)


def _cards(case: Case) -> str:
    return f"{case.cards:g} cards" if _least_cards(case) > 1 else "a card"


def build_only(case: Case) -> Case:
    """The case without its other stages, and without all that judges or orders those."""
    cut = replace(case, run=(), verify=(), cleanup=(), after=(), sequence=None)
    return replace(cut, xfail=None, junit=(), metrics={})


def _builds_only(cases: Sequence[Case]) -> Sequence[Case]:
    """A case with no build is skipped, and holds no other build back."""

    def cut(case: Case) -> Case:
        if not (case.run or case.verify) or case.skip:
            return case
        if not case.build:
            return replace(case, skip="has no build, and --stages is build", needs=())
        return build_only(case)

    built = {case.id: case for case in without_outside_edges([c for c in cases if c.build])}
    return [cut(built.get(case.id, case)) for case in cases]
