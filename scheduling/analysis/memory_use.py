"""How much memory the stages of a timeline held."""

from collections.abc import Mapping
from itertools import accumulate

from npuflow.scheduling.timeline import Span
from npuflow.suites.frozen import frozen


@frozen()
class MemoryUse:
    """A stage counts at its peak from start to end, so the sums are upper estimates."""

    peak_bytes: int
    average_bytes: int
    """Weighted by time, over the whole makespan."""
    largest_bytes: int
    largest_case: int | None


def memory_use(peak_bytes: Mapping[Span, int], makespan_s: float) -> MemoryUse:
    held = {span: size for span, size in peak_bytes.items() if size}
    if not held:
        return MemoryUse(0, 0, 0, None)
    # At one instant, what is given back sorts before what is taken.
    changes = sorted(
        [(span.start_s, size) for span, size in held.items()]
        + [(span.end_s, -size) for span, size in held.items()]
    )
    largest = max(held, key=held.__getitem__)
    peak = max(held[largest], *accumulate(change for _, change in changes))
    area = sum(size * (span.end_s - span.start_s) for span, size in held.items())
    return MemoryUse(peak, round(area / (makespan_s or 1)), held[largest], largest.case)
