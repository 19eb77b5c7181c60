"""Which commits to try next. Commits are numbered from the good end, 0, to the bad end."""

from collections.abc import Collection, Mapping
from enum import StrEnum


class Judgement(StrEnum):
    GOOD = "good"
    BAD = "bad"
    SKIPPED = "skipped"
    """The commit cannot be tested, as when it does not build."""
    FLAKY = "flaky"


def bounds(verdicts: Mapping[int, Judgement], last: int) -> tuple[int, int]:
    """The latest good commit and the first bad one after it, for a case may have broken twice."""
    good = max((at for at, verdict in verdicts.items() if verdict is Judgement.GOOD), default=0)
    bad = (at for at, verdict in verdicts.items() if verdict is Judgement.BAD and at > good)
    return good, min(bad, default=last)


def next_commits(
    verdicts: Mapping[int, Judgement], last: int, count: int, suspects: Collection[int] = ()
) -> list[int]:
    """Up to `count`: the ends, then `suspects`, then those that divide the rest evenly."""
    good, bad = bounds(verdicts, last)
    untried = [at for at in range(good + 1, bad) if at not in verdicts]
    chosen = [end for end in (last, 0) if end not in verdicts]
    if likely := [at for at in untried if at in suspects]:
        return (chosen + likely)[:count]
    # Broken builds come in stretches, so each further skip doubles the distance kept from them.
    skipped = [at for at in verdicts if good < at < bad]
    distance, clear = 2 ** min(len(skipped), last.bit_length()) // 2, untried
    while distance > 1:
        if far := [at for at in untried if all(abs(at - skip) >= distance for skip in skipped)]:
            clear = far
            break
        distance //= 2
    parts = min(count - len(chosen), len(clear)) + 1
    chosen += [clear[(len(clear) + 1) * part // parts - 1] for part in range(1, parts)]
    return chosen[:count]
