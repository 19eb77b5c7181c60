"""Sizes, durations and lists as people type them."""

import re

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?"
_AMOUNT = re.compile(rf"({_NUMBER})\s*([a-z]*)\s*", re.ASCII)
_MAX_TEXT = 64

_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_SECONDS = {
    unit: seconds
    for units, seconds in (
        ("ms", 0.001),
        ("s sec secs second seconds", 1.0),
        ("m min mins minute minutes", 60.0),
        ("h hr hrs hour hours", 3600.0),
        ("d day days", 86400.0),
    )
    for unit in units.split()
}


def parse_bytes(text: str) -> int:
    """`2GiB`, `2Gi` and `2G` are powers of 1024, `2GB` of 1000. A bare number is bytes."""
    amounts = _amounts(text)
    if len(amounts) != 1 or amounts[0][1] not in _BYTES:
        raise ValueError(f'"{text}" is not a size. Write one such as 512MiB or 2GiB.')
    number, unit = amounts[0]
    size = number * _BYTES[unit]
    if not 1 <= size < 2**60:
        raise ValueError(f'"{text}" is out of range. A size is from 1 byte up to 1 EiB.')
    if not unit and size < 2**20:
        # Nobody means 8 bytes of memory, and MiB or GiB would be a guess.
        raise ValueError(f'"{text}" has no unit. Write {number:g}MiB or {number:g}GiB.')
    return round(size)


def parse_seconds(text: str) -> float:
    """`90`, `90s`, `5m` or `1h30m`. The result is above zero."""
    amounts = _amounts(text)
    if len(amounts) == 1 and not amounts[0][1]:
        amounts = [(amounts[0][0], "s")]
    if not amounts or any(unit not in _SECONDS for _, unit in amounts):
        raise ValueError(f'"{text}" is not a duration. Write seconds, or such as 90s, 5m or 1h30m.')
    seconds = sum(number * _SECONDS[unit] for number, unit in amounts)
    if not 0 < seconds <= 365 * _SECONDS["d"]:
        raise ValueError(f'"{text}" is out of range. A duration is above 0 and at most 365 days.')
    return seconds


def _amounts(text: str) -> list[tuple[float, str]]:
    """The numbers and their units; empty if there is anything else in `text`."""
    text = text.strip().lower()
    if len(text) > _MAX_TEXT or _AMOUNT.sub("", text):
        return []
    return [(float(number), unit) for number, unit in _AMOUNT.findall(text)]


def split_ids(text: str | None) -> list[str] | None:
    """A list with commas or spaces between its items."""
    return None if text is None else [item for item in re.split(r"[,\s]+", text) if item]
