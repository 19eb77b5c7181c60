"""See each shard of a fleet through to one result, moving it when its host lets it down.

This decides, on a clock that it is given. `PrefectHosts` acts. If a call to the server fails, the
next step makes it again.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from uuid import UUID

from npuflow.flows.fleet.hosts import HostError, PrefectHosts
from npuflow.records.events import RunStarted
from npuflow.records.planned import Shard
from npuflow.records.record import Record
from npuflow.records.shard_checks import difference
from npuflow.suites.errors import InputError
from npuflow.suites.frozen import frozen

MAX_MOVES = 2
"""A shard that brings down every host that it visits must not visit them all."""


@frozen()
class WaitLimits:
    pickup_s: float
    silence_s: float


@dataclass(slots=True)
class FleetShard:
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
        shards: Sequence[FleetShard],
        cards: Mapping[str, int],
        hosts: PrefectHosts,
        limits: WaitLimits,
        notify: Callable[[str], None],
    ) -> None:
        """`cards` says how many each host has. The best host comes first."""
        self.shards = shards
        expected = Shard(0, len(shards), tuple(case.id for case in whole.cases))
        self._expected = replace(whole, shard=expected)
        self._cards = dict(cards)
        self._hosts = hosts
        self._limits = limits
        self._notify = notify
        self._was_paused = False
        self._cancelled_s: float | None = None

    @property
    def over(self) -> bool:
        return all(shard.settled for shard in self.shards)

    def advance(self, now_s: float) -> None:
        for shard in self.shards:
            if not shard.settled and shard.run:
                self._check(shard, shard.run, now_s)
        for shard in self.shards:
            if not shard.settled and not shard.run:
                self._place(shard, now_s)

    def set_paused(self, paused: bool) -> None:
        """Pause or resume every shard that has started. One that starts later is paused then."""
        for shard in self.shards:
            if shard.run and not shard.settled and (paused or self._was_paused):
                self._hosts.set_paused(shard.run, paused)
        self._was_paused = paused

    def cancel(self, now_s: float, grace_s: float) -> None:
        """Start no more. The running shards have `grace_s` to hand in what they have."""
        if self._cancelled_s is not None:
            return
        for shard in self.shards:
            if shard.run and not shard.settled:
                has_started = self._hosts.look(shard.run).beat > 0
                self._hosts.cancel_run(shard.run, "Its fleet was cancelled.", wait=has_started)
        self._cancelled_s = now_s + grace_s

    def _place(self, shard: FleetShard, now_s: float) -> None:
        """A moved shard waits for the first host that falls free, as a case waits for a card."""
        fit = [host for host, cards in self._cards.items() if cards >= shard.cards]
        if not fit or len(shard.losses) > MAX_MOVES or self._cancelled_s is not None:
            shard.settled = True
            return
        if shard.host is None:
            busy = {other.host for other in self.shards if not other.settled}
            shard.host = next((host for host in fit if host not in busy), None)
            if shard.host is None:
                return
            self._notify(f"Shard {shard.number} moves to {shard.host}.")
        try:
            shard.run = self._hosts.start(shard.number, shard.host)
        except HostError as error:
            self._lose(shard, f"it could not be started: {error}")
        shard.beat, shard.heard_s = 0, now_s

    def _check(self, shard: FleetShard, run: UUID, now_s: float) -> None:
        status = self._hosts.look(run)
        if status.beat != shard.beat:
            shard.beat, shard.heard_s = status.beat, now_s
        if status.ending:
            self._conclude(shard, run, status.ending)
        elif overdue := self._overdue(shard, now_s):
            self._hosts.cancel_run(run, f"Cancelled by its fleet: {overdue}.", wait=False)
            self._conclude(shard, run, overdue)

    def _overdue(self, shard: FleetShard, now_s: float) -> str | None:
        quiet_s, limits = now_s - shard.heard_s, self._limits
        if self._cancelled_s is not None and now_s >= self._cancelled_s:
            return "it did not end when it was cancelled"
        if not shard.beat and quiet_s > limits.pickup_s:
            return f"no worker started it within {limits.pickup_s:g} s"
        if shard.beat and quiet_s > limits.silence_s:
            return f"it gave no sign of life for {limits.silence_s:g} s"
        return None

    def _conclude(self, shard: FleetShard, run: UUID, ending: str) -> None:
        try:
            record = self._hosts.collect(run)
        except InputError as error:
            record, ending = None, str(error)
            self._hosts.reject(run, ending)
        if record is None:
            self._lose(shard, ending)
        elif wrong := self._wrong(shard, record):
            self._lose(shard, wrong)
            self._hosts.reject(run, wrong)
        else:
            shard.record = record
            # A second try must not hide a failure, be it a case's or that of `prepare`.
            if record.stop and not record.failures and record.exit_code != 1:
                self._lose(shard, record.stop.reason)
            else:
                shard.settled = True

    def _wrong(self, shard: FleetShard, record: Record) -> str | None:
        start = record.start
        if not start.shard or start.dry_run:
            return "it did not run as a shard"
        if differs := difference(start, self._expected):
            return differs
        planned, left_out = set(record.planned_ids), start.budget.left_out if start.budget else 0
        is_whole = planned <= shard.cases and len(planned) + left_out >= len(shard.cases)
        if start.shard.number != shard.number or not is_whole:
            return "it ran other cases than it was given"
        return None

    def _lose(self, shard: FleetShard, reason: str) -> None:
        """The host gets no more work in this run."""
        assert shard.host
        if self._cancelled_s is None:
            shard.losses.append(f"on {shard.host}, {reason.rstrip('.')}")
            self._notify(f"Shard {shard.number} was lost {shard.losses[-1]}.")
        del self._cards[shard.host]
        shard.host = shard.run = None
