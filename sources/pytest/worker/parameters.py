"""Write a test's parameter values as short texts that are the same in every process."""

from __future__ import annotations

import zlib
from enum import Enum
from pathlib import PurePath

_MOST_CHARS = 80
_MOST_ITEMS = 32
_DEPTH = 3


class ParameterTexts:
    """An object's own `repr` is not called. It may be slow, hold an address or start the device."""

    def __init__(self) -> None:
        self._known: dict[int, str] = {}

    def of(self, value: object) -> str:
        if id(value) not in self._known:
            text = _text(value, _DEPTH)
            if len(text) > _MOST_CHARS:
                text = f"{text[:_MOST_CHARS]}...{zlib.crc32(ascii(text).encode()):08x}"
            self._known[id(value)] = text
        return self._known[id(value)]


def _text(value: object, depth: int) -> str:
    kind = type(value)
    if issubclass(kind, (Enum, PurePath)) or kind.__name__ in ("dtype", "device"):
        return str(value)
    if value is None or issubclass(kind, (int, float, complex, str, bytes, range, slice)):
        return repr(value)
    if isinstance(name := _attribute(value, "__name__"), str):
        return name
    if not depth:
        return kind.__name__
    if issubclass(kind, (tuple, list, set, frozenset)):
        items = [_text(item, depth - 1) for item in list(value)[:_MOST_ITEMS]]  # type: ignore[call-overload]
        return f"({', '.join(sorted(items) if issubclass(kind, (set, frozenset)) else items)})"
    fields = value if kind is dict else _attribute(value, "__dict__")
    pairs = list(fields.items())[:_MOST_ITEMS] if isinstance(fields, dict) else []
    shown = (f"{k}={_text(v, depth - 1)}" for k, v in pairs if isinstance(k, str) and k[:1] != "_")
    return f"{kind.__name__}({', '.join(shown)})"


def _attribute(value: object, name: str) -> object:
    """A lazy object must not wake up, so its `__getattr__` is left out."""
    try:
        return (type if isinstance(value, type) else object).__getattribute__(value, name)
    except Exception:
        return None
