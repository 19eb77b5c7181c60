"""What a real run adds to a timeline. A plan has none of it."""

from collections.abc import Mapping, Sequence
from dataclasses import field
from enum import StrEnum
from typing import NamedTuple

from npuflow.scheduling.timeline import Span
from npuflow.suites.frozen import frozen


class Cause(StrEnum):
    """Why a card slot stood idle. Where several hold, the first of them counts."""

    QUARANTINED = "benched"
    SUSPENDED = "suspended"
    OTHER_FLOW = "other_flow"
    STARTING = "starting"
    """We waited for Prefect's server or its limit, or for the card's first health query."""
    WORKER_START = "worker_start"
    """Its next run waited for a process of its tool to start."""
    CHECKING = "checking"
    """A failure was being looked into, or a fresh process was started to try it again."""
    HAND_OFF = "hand_off"
    """Its next run was ready, and had not begun."""
    GATHERING = "gathering"
    """A run on several cards was ready, and waited for the others."""
    LOCK = "lock"
    """A ready run waited for a named lock, or for a serial case."""
    BUILD = "build"
    PREREQUISITE = "prerequisite"
    SEQUENCE = "sequence"
    """The runs that were left waited their turn in a sequence on another card."""
    NOTHING_LEFT = "nothing_left"
    UNUSED_SHARE = "unused_share"
    """Shared runs filled only a part of it. No stretch has this cause."""


class Loss(StrEnum):
    """Why the time of a stage gave no result."""

    TIMEOUT = "timeout"
    RETRY = "retry"
    INTERRUPTED = "interrupted"


class Stretch(NamedTuple):
    """A time in which a card slot stood idle."""

    slot: int
    cause: Cause
    start_s: float
    end_s: float


@frozen()
class Circumstances:
    outages: Sequence[Stretch] = ()
    """When slots could not take a run. These may overlap each other, and runs."""
    losses: Mapping[Span, Loss] = field(default_factory=dict)
    ended_s: Mapping[int, float] = field(default_factory=dict)
    """When cases got their result, if that was not at the end of their last span."""
    peak_bytes: Mapping[Span, int] | None = None
    """None takes the workload's word for the builds."""
