"""The runner's side of its one seam with Prefect. Nothing here imports Prefect.

The Prefect flow lives in another process, where it cannot delay a hand-off, and follows the
journal. Over a channel it grants each card's concurrency limit, and passes on Pause and Cancel.
Under `--no-prefect` there is no channel, and everything is granted at once.
"""

import asyncio
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

from npuflow.devices.card import Card
from npuflow.devices.locks import CardLock
from npuflow.processes.channel import Channel
from npuflow.records.events import Stop
from npuflow.records.record import Record
from npuflow.runner.flow.messages import (
    UNKNOWN_LEASE,
    Acquire,
    Begin,
    LimitAnswer,
    LimitState,
    Refused,
    Release,
    Say,
    Signal,
    ToFlow,
    ToRunner,
)
from npuflow.runner.flow.outline import CANCELLED, end_message, follow_message
from npuflow.suites.errors import MachineError
from npuflow.suites.messages import Notify

FlowChannel = Channel[ToFlow, ToRunner]
_Action = Callable[[], None]

_ANSWER_S = 5.0  # a card waits no longer for a silent server; the lock is what excludes
_REFUSALS = {
    "full": "Waiting for the Prefect limit {}, which is full.",
    "closed": "The Prefect limit {} is 0, so its card is out of use until someone raises it.",
}


class FlowLink:
    """If the flow or its server stops answering, the run goes on under the locks alone."""

    def __init__(self, channel: FlowChannel | None = None) -> None:
        self._waits = channel is not None
        """Whether builds wait until the server is known to be up, and runs for their limit."""
        self.begun: Begin | None = None
        self.is_attached = False
        self.channel = channel
        self._is_ready = False
        self._held: dict[int, tuple[Card, int]] = {}
        self._locks: dict[int, CardLock] = {}
        self._awaited: dict[int, tuple[_Action, asyncio.TimerHandle]] = {}
        self._asked: dict[int, int] = {}
        self._refused: dict[str, LimitState] = {}
        self._were_closed: set[int] = set()
        """Even a run that does not wait for Prefect asks before it uses these again."""
        self.closed_slots: set[int] = set()
        """Those that we hold, though their limit has been set to 0. Release them."""
        self._in_outage = False

    def begin(self, about: Mapping[str, Any]) -> None:
        """The input is good, so a flow run can be made. `about` has the `suite` and its `path`."""
        self.begun = Begin(os.urandom(12).hex(), about["suite"], about["path"], time.time())
        self._send(self.begun)

    async def attach(
        self,
        stop: Callable[[Stop], None],
        notify: Notify,
        pause: _Action = lambda: None,
        resume: _Action = lambda: None,
    ) -> None:
        """Return once the first builds may start."""
        self._stop, self._notify, self._pause, self._resume = stop, notify, pause, resume
        self._loop = asyncio.get_running_loop()
        self._may_build = asyncio.Event()
        self.is_attached = True
        if self.channel:
            self._loop.add_reader(self.channel.fd, self._receive, self.channel)
            if self.channel.has_early:
                self._receive(self.channel)
        if self._waits:
            await self._may_build.wait()

    def follow(self, record: Record) -> None:
        """The journal holds all of this record, and no stage of this run has started."""
        if self.channel:
            self._send(follow_message(record))

    def acquire(self, slot: int, card: Card, size: int, lock: CardLock, then: _Action) -> None:
        self._held[slot], self._locks[slot] = (card, size), lock
        if self._is_ready:
            self._ask_for(slot)
        self._await(slot, then, self._waits or slot in self._were_closed)

    def release(self, slot: int, then: _Action) -> None:
        self.closed_slots.discard(slot)
        self._held.pop(slot, None)
        if self._is_ready:
            self._send(Release(slot, self._next_number(slot)))
        self._await(slot, then, self._waits)

    def end(self, exit_code: int, message: str = "", record: Record | None = None) -> None:
        """The reports are written, or `message` says why there are none."""
        if self.channel:
            self._send(end_message(exit_code, message, record))

    def _send(self, message: ToFlow) -> None:
        if self.channel:
            self.channel.send(message)

    def _ask_for(self, slot: int) -> None:
        (card, size), lock = self._held[slot], self._locks[slot]
        # The note tells the next holder what to give back for us, should we die holding the limit.
        left, lock.note = lock.note, lock.note or UNKNOWN_LEASE
        self._send(Acquire(slot, self._next_number(slot), card.key, size, left))

    def _next_number(self, slot: int) -> int:
        self._asked[slot] = self._asked.get(slot, 0) + 1
        return self._asked[slot]

    def _await(self, slot: int, then: _Action, waits: bool = True) -> None:
        if earlier := self._awaited.pop(slot, None):
            earlier[1].cancel()
        if waits and not self._in_outage:
            self._awaited[slot] = (then, self._loop.call_later(_ANSWER_S, self._give_up, slot))
        else:
            then()

    def _give_up(self, slot: int) -> None:
        if self._waits and not self._in_outage:
            self._notify(
                "The Prefect server does not answer. The run goes on under the card locks."
            )
        self._in_outage = True
        self._go_on(slot)

    def _go_on(self, slot: int) -> None:
        if awaited := self._awaited.pop(slot, None):
            awaited[1].cancel()
            awaited[0]()

    def _receive(self, channel: FlowChannel) -> None:
        for message in channel.receive():
            match message:
                case Signal.READY:
                    self._is_ready = True
                    self._may_build.set()
                    for slot in self._held:
                        self._ask_for(slot)
                case Signal.PAUSE:
                    self._pause()
                case Signal.RESUME:
                    self._resume()
                case Signal.CANCEL:
                    self._stop(CANCELLED)
                case Say():
                    self._notify(message.message)
                case Refused():
                    self._stop(Stop(message.message, MachineError.exit_code))
                case LimitAnswer() if message.number == self._asked[message.slot]:
                    self._answered(message)
        if channel.closed:
            self._loop.remove_reader(channel.fd)
            self._lost()
            self._is_ready, self._in_outage = False, True
            self._may_build.set()
            self._resume()  # nobody is left to pass on Resume
            for slot in list(self._awaited):
                self._go_on(slot)

    def _answered(self, answer: LimitAnswer) -> None:
        slot = answer.slot
        if answer.state == "unreachable":
            self._give_up(slot)
        elif answer.state in _REFUSALS:
            self._in_outage = False
            is_heeded = answer.state == "closed" or slot in self._awaited
            if is_heeded and self._refused.get(answer.limit) != answer.state:
                self._notify(_REFUSALS[answer.state].format(answer.limit))
                self._refused[answer.limit] = answer.state
            if answer.state == "closed" and slot not in self._awaited:
                self.closed_slots.add(slot)
                self._were_closed.add(slot)
        else:
            self._in_outage = False
            if answer.state == "held":
                self._refused.pop(answer.limit, None)
            # A late release must not wipe the note of whoever holds the lock by now.
            if answer.lease or slot in self._awaited:
                self._locks[slot].note = answer.lease
            self._go_on(slot)
        # The server answers one slot at a time, so each answer restarts the wait of the others.
        if not self._in_outage:
            for other, (then, _) in list(self._awaited.items()):
                self._await(other, then)

    def _lost(self) -> None:
        """The flow's process has gone."""
        if self._is_ready:
            self._notify("The Prefect flow's process has died. The run goes on without it.")
        else:
            self._stop(Stop("its Prefect flow could not start", MachineError.exit_code))
