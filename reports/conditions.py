"""Find a short condition on parameters that every failure meets, and few passes do."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

Params = Mapping[str, str]

_MOST_VALUES = 4
"""A longer list of values explains nothing."""
_MOST_TERMS = 3
_CHANCE = 0.005
_ALIGNMENTS = (2, 4, 8, 16, 32, 64, 128, 256)
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[-+]?\d+)?", re.ASCII)


class Separation(NamedTuple):
    text: str = ""
    names: Sequence[str] = ()
    passes: Set[int] = frozenset()
    """The numbers of those that meet the condition too."""


class _Term(NamedTuple):
    name: str
    text: str
    cases: Set[int]
    """For a term of "and", the passes that it rules out. For one of "or", the failures in it."""


def separating(failed: Sequence[Params], passed: Sequence[Params]) -> Separation:
    """Terms joined by "and", or else by "or" if only those rule out every pass."""
    if not passed:
        return Separation()
    failures, passes = _by_value(failed), _by_value(passed)
    every_pass, needed, enough = set(range(len(passed))), [], []
    for name, by_value in failures.items():
        known, has_it = {*by_value, *passes[name]}, _having(by_value, by_value)
        if len(has_it) == len(failed) and passes[name]:
            for text, values in _descriptions(name, set(by_value), known):
                needed.append(_Term(name, text, every_pass - _having(passes[name], values)))
        if passes[name] and (never_passed := by_value.keys() - passes[name].keys()):
            for text, values in _descriptions(name, never_passed, known):
                if values.isdisjoint(passes[name]):
                    enough.append(_Term(name, text, _having(by_value, values)))
    terms, left = _cover(needed, every_pass)
    joint = " and "
    if left:
        alternatives, unexplained = _cover(enough, set(range(len(failed))))
        if not unexplained:
            terms, left, joint = alternatives, set(), ", or with "
        else:
            telling = [term for term in needed if _is_no_chance(term, len(failed), len(passed))]
            terms, left = _cover(telling, every_pass)
    names = [term.name for term in terms]
    return Separation(joint.join(term.text for term in terms), names, left)


def in_order(values: Iterable[str]) -> list[str]:
    """Numbers by size, and texts by the numbers in them too."""

    def key(value: str) -> tuple[float, str]:
        number = float(value) if _NUMBER.fullmatch(value) else float("inf")
        return number, re.sub(r"\d+", lambda digits: digits[0].zfill(20), value)

    return sorted(values, key=key)


def _by_value(cases: Sequence[Params]) -> dict[str, dict[str, list[int]]]:
    """The numbers of the cases, by the name and then the value of each parameter."""
    numbers: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, params in enumerate(cases):
        for name, value in params.items():
            numbers[name][value].append(number)
    return numbers


def _having(by_value: Mapping[str, list[int]], values: Iterable[str]) -> set[int]:
    return {number for value in values for number in by_value.get(value, ())}


def _descriptions(name: str, wanted: Set[str], known: Set[str]) -> Iterator[tuple[str, Set[str]]]:
    """Words that hold for all `wanted` values, the plainest first, with all that they fit."""
    if len(wanted) == 1:
        yield f"{name}={min(wanted)}", wanted
        return
    if all(map(_NUMBER.fullmatch, known)):
        ordered = in_order(known)
        first, *_, last = (at for at, value in enumerate(ordered) if value in wanted)
        if first:
            yield f"{name} > {ordered[first - 1]}", set(ordered[first:])
        if ordered[last + 1 :]:
            yield f"{name} < {ordered[last + 1]}", set(ordered[: last + 1])
    if len(wanted) > 2 and all(value.isdecimal() and len(value) < 20 for value in known):
        for step in _ALIGNMENTS:
            if wanted <= (unaligned := {value for value in known if int(value) % step}):
                yield f"{name} not a multiple of {step}", unaligned
    if len(wanted) <= _MOST_VALUES:
        yield f"{name} in ({', '.join(in_order(wanted))})", wanted
    elif 0 < len(known - wanted) <= 2:
        yield f"{name} not in ({', '.join(in_order(known - wanted))})", wanted


def _is_no_chance(term: _Term, failures: int, passes: int) -> bool:
    """Whether as many failures at random would hardly all meet the term."""
    return (1 - len(term.cases) / (failures + passes)) ** failures < _CHANCE


def _cover(terms: Sequence[_Term], cases: set[int]) -> tuple[list[_Term], set[int]]:
    """A few terms that together hold most of `cases`, in their own order, and the cases left."""
    chosen: list[_Term] = []
    while len(chosen) < _MOST_TERMS and any(term.cases & cases for term in terms):
        chosen.append(max(terms, key=lambda term: len(term.cases & cases)))
        cases = cases - chosen[-1].cases
    return [term for term in terms if term in chosen], cases
