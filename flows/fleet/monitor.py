"""See each shard of a fleet through to one result, moving it when its host lets it down.

This decides, on a clock that it is given. `Hosts` acts, and is Prefect outside the tests.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol
from uuid import UUID

from npuflow.records.events import RunStarted, Shard
from npuflow.records.record import Record
from npuflow.records.shard_checks import difference
from npuflow.suites.errors import InputError

MAX_MOVES = 2
"""A shard that brings down every host that it visits must not visit them all."""


class HostError(Exception):
    """The server refuses to start a shard on a host, and will go on refusing."""


@dataclass(frozen=True, slots=True)
class Sign:
    """What the server knows of a shard's flow run."""

    beat: int = 0
    """It grows while the shard's flow lives."""
    ending: str | None = None
    """Its final state, in words."""


class Hosts(Protocol):
    """After any other exception than those named, the call is made again."""

    def start(self, shard: int, host: str) -> UUID:
        """Raises HostError."""

    def look(self, run: UUID) -> Sign: ...

    def collect(self, run: UUID) -> Record | None:
        """Raises InputError for results that cannot be read."""

    def call_off(self, run: UUID, reason: str, *, wait: bool) -> None:
        """With `wait` the run is asked to end. Without, it is declared ended."""

    def reject(self, run: UUID, reason: str) -> None:
        """The run has ended, and its results do not count. It must not look like a success."""


@dataclass(frozen=True, slots=True)
class Patience:
    pickup_s: float
    silence_s: float


@dataclass(slots=True)
class Errand:
    """One shard, across its attempts."""

    number: int
    cases: frozenset[str]
    cards: int
    """How many cards its widest case needs."""
    host: str | None
    """None while it waits for another."""
    run: UUID | None = None
    beat: int = 0
    heard_s: float = 0.0
    losses: list[str] = field(default_factory=list)
    record: Record | None = None
    """Of one attempt only, so that no case counts twice."""
    settled: bool = False


class FleetMonitor:
    def __init__(
        self,
        whole: RunStarted,
        errands: Sequence[Errand],
        cards: Mapping[str, int],
        hosts: Hosts,
        patience: Patience,
        notify: Callable[[str], None],
    ) -> None:
        """`cards` says how many each host has. The best host comes first."""
        self.errands = errands
        shard = Shard(0, len(errands), tuple(case.id for case in whole.cases))
        self._expected = replace(whole, shard=shard)
        self._cards = dict(cards)
        self._hosts = hosts
        self._patience = patience
        self._notify = notify
        self._cancelled_s: float | None = None

    @property
    def over(self) -> bool:
        return all(errand.settled for errand in self.errands)

    def advance(self, now_s: float) -> None:
        for errand in self.errands:
            if not errand.settled and errand.run:
                self._check(errand, errand.run, now_s)
        for errand in self.errands:
            if not errand.settled and not errand.run:
                self._place(errand, now_s)

    def cancel(self, now_s: float, grace_s: float) -> None:
        """Start no more. The running shards have `grace_s` to hand in what they have."""
        if self._cancelled_s is not None:
            return
        for errand in self.errands:
            if errand.run and not errand.settled:
                self._hosts.call_off(errand.run, "Its fleet was cancelled.", wait=errand.beat > 0)
        self._cancelled_s = now_s + grace_s

    def _place(self, errand: Errand, now_s: float) -> None:
        """A moved shard waits for the first host that falls free, as a case waits for a card."""
        fit = [host for host, cards in self._cards.items() if cards >= errand.cards]
        if not fit or len(errand.losses) > MAX_MOVES or self._cancelled_s is not None:
            errand.settled = True
            return
        if errand.host is None:
            busy = {other.host for other in self.errands if not other.settled}
            errand.host = next((host for host in fit if host not in busy), None)
            if errand.host is None:
                return
            self._notify(f"Shard {errand.number} moves to {errand.host}.")
        try:
            errand.run = self._hosts.start(errand.number, errand.host)
        except HostError as error:
            self._lose(errand, f"it could not be started: {error}")
        errand.beat, errand.heard_s = 0, now_s

    def _check(self, errand: Errand, run: UUID, now_s: float) -> None:
        sign = self._hosts.look(run)
        if sign.beat != errand.beat:
            errand.beat, errand.heard_s = sign.beat, now_s
        if sign.ending:
            self._conclude(errand, run, sign.ending)
        elif overdue := self._overdue(errand, now_s):
            self._hosts.call_off(run, f"Called off by its fleet: {overdue}.", wait=False)
            self._conclude(errand, run, overdue)

    def _overdue(self, errand: Errand, now_s: float) -> str | None:
        quiet_s, patience = now_s - errand.heard_s, self._patience
        if self._cancelled_s is not None and now_s >= self._cancelled_s:
            return "it did not end when it was cancelled"
        if not errand.beat and quiet_s > patience.pickup_s:
            return f"no worker started it within {patience.pickup_s:g} s"
        if errand.beat and quiet_s > patience.silence_s:
            return f"it gave no sign of life for {patience.silence_s:g} s"
        return None

    def _conclude(self, errand: Errand, run: UUID, ending: str) -> None:
        try:
            record = self._hosts.collect(run)
        except InputError as error:
            record, ending = None, str(error)
            self._hosts.reject(run, ending)
        if record is None:
            self._lose(errand, ending)
        elif wrong := self._wrong(errand, record):
            self._lose(errand, wrong)
            self._hosts.reject(run, wrong)
        else:
            errand.record = record
            # A second try must not hide a failure, be it a case's or that of `prepare`.
            if record.stop and not record.failures and record.exit_code != 1:
                self._lose(errand, record.stop.reason)
            else:
                errand.settled = True

    def _wrong(self, errand: Errand, record: Record) -> str | None:
        start = record.start
        if not start.shard or start.dry_run:
            return "it did not run as a shard"
        if differs := difference(start, self._expected):
            return differs
        if (start.shard.number, frozenset(record.planned_ids)) != (errand.number, errand.cases):
            return "it ran other cases than it was given"
        return None

    def _lose(self, errand: Errand, reason: str) -> None:
        """The host gets no more work in this run."""
        assert errand.host
        if self._cancelled_s is None:
            errand.losses.append(f"on {errand.host}, {reason.rstrip('.')}")
            self._notify(f"Shard {errand.number} was lost {errand.losses[-1]}.")
        del self._cards[errand.host]
        errand.host = errand.run = None
