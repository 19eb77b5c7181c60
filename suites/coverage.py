"""How much of a suite some cases cover: its functions, their values, and the pairs of those."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import combinations
from typing import Protocol

from npuflow.suites.case import Definition
from npuflow.suites.frozen import frozen

FUNCTIONS, VALUES, PAIRS = SIZES = (0, 1, 2)
"""How many values make up each kind of thing to cover. Any case at all covers its function."""

Values = tuple[int, ...]
"""A case's value of each parameter. They are numbered within its function, and sorted."""
Function = dict[int, Values]
"""Its cases, by their position."""


class Defined(Protocol):
    @property
    def id(self) -> str: ...
    @property
    def definition(self) -> Definition | None: ...


@frozen()
class Coverage:
    functions: int = 0
    values: int = 0
    pairs: int = 0


def functions_of(cases: Sequence[Defined]) -> list[Function]:
    """A case that is not a part of a function or of a matrix is a function of its own."""
    members: defaultdict[Hashable, list[int]] = defaultdict(list)
    for position, case in enumerate(cases):
        own = case.definition
        members[(own.file, own.function) if own and own.function else position].append(position)

    def numbered(positions: Sequence[int]) -> Function:
        numbers: dict[tuple[str, str], int] = {}
        function = {}
        for position in positions:
            own = cases[position].definition
            params = own.params.items() if own else ()
            function[position] = tuple(sorted(numbers.setdefault(p, len(numbers)) for p in params))
        return function

    return list(map(numbered, members.values()))


def covered_by(cases: Iterable[Values], size: int) -> set[Values]:
    covered: set[Values] = set()
    for values in cases:
        covered.update(combinations(values, size))
    return covered


def coverage_of(functions: Sequence[Function]) -> Coverage:
    values, pairs = (
        sum(len(covered_by(function.values(), size)) for function in functions)
        for size in (VALUES, PAIRS)
    )
    return Coverage(len(functions), values, pairs)
