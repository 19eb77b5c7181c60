"""Choose the cases of a run, and set the skipped ones apart."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from npuflow.suites.blocking import blocked, dependents_in, with_skips_spread
from npuflow.suites.case import Case
from npuflow.suites.errors import InputError, NoSuchCaseError
from npuflow.suites.frozen import frozen
from npuflow.suites.messages import did_you_mean, quoted_list
from npuflow.suites.suite import Suite
from npuflow.suites.tags import parse_tags


@frozen()
class Selection:
    cases: tuple[Case, ...]
    """In the suite's order, with no edge to a case outside. Skipped cases are among them."""
    notices: tuple[str, ...] = ()
    asked: frozenset[str] = frozenset()
    """The ids that were selected for their own sake, and not as prerequisites."""


def select(
    suite: Suite,
    filter: Sequence[str] = (),
    exact_filter: Sequence[str] = (),
    exclude: Sequence[str] = (),
    tag: str | None = None,
    affected: Mapping[str, str] | None = None,
) -> Selection:
    """The cases that hit every kind of filter and no exclusion, and the cases that they need.

    An exclusion always holds, so what needs an excluded case is skipped. With `literal_filters` an
    edge counts only when both its ends are chosen. `affected` narrows the choice to its ids, and
    only then may the selection be empty.
    """
    parts, names, unwanted = ([t for t in terms if t] for terms in (filter, exact_filter, exclude))
    notices = _unmatched_terms(suite, parts, names, unwanted)
    notices += _unknown_tags(suite, tag) if tag else []
    chosen = passing_filters(suite.cases, parts, names, unwanted, tag)
    if names and set(names) <= {name for case in chosen for name in _exact_names(case)}:
        # Every name is found, so no placeholder or broken file can hide one of them.
        chosen = [case for case in chosen if not set(names).isdisjoint(_exact_names(case))]
    if not chosen:
        why = _why_empty(suite, parts, names, notices)
        if tag and passing_filters(suite.cases, parts, names, unwanted):
            none = "none of the filtered cases" if parts or names else "none"
            why = f'{none} fits --tag "{tag}".'
        raise NoSuchCaseError(f"No case is selected: {why}")
    if affected is not None:
        chosen = [case for case in chosen if case.id in affected or case.always_selected]
    asked = frozenset(case.id for case in chosen)
    if not suite.literal_filters or (affected is not None and not any((parts, names, unwanted))):
        excluded = {case.id for case in suite.cases if any(t in case.name for t in unwanted)}
        chosen, more = _with_prerequisites(suite, chosen, excluded)
        notices += more
    cases = without_outside_edges(chosen)
    runnable, reasons = split_skipped(cases)
    if affected is not None:
        needed = "another selected case needs it"
        cases = tuple(replace(c, chosen_because=affected.get(c.id, needed)) for c in cases)
        cases = cases if runnable else ()
    elif not runnable:
        first, reason = next(iter(reasons.items()))
        rest = f" and {len(reasons) - 1:,} more" if len(reasons) > 1 else ""
        raise InputError(
            f'Every selected case is skipped: "{first}" ({reason}){rest}. '
            "Select a case that can run."
        )
    return Selection(cases, tuple(notices), asked)


def passing_filters(
    cases: Sequence[Case],
    parts: Sequence[str] = (),
    names: Sequence[str] = (),
    unwanted: Sequence[str] = (),
    tag: str | None = None,
) -> list[Case]:
    """A placeholder always passes, since the tests that it stands for are not known yet."""
    wanted, has_tags = set(names), parse_tags(tag).matches if tag else None
    return [
        case
        for case in cases
        if case.placeholder
        or (
            (not parts or case.always_selected or any(part in case.name for part in parts))
            and (not wanted or case.always_selected or not wanted.isdisjoint(_exact_names(case)))
            and not (unwanted and any(term in case.name for term in unwanted if term))
            and (not has_tags or case.always_selected or has_tags(case.tags))
        )
    ]


def split_skipped(cases: Sequence[Case]) -> tuple[list[Case], dict[str, str]]:
    """The cases to dispatch, with no edge to a skipped one, and the reason for each other id."""
    spread = with_skips_spread(cases)
    runnable = without_outside_edges([case for case in spread if not case.skip])
    return list(runnable), {case.id: case.skip for case in spread if case.skip}


def is_named(case: Case, name: str) -> bool:
    return name in _exact_names(case)


def _exact_names(case: Case) -> list[str]:
    """Every term by which `--exact-filter` finds the case."""
    if case.variant is None:
        return [name for name in (case.name, case.family, case.entry) if name]
    folders = case.name.split("/")
    return [case.id, *("/".join(folders[start:]) for start in range(len(folders)))]


