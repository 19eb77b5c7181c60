"""Search a test's output for patterns in CMake's dialect, by translating them for RE2.

Python's `re` backtracks, so a pattern as plain as `.*error.*` could stall the whole run on a long
output. RE2 takes time linear in the output.
"""

import os
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

_TOKEN = re.compile(rb"(\[\^?+.[^]]*\]|\\.|.)([*+?]?)", re.DOTALL)
_MAX_GROUPS = 31


def matches(patterns: Iterable[str], text: bytes) -> bool:
    """As in CTest, a pattern that is not valid matches nothing."""
    return any(regex.search(text) for regex in map(_compiled, patterns) if regex)


@lru_cache(maxsize=256)
def _compiled(pattern: str) -> Any:
    try:
        return _re2(_translated(os.fsencode(pattern)))
    except ValueError:
        return None


def _re2(pattern: str) -> Any:
    import re2  # type: ignore[import-untyped]  # off the path to the first build

    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1  # CMake matches bytes
    options.dot_nl = options.never_capture = True
    return re2.compile(pattern.encode(), options)


def _translated(pattern: bytes) -> str:
    """Raise ValueError where CMake refuses the pattern, even if RE2 would take it."""
    open_groups, groups = [""], 0
    for token, repeat in _TOKEN.findall(pattern):
        if token in (b"*", b"+", b"?", b"[", b"\\") or (repeat and token in (b"(", b"|")):
            raise ValueError("repeats nothing, or ends too soon")
        if token == b"(":
            open_groups.append("")
            groups += 1
            continue
        if token == b")" and len(open_groups) == 1:
            raise ValueError("unmatched )")
        atom = f"({open_groups.pop()})" if token == b")" else _atom(token)
        if repeat in (b"*", b"+") and _re2(atom).fullmatch(b""):
            raise ValueError("repeats what may be empty")
        open_groups[-1] += atom + repeat.decode()
    if len(open_groups) > 1 or groups > _MAX_GROUPS:
        raise ValueError("unmatched (, or too many groups")
    return open_groups[0]


def _atom(token: bytes) -> str:
    if token in (b".", b"^", b"$", b"|"):
        return token.decode()
    if not token.startswith(b"["):
        return rf"\x{token[-1]:02x}"
    opening = "[^" if token.startswith(b"[^") else "["
    members = token[len(opening) : -1]
    ranges = [(byte, byte) for byte in members[:1]]
    # A range starts at the character before its dash, even if that one ended another range.
    for dash, byte in re.findall(rb"(?s)(-?)(.)", members[1:]):
        ranges.append((ranges[-1][1] if dash else ord(byte), ord(byte)))
    if any(first > last for first, last in ranges):
        raise ValueError("a range that descends")
    return opening + "".join(rf"\x{first:02x}-\x{last:02x}" for first, last in ranges) + "]"
