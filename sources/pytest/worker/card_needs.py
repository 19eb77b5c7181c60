"""Tell whether a test does more with more cards, although it would pass with one."""

from __future__ import annotations

import inspect
import re
from functools import lru_cache
from types import CodeType
from typing import Any, Iterator

import pytest

from .portability import source_of

_COUNT = r"device_count|[gG]etDeviceCount"
_COUNTS = re.compile(_COUNT)


def counts_cards(item: pytest.Item) -> bool:
    """Whether its body, or a function beside it that it calls, uses the number of cards."""
    return _uses_count(inspect.unwrap(getattr(item, "_obj", None)), depth=2)  # type: ignore[arg-type]


def _uses_count(function: Any, depth: int) -> bool:
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function):
        return False
    counts = _names_of_count(inspect.getmodule(function))
    for name in _names_in(function.__code__):
        if _COUNTS.search(name) or name in counts:
            return True
        called = function.__globals__.get(name)
        is_beside = inspect.isfunction(called) and called.__globals__ is function.__globals__
        if depth and is_beside and _uses_count(called, depth - 1):
            return True
    return False


@lru_cache(maxsize=None)
def _names_of_count(module: Any) -> frozenset[str]:
    """The globals that hold a count or a list of the cards. A comparison gives neither."""
    source = source_of(module)
    if not _COUNTS.search(source):
        return frozenset()
    names = re.findall(rf"(?m)^(\w+)\b[^=\n(]*=.*(?:{_COUNT})", source)
    return frozenset(name for name in names if not isinstance(vars(module).get(name), bool))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
