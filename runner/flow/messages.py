"""What a runner and its Prefect flow say to each other. The journal tells the flow all the rest."""

import select
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from npuflow.processes.descendants import Process
from npuflow.suites.frozen import frozen

if TYPE_CHECKING:
    from npuflow.runner.options import RunOptions

CANCELLED_EXIT_CODE = 128 + 15
RESULTS_LINK = "results"
"""In the folder of a `ResultsCopy`, the link through which a flow reads the results."""

LEASE_S = 60  # the shortest that Prefect allows

UNKNOWN_LEASE = "?"
"""A slot that the server may have granted, under a lease whose id never reached us."""

LimitState = Literal["held", "released", "full", "closed", "unreachable"]
"""A limit is closed while someone has set it to 0."""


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
    """Whether the command will return before the flow has stored its tasks."""
    scratch: Path | None = None
    """With a configured server, the folder of its `ResultsCopy`, which the flow removes."""


class Begin(NamedTuple):
    """The input is good, so a flow run can be made."""

    key: str
    """Unique to this call of the command."""
    suite: str
    path: str
    at: float
    """In seconds since the epoch."""


class Follow(NamedTuple):
    """The run has a journal. The flow of a large run keeps no more of its start than this."""

    results: Path
    offset: int
    """Where this run's stages start in the journal."""
    run_id: str
    suite: str
    host: str
    commit: str | None
    zero_s: float
    """When the run's clock stood at zero, in seconds since the epoch."""
    cases: int
    ended: int
    failed: int
    notices: Sequence[str]


class End(NamedTuple):
    """The reports are written, or `message` says why there are none."""

    exit_code: int
    message: str = ""
    summary: Mapping[str, int] | None = None
    failed: Sequence[str] = ()
    """The first few."""
    was_cancelled: bool = False
    prepare_failed: bool = False
    is_clean: bool = False
    """Whether it passed with no failure at all, not even of a flaky case."""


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
    state: LimitState
    lease: str
    limit: str


@frozen()
class Say:
    """A notice for the user, in either direction."""

    message: str


@frozen()
class Refused:
    """The configured server cannot be used."""

    message: str


class Signal(Enum):
    READY = auto()
    """The server answers."""
    PAUSE = auto()
    RESUME = auto()
    CANCEL = auto()
    CONCLUDED = auto()
    """The flow run has its summary and its final state, and the limits are free."""
    PROGRESS = auto()
    """The run is over, and the server has stored more of it."""


ToFlow = Introduce | Begin | Follow | End | Acquire | Release | Say
ToRunner = Order | LimitAnswer | Say | Refused | Signal


def hangs_up(channel_fd: int, within_s: float | None = None) -> bool:
    """Wait until the other end has gone, and leave its messages unread."""
    hang_up = select.poll()
    hang_up.register(channel_fd, select.POLLRDHUP)
    return bool(hang_up.poll(None if within_s is None else within_s * 1000))
