"""Apply the options that choose cases, or that change what a case does."""

import math
from collections.abc import Sequence
from dataclasses import replace

from npuflow.runner.options import PlanOptions, RunOptions
from npuflow.suites.case import ALL_CARDS, Case, Timeout
from npuflow.suites.errors import InputError
from npuflow.suites.messages import Notify, quoted_list
from npuflow.suites.quantities import parse_seconds
from npuflow.suites.selection import select, split_skipped, without_outside_edges
from npuflow.suites.suite import Suite


def chosen_cases(suite: Suite, options: PlanOptions, notify: Notify) -> Sequence[Case]:
    """The selection, as the options leave its cases."""
    selection = select(suite, options.filter, options.exact_filter, options.exclude)
    for notice in selection.notices:
        notify(notice)
    cases = as_options_say(suite, selection.cases, options)
    wide = [c.id for was, c in zip(selection.cases, cases, strict=True) if c.skip and not was.skip]
    if wide and options.stages == "all":
        notify(f"Skipped, because of --max-cards {options.max_cards}: {quoted_list(wide)}.")
    if not split_skipped(cases)[0]:
        flag = "--stages build" if options.stages == "build" else "--max-cards"
        raise InputError(f"{flag} leaves none of the selected cases with anything to do.")
    return cases


def as_options_say(suite: Suite, cases: Sequence[Case], options: PlanOptions) -> Sequence[Case]:
    if options.stages == "build":
        cases = _builds_only(cases, suite)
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


def fitted_to_cards(cases: Sequence[Case], count: int, options: PlanOptions) -> Sequence[Case]:
    everything = max(1, min(count, options.max_cards or count))
    cases = [replace(c, cards=everything) if c.cards == ALL_CARDS else c for c in cases]
    if not any(case.cards > max(count, 1) for case in cases):
        return cases
    if wide := [c for c in split_skipped(cases)[0] if c.run and c.cards > max(count, 1)]:
        widest = max(wide, key=lambda case: case.cards)
        others = f" {len(wide) - 1:,} more cases do not fit either." * (len(wide) > 1)
        raise InputError(
            f'Case "{widest.id}" needs {_cards(widest)}, and this run has {count}.{others} '
            f"Give more with --cards, or skip such cases with --max-cards {count}."
        )
    return cases


def _least_cards(case: Case) -> int:
    return 1 if case.cards == ALL_CARDS else math.ceil(case.cards)


def _cards(case: Case) -> str:
    return f"{case.cards:g} cards" if _least_cards(case) > 1 else "a card"


def _builds_only(cases: Sequence[Case], suite: Suite) -> Sequence[Case]:
    """A case with no build is skipped, and holds no other build back."""

    def cut(case: Case) -> Case:
        if not (case.run or case.verify) or case.skip:
            return case
        if not case.build:
            return replace(case, skip="has no build, and --stages is build", needs=())
        if case.xfail and not suite.strict:
            return replace(case, skip=f"may be expected not to build: {case.xfail}")
        return replace(case, run=(), verify=(), cleanup=(), xfail=None, junit=(), metrics={})

    built = {case.id: case for case in without_outside_edges([c for c in cases if c.build])}
    return [cut(built.get(case.id, case)) for case in cases]
