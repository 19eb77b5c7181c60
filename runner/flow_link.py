"""The runner's side of its one seam with Prefect. Nothing here imports Prefect.

The Prefect flow lives in another process, where it cannot delay a hand-off, and follows the
journal. Over a channel it says when it is running, grants each card's concurrency limit and passes
on a cancellation. `--no-prefect` is the plain `FlowLink`, which grants everything at once.
"""

import asyncio
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from npuflow.devices.card import Card
from npuflow.devices.locks import CardLock
from npuflow.processes.channel import Channel, Message
from npuflow.records.events import Stop
from npuflow.runner.leases import UNKNOWN_LEASE
from npuflow.suites.errors import MachineError

CANCELLED = Stop("cancelled in Prefect", 128 + 15)

_ANSWER_S = 5.0  # a card waits no longer than this for the server; the lock is what excludes


class FlowLink:
    grants_limits = True
    """Whether cards can be taken yet."""

    def begin(self, about: Mapping[str, Any]) -> None:
        """The input is good, so a flow run can be made."""

    async def attach(self, stop: Callable[[Stop], None], notify: Callable[[str], None]) -> None:
        """Return once the first builds may start."""

    def follow(self, results: Path, offset: int) -> None:
        """This run's events start at `offset` in the journal."""

    def acquire(
        self, slot: int, card: Card, size: int, lock: CardLock, then: Callable[[], None]
    ) -> None:
        then()

    def release(self, slot: int, then: Callable[[], None]) -> None:
        then()

    def end(self, exit_code: int, message: str = "") -> None:
        """The reports are written."""


class ChannelFlowLink(FlowLink):
    """If the flow or its server stops answering, the run goes on under the locks alone."""

    def __init__(self, channel: Channel, orphan_stops: bool) -> None:
        """With `orphan_stops` the flow started us, and its death stops the run."""
        self.grants_limits = False
        self.worth_waiting_for = False
        """Whether the flow has a run to finish recording."""
        self._begun = False
        self._channel = channel
        self._orphan_stops = orphan_stops
        self._locks: dict[int, CardLock] = {}
        self._awaited: dict[int, tuple[Callable[[], None], asyncio.TimerHandle]] = {}
        self._asked: dict[int, int] = {}
        self._in_outage = False

    def begin(self, about: Mapping[str, Any]) -> None:
        self._begun = True
        self._channel.send({"type": "begin", **about})

    async def attach(self, stop: Callable[[Stop], None], notify: Callable[[str], None]) -> None:
        self._stop, self._notify = stop, notify
        self._loop = asyncio.get_running_loop()
        self._may_build = asyncio.Event()
        self._loop.add_reader(self._channel.fd, self._receive)
        await self._may_build.wait()

    def follow(self, results: Path, offset: int) -> None:
        self._channel.send({"type": "follow", "results": str(results), "offset": offset})

    def acquire(
        self, slot: int, card: Card, size: int, lock: CardLock, then: Callable[[], None]
    ) -> None:
        self._locks[slot] = lock
        # The note tells the next holder what to give back for us, should we die holding the limit.
        left, lock.note = lock.note, lock.note or UNKNOWN_LEASE
        self._ask(
            {"type": "acquire", "slot": slot, "card": card.key, "size": size, "left": left}, then
        )

    def release(self, slot: int, then: Callable[[], None]) -> None:
        self._ask({"type": "release", "slot": slot}, then)

    def end(self, exit_code: int, message: str = "") -> None:
        # Someone who stops a run does not want to wait for its server to start.
        self.worth_waiting_for = self._begun and (self.grants_limits or exit_code < 2)
        self._channel.send({"type": "end", "exit_code": exit_code, "message": message})

    def _ask(self, request: Message, then: Callable[[], None]) -> None:
        slot = request["slot"]
        self._asked[slot] = self._asked.get(slot, 0) + 1
        self._channel.send(request | {"number": self._asked[slot]})
        self._await(slot, then, 0 if self._in_outage else _ANSWER_S)

    def _await(self, slot: int, then: Callable[[], None], patience_s: float) -> None:
        if earlier := self._awaited.pop(slot, None):
            earlier[1].cancel()
        self._awaited[slot] = (then, self._loop.call_later(patience_s, self._give_up, slot))

    def _give_up(self, slot: int) -> None:
        if not self._in_outage:
            self._notify(
                "The Prefect server does not answer. The run goes on under the card locks."
            )
        self._in_outage = True
        self._go_on(slot)

    def _go_on(self, slot: int) -> None:
        if awaited := self._awaited.pop(slot, None):
            awaited[1].cancel()
            awaited[0]()

    def _receive(self) -> None:
        for message in self._channel.receive():
            match message["type"]:
                case "starting":
                    self._may_build.set()
                case "running":
                    self.grants_limits = True
                    self._may_build.set()
                case "notice":
                    self._notify(message["message"])
                case "failed":
                    self._stop(Stop(message["message"], MachineError.exit_code))
                    self._may_build.set()
                case "cancel":
                    self._stop(CANCELLED)
                case "progress":
                    pass
                case _ if message["number"] == self._asked[message["slot"]]:
                    self._answered(message["slot"], message)
        if self._channel.closed:
            self._lost()

    def _answered(self, slot: int, answer: Message) -> None:
        if answer["type"] == "unreachable":
            self._give_up(slot)
        elif answer["type"] == "full":
            if awaited := self._awaited.get(slot):
                self._await(slot, awaited[0], _ANSWER_S)
        else:
            self._in_outage = False
            # A late release must not wipe the note of whoever holds the lock by now.
            if answer["lease"] or slot in self._awaited:
                self._locks[slot].note = answer["lease"]
            self._go_on(slot)

    def _lost(self) -> None:
        self._loop.remove_reader(self._channel.fd)
        if self._orphan_stops:
            self._stop(Stop("its Prefect flow was killed", 128 + 9))
        elif not self.grants_limits:
            self._stop(Stop("its Prefect flow could not start", MachineError.exit_code))
        else:
            self._notify("The Prefect flow's process has died. The run goes on without it.")
        self._in_outage = True
        self._may_build.set()
        for slot in list(self._awaited):
            self._go_on(slot)
