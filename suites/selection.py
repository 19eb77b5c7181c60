"""Choose the cases of a run, set the skipped ones apart, and tell whether they have changed."""

import hashlib
import json
import shlex
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from npuflow.sources.presmoke.tree import HOST_VARIABLES
from npuflow.suites.case import Case, Step, Suite, Variant
from npuflow.suites.errors import InputError
from npuflow.suites.messages import did_you_mean, quoted_list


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

    An exclusion always holds, so what needs an excluded case is skipped. In a presmoke tree an
    edge counts only when both its ends are chosen.
    """
    parts, names, unwanted = ([t for t in terms if t] for terms in (filter, exact_filter, exclude))
    notices = _unmatched_terms(suite, parts, names, unwanted)
    excluded = {case.id for case in suite.cases if any(term in case.name for term in unwanted)}
    chosen = [case for case in _matching(suite, parts, names) if case.id not in excluded]
    if not chosen:
        raise InputError(f"No case is selected: {_why_empty(suite, parts, names, notices)}")
    if not suite.is_presmoke:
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
    reasons = _spread(cases, {case.id: case.skip for case in cases if case.skip})
    runnable = without_outside_edges([case for case in cases if case.id not in reasons])
    return list(runnable), {case.id: reasons[case.id] for case in cases if case.id in reasons}


def _spread(cases: Sequence[Case], reasons: Mapping[str, str]) -> dict[str, str]:
    """`reasons`, and one for each case that needs a skipped case, however indirectly."""
    spread = dict(reasons)
    dependents = defaultdict(list)
    for case in cases if reasons else ():
        for needed in case.needs:
            dependents[needed].append(case.id)
    queue = deque(spread)
    while queue:
        skipped = queue.popleft()
        for dependent in dependents[skipped]:
            if dependent not in spread:
                spread[dependent] = f"prerequisite skipped: {skipped}"
                queue.append(dependent)
    return spread


def _exact_names(case: Case) -> list[str]:
    """Every term by which `--exact-filter` finds the case."""
    if case.variant is None:
        return [case.name, case.family] if case.family else [case.name]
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
        if not suite.is_presmoke:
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
    cut_off = {
        case.id: f"prerequisite excluded: {missing}"
        for case in suite.cases
        if not case.skip and (missing := next((n for n in case.needs if n in excluded), None))
    }
    skips = _spread(suite.cases, {c.id: c.skip for c in suite.cases if c.skip} | cut_off)
    by_id = {case.id: case for case in suite.cases}
    asked = {case.id for case in chosen}
    kept, stack = set(asked), [case for case in chosen if case.id not in skips]
    while stack:
        new = [needed for needed in stack.pop().needs if needed not in kept]
        kept.update(new)
        stack += (by_id[needed] for needed in new)

    notices = []
    if pulled := [name for name in by_id if name in kept and name not in asked]:
        notices.append(f"Also selected, because the selection needs them: {quoted_list(pulled)}.")
    if stranded := [name for name in _spread(suite.cases, cut_off) if name in asked]:
        notices.append(
            f"Skipped, because --exclude removes what they need: {quoted_list(stranded)}."
        )
    return [
        replace(case, skip=skips[case.id]) if case.id in skips else case
        for case in suite.cases
        if case.id in kept
    ], notices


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


_CASE_FIELDS = tuple(field.name for field in fields(Case))


def suite_fingerprint(suite: Suite) -> str:
    """Also covers what judges the cases. `probe` and `env_script` are the machine's business."""
    rules = (suite.prepare, suite.fatal_markers, suite.skip_marker)
    whole = json.dumps([fingerprint(suite.cases, suite.folder), *rules])
    return hashlib.sha256(whole.encode()).hexdigest()


def fingerprint(cases: Sequence[Case], folder: Path) -> str:
    """A hash of what the cases are, the same in any order, in any checkout and on any host."""

    def plain(value: Any) -> Any:
        if isinstance(value, Step):
            return [value.kind, value.command]
        if isinstance(value, Variant):
            return [value.arch, value.mode]
        return dict(value)

    encode = json.JSONEncoder(sort_keys=True, default=plain).encode
    cwds = {
        cwd: str(cwd.relative_to(folder) if cwd.is_relative_to(folder) else cwd)
        for cwd in {case.cwd for case in cases}
    }
    digest = hashlib.sha256()
    for case in sorted(cases, key=lambda case: case.id):
        portable = _portable(case, folder) if case.variant else case
        definition = {name: getattr(portable, name) for name in _CASE_FIELDS}
        digest.update(encode(definition | {"cwd": cwds[case.cwd]}).encode())
    return digest.hexdigest()


def _portable(case: Case, root: Path) -> Case:
    """A presmoke case without the checkout's path, which its commands and variables hold."""

    def relative(steps: Sequence[Step]) -> tuple[Step, ...]:
        return tuple(
            Step(s.kind, shlex.join(w.removeprefix(f"{root}/") for w in shlex.split(s.command)))
            for s in steps
        )

    return replace(
        case,
        build=relative(case.build),
        run=relative(case.run),
        verify=relative(case.verify),
        cleanup=(),
        env={name: value for name, value in case.env.items() if name not in HOST_VARIABLES},
    )
