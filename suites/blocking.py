"""Which cases cannot run because something that they need did not pass."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from npuflow.suites.case import Case

_Case = TypeVar("_Case", bound=Hashable)


def blocked(
    causes: Iterable[_Case], dependents: Callable[[_Case], Iterable[_Case]]
) -> Iterator[tuple[_Case, _Case]]:
    """Each case that needs one of `causes`, however indirectly, with the nearest prerequisite."""
    queue = list(causes)
    seen = set(queue)
    for prerequisite in queue:
        for dependent in dependents(prerequisite):
            if dependent not in seen:
                seen.add(dependent)
                queue.append(dependent)
                yield dependent, prerequisite


def dependents_in(cases: Iterable[Case]) -> Mapping[str, Sequence[str]]:
    """For any id, the ids of the cases that name it in `needs`."""
    dependents = defaultdict(list)
    for case in cases:
        for needed in case.needs:
            dependents[needed].append(case.id)
    return dependents


def with_skips_spread(cases: Sequence[Case]) -> list[Case]:
    """`cases`, where each one that needs a skipped case is skipped too."""
    skipped = [case.id for case in cases if case.skip]
    if not skipped:
        return list(cases)
    causes = dict(blocked(skipped, dependents_in(cases).__getitem__))
    return [
        replace(case, skip=f"prerequisite skipped: {cause}", blocked_by=cause)
        if (cause := causes.get(case.id))
        else case
        for case in cases
    ]
