"""Find the run at which a case's time or metric moved to another level, and stayed there."""

from collections.abc import Sequence
from itertools import accumulate
from statistics import median
from typing import NamedTuple

_NOISE_FACTOR = 4
"""A value is apart from a level if it is this many median deviations away from it."""


class Shift(NamedTuple):
    first: int
    """The index of the first value that has moved."""
    before: float
    now: float


def shift_in(values: Sequence[float], least_share: float) -> Shift | None:
    """`values` are oldest first. Smaller moves than `least_share` of the old level do not count."""
    if len(values) < 3:
        return None
    first = _best_split(values)
    direction = 1 if values[-1] > median(values[:first]) else -1

    def has_moved(value: float, earlier: Sequence[float], share: float) -> bool:
        level = median(earlier)
        noise = median(abs(other - level) for other in earlier)
        return direction * (value - level) > max(_NOISE_FACTOR * noise, share * abs(level))

    # A slow drift began before the point that divides it best.
    while first > 1 and has_moved(values[first - 1], values[: first - 1], least_share / 4):
        first -= 1
    earlier, now = values[:first], median(values[first:][-3:])
    if has_moved(now, earlier, least_share) and has_moved(values[-1], earlier, least_share):
        return Shift(first, median(earlier), now)
    return None


def _best_split(values: Sequence[float]) -> int:
    """Where two levels fit best. Each value is first set between its neighbours, to drop spikes."""
    inner = map(median, zip(values, values[1:], values[2:], strict=False))
    sums = [0.0, *accumulate([values[0], *inner, values[-1]])]
    count = len(values)

    def gain(first: int) -> float:
        return sums[first] ** 2 / first + (sums[-1] - sums[first]) ** 2 / (count - first)

    return max(range(1, count), key=gain)
