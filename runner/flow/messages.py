"""What a runner and its Prefect flow say to each other. The journal tells the flow all the rest."""

import select
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from npuflow.processes.descendants import Process

if TYPE_CHECKING:
    from npuflow.runner.options import RunOptions

LEASE_S = 60  # the shortest that Prefect allows

UNKNOWN_LEASE = "?"
"""A slot that the server may have granted, under a lease whose id never reached us."""


class Order(NamedTuple):
    """The first message to a runner that a flow has started."""

    suite: Path
    options: "RunOptions"
    ref: str | None


class Introduce(NamedTuple):
    """The first message to a flow that a runner has started."""

    process: Process | None
    """The runner, which Cancel has to interrupt until it listens."""
    pending: Path | None = None
    """Its folder among the embedded server's pending runs."""
    lock: int | None = None
    """The inherited lock on that folder, if the run is still going."""
    in_background: bool = False


class Begin(NamedTuple):
    """The input is good, so a flow run can be made."""

    key: str
    """Unique to this call of the command."""
    suite: str
    path: str
    at: float
    """In seconds since the epoch."""


class Follow(NamedTuple):
    """This run's events start at `offset` in the journal."""

    results: Path
    offset: int


class End(NamedTuple):
    """The reports are written, or `message` says why there are none."""

    exit_code: int
    message: str = ""


class Acquire(NamedTuple):
    slot: int
    number: int
    """Counts the slot's requests, so that a late answer can be told from a current one."""
    card: str
    size: int
    left: str
    """The lease that the lock's last holder did not give back."""


class Release(NamedTuple):
    slot: int
    number: int


class LimitAnswer(NamedTuple):
    slot: int
    number: int
    state: Literal["held", "released", "full", "unreachable"]
    lease: str
    limit: str


@dataclass(frozen=True, slots=True)
class Say:
    """A notice for the user, in either direction."""

    message: str


@dataclass(frozen=True, slots=True)
class Refused:
    """The configured server cannot be used."""

    message: str


class Signal(Enum):
    READY = auto()
    """The server answers."""
    PAUSE = auto()
    RESUME = auto()
    CANCEL = auto()
    PROGRESS = auto()
    """The run is over, and the server has stored more of it."""


ToFlow = Introduce | Begin | Follow | End | Acquire | Release | Say
ToRunner = Order | LimitAnswer | Say | Refused | Signal


def hangs_up(channel_fd: int, within_s: float | None = None) -> bool:
    """Wait until the other end has gone, and leave its messages unread."""
    hang_up = select.poll()
    hang_up.register(channel_fd, select.POLLRDHUP)
    return bool(hang_up.poll(None if within_s is None else within_s * 1000))
