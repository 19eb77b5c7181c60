"""Choose the cases of a run, and set the skipped ones apart."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from npuflow.suites.blocking import blocked, dependents_in, with_skips_spread
from npuflow.suites.case import Case
from npuflow.suites.errors import InputError
from npuflow.suites.messages import did_you_mean, quoted_list
from npuflow.suites.suite import Suite


@dataclass(frozen=True, slots=True)
class Selection:
    cases: tuple[Case, ...]
    """In the suite's order, with no edge to a case outside. Skipped cases are among them."""
    notices: tuple[str, ...] = ()


def select(
    suite: Suite,
    filter: Sequence[str] = (),
    exact_filter: Sequence[str] = (),
    exclude: Sequence[str] = (),
) -> Selection:
    """The cases that hit both kinds of filter and no exclusion, and the cases that they need.

    An exclusion always holds, so what needs an excluded case is skipped. With `literal_filters` an
    edge counts only when both its ends are chosen.
    """
    parts, names, unwanted = ([t for t in terms if t] for terms in (filter, exact_filter, exclude))
    notices = _unmatched_terms(suite, parts, names, unwanted)
    excluded = {case.id for case in suite.cases if any(term in case.name for term in unwanted)}
    chosen = [case for case in _matching(suite, parts, names) if case.id not in excluded]
    if not chosen:
        raise InputError(f"No case is selected: {_why_empty(suite, parts, names, notices)}")
    if not suite.literal_filters:
        chosen, more = _with_prerequisites(suite, chosen, excluded)
        notices += more
    cases = without_outside_edges(chosen)
    runnable, reasons = split_skipped(cases)
    if not runnable:
        first, reason = next(iter(reasons.items()))
        rest = f" and {len(reasons) - 1:,} more" if len(reasons) > 1 else ""
        raise InputError(
            f'Every selected case is skipped: "{first}" ({reason}){rest}. '
            "Select a case that can run."
        )
    return Selection(cases, tuple(notices))


def split_skipped(cases: Sequence[Case]) -> tuple[list[Case], dict[str, str]]:
    """The cases to dispatch, with no edge to a skipped one, and the reason for each other id."""
    spread = with_skips_spread(cases)
    runnable = without_outside_edges([case for case in spread if not case.skip])
    return list(runnable), {case.id: case.skip for case in spread if case.skip}


def _exact_names(case: Case) -> list[str]:
    """Every term by which `--exact-filter` finds the case."""
    if case.variant is None:
        return [name for name in (case.name, case.family, case.entry) if name]
    folders = case.name.split("/")
    return [case.id, *("/".join(folders[start:]) for start in range(len(folders)))]


def _matching(suite: Suite, parts: Sequence[str], names: Sequence[str]) -> list[Case]:
    wanted = set(names)
    return [
        case
        for case in suite.cases
        if (not parts or any(part in case.name for part in parts))
        and (not wanted or not wanted.isdisjoint(_exact_names(case)))
    ]


def _unmatched_terms(
    suite: Suite, parts: Sequence[str], names: Sequence[str], unwanted: Sequence[str]
) -> list[str]:
    known = {name: 0 for case in suite.cases for name in _exact_names(case)} if names else {}
    notices = []
    if unknown := [name for name in names if name not in known]:
        notice = f"--exact-filter {quoted_list(unknown)} names no case."
        notices.append(f"{notice} {did_you_mean(unknown[0], known)}".rstrip())
        # A presmoke caller's list is shared between archs, so it may name cases that are absent.
        if not suite.literal_filters:
            raise InputError(notices[0])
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
    if matching := _matching(suite, parts, names):
        return f"--exclude removes {quoted_list([case.name for case in matching])}. Narrow it."
    if _matching(suite, parts, ()) and _matching(suite, (), names):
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