def _unknown_tags(suite: Suite, tag: str) -> list[str]:
    known = {name for case in suite.cases for name in case.tags}
    unknown = [name for name in parse_tags(tag).tags if name not in known]
    if not unknown:
        return []
    others = f"The tags are {quoted_list(sorted(known))}." if known else "No case has any tag."
    notice = (
        f'--tag: no case has the tag "{unknown[0]}". {did_you_mean(unknown[0], known) or others}'
    )
    if not _may_grow(suite):
        raise InputError(notice)
    return [notice]


def _may_grow(suite: Suite) -> bool:
    return any(case.placeholder or case.always_selected for case in suite.cases)


def _unmatched_terms(
    suite: Suite, parts: Sequence[str], names: Sequence[str], unwanted: Sequence[str]
) -> list[str]:
    known = {name: 0 for case in suite.cases for name in _exact_names(case)} if names else {}
    notices = []
    if unknown := [name for name in names if name not in known]:
        notice = f"--exact-filter {quoted_list(unknown)} names no case."
        notices.append(f"{notice} {did_you_mean(unknown[0], known)}".rstrip())
        # A presmoke caller's list is shared between archs, so it may name cases that are absent.
        if not suite.literal_filters and not _may_grow(suite):
            raise NoSuchCaseError(notices[0])
    for flag, terms in (("--filter", parts), ("--exclude", unwanted)):
        if idle := [term for term in terms if not any(term in case.name for case in suite.cases)]:
            fix = did_you_mean(idle[0], (case.family or case.name for case in suite.cases))
            notices.append(f"{flag} {quoted_list(idle)} matches no case's name. {fix}".rstrip())
    return notices


def _why_empty(
    suite: Suite, parts: Sequence[str], names: Sequence[str], notices: Sequence[str]
) -> str:
    if not suite.cases:
        return "the manifest supports none on this arch in these modes. Choose others."
    if matching := passing_filters(suite.cases, parts, names):
        return f"--exclude removes {quoted_list([case.name for case in matching])}. Narrow it."
    if passing_filters(suite.cases, parts) and passing_filters(suite.cases, names=names):
        return "none matches both --filter and --exact-filter. Give only one of them."
    return " ".join(notices)


def _with_prerequisites(
    suite: Suite, chosen: Sequence[Case], excluded: set[str]
) -> tuple[list[Case], list[str]]:
    """A case that cannot run pulls nothing in, lest its prerequisites alone make a green run."""
    if len(chosen) == len(suite.cases):
        return list(chosen), []
    by_id = {case.id: case for case in suite.cases}
    cut_off = {
        case.id: replace(case, skip=f"prerequisite excluded: {missing}", blocked_by=missing)
        for case in suite.cases
        if not case.skip and (missing := next((n for n in case.needs if n in excluded), None))
    }
    by_id = {case.id: case for case in with_skips_spread(list((by_id | cut_off).values()))}
    asked = {case.id for case in chosen}
    kept = with_all_they_need([name for name in asked if not by_id[name].skip], by_id) | asked

    notices = []
    if pulled := [name for name in by_id if name in kept and name not in asked]:
        notices.append(f"Also selected, because the selection needs them: {quoted_list(pulled)}.")
    beyond = dict(blocked(cut_off, dependents_in(suite.cases).__getitem__))
    if stranded := [name for name in (*cut_off, *beyond) if name in asked]:
        notices.append(
            f"Skipped, because --exclude removes what they need: {quoted_list(stranded)}."
        )
    kept -= excluded
    return [case for name, case in by_id.items() if name in kept], notices


def with_all_they_need(ids: Iterable[str], cases: Mapping[str, Case]) -> set[str]:
    """`ids`, with their prerequisites and companions among `cases`, however indirect."""
    kept = set(ids)
    stack = list(kept)
    while stack:
        case = cases[stack.pop()]
        new = [n for n in (*case.needs, *case.companions) if n in cases and n not in kept]
        kept.update(new)
        stack += new
    return kept


def without_outside_edges(cases: Sequence[Case]) -> tuple[Case, ...]:
    if not any(case.needs or case.after for case in cases):
        return tuple(cases)
    ids = {case.id for case in cases}
    return tuple(
        case
        if ids.issuperset(case.needs) and ids.issuperset(case.after)
        else replace(
            case,
            needs=tuple(other for other in case.needs if other in ids),
            after=tuple(other for other in case.after if other in ids),
        )
        for case in cases
    )
