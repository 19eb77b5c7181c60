"""When each stage ran and where: what a simulation and a real run both come down to."""

from collections.abc import Sequence
from typing import NamedTuple

from npuflow.scheduling.workload import NO_SLOT
from npuflow.suites.frozen import frozen


class Span(NamedTuple):
    case: int
    stage: int
    slot: int
    """The lowest card slot, or NO_SLOT."""
    start_s: float
    end_s: float
    other_slots: tuple[int, ...] = ()
    """One on each further card of a wide run."""

    @property
    def slots(self) -> tuple[int, ...]:
        return () if self.slot == NO_SLOT else (self.slot, *self.other_slots)


class Spill(NamedTuple):
    """A build that had a worker and waited for memory."""

    case: int
    start_s: float
    end_s: float
    asked_bytes: int
    in_use_bytes: int


@frozen()
class Timeline:
    spans: Sequence[Span]
    """In order of start."""
    makespan_s: float
    spills: Sequence[Spill] = ()
