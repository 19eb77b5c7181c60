"""Decide which failures are run again in a fresh process, at the price of an import each.

A test that fails after another failure in its worker may only be a victim. A recheck that fails too
was wasted, so failures of its kind are then rechecked less and less often. Once a kind of failure
has vanished in a fresh process, it is always rechecked.
"""

import re
from collections import Counter
from collections.abc import Hashable

# How many rechecks are free: for failures that are new, and for those that repeat an earlier one.
_ASSERTIONS = (8, 2)
_ERRORS = (32, 8)


class Rechecks:
    def __init__(self) -> None:
        self._counts: Counter[Hashable] = Counter()
        self._seen: set[Hashable] = set()
        self._symptoms: set[str] = set()

    def is_due(self, message: str, function: Hashable, is_assertion: bool) -> bool:
        kind = _kind(message)
        if kind in self._symptoms:
            return True
        # A device's error reads the same in the guilty tests as in their victims.
        signs = {kind, function} if is_assertion else {(kind, function)}
        is_new = self._seen.isdisjoint(signs)
        self._seen |= signs
        for_new, for_repeats = _ASSERTIONS if is_assertion else _ERRORS
        return self._count((is_assertion, is_new), for_new if is_new else for_repeats)

    def found_victim(self, message: str) -> None:
        self._symptoms.add(_kind(message))

    def _count(self, key: Hashable, free: int) -> bool:
        """True for the first `free` calls, and then each time that their number has doubled."""
        self._counts[key] += 1
        return self._counts[key] <= free or self._counts[key].bit_count() == 1


def _kind(message: str) -> str:
    return re.sub(r"0x[0-9a-f]+|-?\d[\d.]*", "0", message)
