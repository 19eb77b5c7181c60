"""Tell whether a test would do more with more cards, although it passes with one."""

from __future__ import annotations

import inspect
import linecache
import re
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any, Iterator

import pytest

from .portability import source_of

_COUNTER = re.compile(r"device_count|[gG]etDeviceCount")
_ASKS_FOR_ANY = r"(?!(?:\(\))? *(?:> 0|>= 1|== 0|< 1|<= 0)\b)"
_NAME_OF_A_COUNT = re.compile(r"(?i)_?((num|n)_?(gpu|npu|device|card)s|(gpu|npu|device)_count)")
_DEPTH = 3


def counts_cards(item: pytest.Item) -> bool:
    """Whether its body uses the number of cards, or gets it from a helper or a fixture."""
    named = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
    if any(_gives_count(_plain(each[-1].func), _DEPTH) for each in named.values() if each):
        return True
    function = _plain(getattr(item, "_obj", None))
    return bool(function and _lines_with_count(function, _DEPTH))


def _plain(function: Any) -> FunctionType | None:
    if inspect.ismethod(function):
        function = function.__func__
    function = inspect.unwrap(function) if type(function) is FunctionType else None
    return function if type(function) is FunctionType else None


@lru_cache(maxsize=None)
def _gives_count(function: FunctionType | None, depth: int) -> bool:
    """One that only skips is found as it skips."""
    if not (function and depth) or "-packages/" in function.__code__.co_filename:
        return False
    lines = _lines_with_count(function, depth - 1)
    return any(re.search(r"\b(return|yield|range)\b", line) for line in lines)


def _lines_with_count(function: FunctionType, depth: int) -> list[str]:
    """But for those that ask whether there is any card, or that pick one with `%`."""
    used = set(_names_in(function.__code__))
    counts = {name for name in used if _COUNTER.search(name)}
    modules = (function.__globals__.get(name) for name in used)
    for space in (function.__globals__, *(vars(m) for m in modules if type(m) is ModuleType)):
        counts.update(name for name in used if name in space and _is_count(space, name, depth))
    lines = []
    for line in source_of(function).partition("def ")[2].splitlines() if counts else ():
        if re.search(rf"\b(?:{'|'.join(counts)})\b{_ASKS_FOR_ANY}", line) and "%" not in line:
            lines.append(line)
            counts.update(re.findall(r"^\s*(\w+) = ", line))
    return lines


def _is_count(space: dict[str, Any], name: str, depth: int) -> bool:
    value = space[name]
    if type(value) in (int, list, tuple, range):
        is_named_so = _NAME_OF_A_COUNT.fullmatch(name) and value not in (0, 1)
        return bool(is_named_so) or name in _counts_in(space.get("__file__"))
    return _gives_count(_plain(value), depth)


@lru_cache(maxsize=None)
def _counts_in(file: str | None) -> list[str]:
    """The globals that a module sets from the number of cards."""
    source = "".join(linecache.getlines(file)) if file else ""
    return re.findall(rf"(?m)^(\w+)\b[^=\n(]*=.*(?:{_COUNTER.pattern})", source)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
