"""Name things in messages: a short list of them, and the one that was probably meant."""

import difflib
import heapq
from collections.abc import Callable, Collection, Iterable
from itertools import islice

_SHOWN = 5
_SHORTLIST = 100

Notify = Callable[[str], None]
"""Tells the user something that changes no result."""


def quoted_list(names: Collection[str]) -> str:
    """The first few, quoted, and how many more there are."""
    shown = ", ".join(f'"{name}"' for name in islice(names, _SHOWN))
    return shown if len(names) <= _SHOWN else f"{shown} and {len(names) - _SHOWN:,} more"


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest of `known`, or "" if none is near."""
    word = word.lower()[:200]
    spelling = {name.lower(): name for name in known}
    # difflib takes seconds over a large suite, so it sees only the names with most in common.
    pieces = [word[start : start + 3] for start in range(0, len(word), 1 + len(word) // 20)]
    shortlist = heapq.nlargest(
        _SHORTLIST, spelling, key=lambda name: sum(map(name.__contains__, pieces))
    )
    nearest = difflib.get_close_matches(word, shortlist, n=1)
    return f'Did you mean "{spelling[nearest[0]]}"?' if nearest else ""
