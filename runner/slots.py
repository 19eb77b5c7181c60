"""Take card slots when there is a run for them, keep them between runs, and give them up."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from npuflow.devices.card import Card, card_env
from npuflow.devices.locks import CardLock
from npuflow.processes.commands import Supervisor
from npuflow.records.events import SlotState
from npuflow.runner.flow_link import FlowLink
from npuflow.scheduling.card_queue import CardQueue
from npuflow.sources.executor import Placement
from npuflow.suites.messages import Notify

POLL_S = 0.02  # for locks that others hold or want; our own hand-offs never wait for it
LINGER_S = 2.0  # an idle slot that nobody asks for is kept this long, as its next run may be near


@dataclass(slots=True, eq=False)
class Slot:
    number: int
    """Among the slots of all cards."""
    card_number: int
    card: Card
    lock: CardLock
    supervisor: Supervisor
    state: SlotState = SlotState.FREE
    shown: SlotState = SlotState.FREE
    is_open: bool = False
    busy: bool = False
    releasing: bool = False
    wedged: bool = False
    """A process that cannot be killed keeps the lock, so we must not unlock it."""
    idle_since: float = 0.0


def make_slots(
    cards: Sequence[Card],
    per_card: int,
    priority: int,
    owner: str,
    environ: Mapping[str, str],
    held_fds: Sequence[int],
) -> list[Slot]:
    slots: list[Slot] = []
    for card_number, card in enumerate(cards):
        for index in range(per_card):
            lock = CardLock(card.key, index, per_card, priority, owner)
            supervisor = Supervisor(
                environ, exclusive=True, held_fds=held_fds, inherited_fds=lock.fds
            )
            slots.append(Slot(len(slots), card_number, card, lock, supervisor))
    return slots


def placement_on(slots: Sequence[Slot]) -> Placement:
    cards = tuple(slot.card for slot in slots)
    return Placement(slots[0].supervisor, cards, tuple(s.number for s in slots), card_env(cards))


async def lock_cards(
    slots: Sequence[Slot], notify: Notify, width: int, most: int
) -> list[Placement]:
    """Lock cards for a source to list its tests on, as `Host.lock_cards` describes."""
    firsts = list({slot.card_number: slot for slot in reversed(slots)}.values())[::-1]
    groups = [firsts[start : start + width] for start in range(0, len(firsts) - width + 1, width)]
    taken: list[Placement] = []
    told = False
    while groups and not taken:
        for group in groups:
            new = [slot for slot in group if not slot.lock.held]
            if len(taken) < most and all(slot.lock.try_acquire() for slot in new):
                taken.append(placement_on(group))
            else:
                for slot in new:
                    slot.lock.release()
        if not taken:
            if not told:
                notify("Waiting for a free card, on which to list the tests.")
            told = True
            await asyncio.sleep(POLL_S)
    for slot in firsts:
        slot.lock.withdraw()
    return taken


class SlotKeeper:
    """A slot is open in the dispatcher exactly while we hold its lock and its Prefect limit."""

    def __init__(
        self,
        slots: Sequence[Slot],
        queue: CardQueue,
        flow: FlowLink,
        show: Callable[[Slot, SlotState], None],
        wake: Callable[[], None],
        leave: Callable[[Slot], Coroutine[None, None, None]],
    ) -> None:
        """`leave` ends the idle processes that have seen a slot's card."""
        self._leave = leave
        self._leaving: set[asyncio.Task[None]] = set()
        self.slots = slots
        self.unchecked: set[int] = set()
        """Cards whose first health query is still out."""
        self._queue = queue
        self._flow = flow
        self._show = show
        self._wake = wake
        self._per_card = len(slots) // len({slot.card_number for slot in slots}) if slots else 1
        self._errands: dict[int, Callable[[Slot], None]] = {}
        self._warmed_up = False

    def borrow(self, card_number: int, errand: Callable[[Slot], None]) -> None:
        """Lend the card's next free slot to `errand`, which ends with `vacate`."""
        self._errands[card_number] = errand

    def vacate(self, slot: Slot) -> None:
        """The gap after a run: the moment at which another flow can get the card."""
        slot.busy, slot.idle_since = False, time.monotonic()
        if slot.wedged or slot.lock.should_yield(idle=False):
            self._release(slot)

    def has_work(self) -> bool:
        """Whether a run or an errand is under way, or waits for a slot."""
        return any(slot.busy or self._wanted(slot) for slot in self.slots)

    def tend(self) -> None:
        """Bring the slots in line with what the dispatcher wants of them."""
        for slot in self.slots:
            may_take = slot.state is SlotState.FREE and self._flow.grants_limits
            if may_take and (self._wanted(slot) or not self._warmed_up):
                self._try(slot)
            if slot.state is SlotState.HELD and not slot.busy and not slot.releasing:
                self._offer(slot)
            self._show_state(slot)
        self._warmed_up = self._flow.grants_limits

    def poll(self) -> None:
        for slot in self.slots:
            if slot.state is SlotState.QUEUED:
                self._try(slot)
            elif slot.state is SlotState.HELD and not slot.busy and not slot.releasing:
                lingered = time.monotonic() - slot.idle_since > LINGER_S
                if not self._wanted(slot) and (lingered or slot.lock.should_yield(idle=True)):
                    self._release(slot)

    async def release_all(self) -> None:
        self._errands.clear()
        for slot in self.slots:
            if slot.state is SlotState.QUEUED:
                slot.lock.withdraw()
                slot.state = SlotState.FREE
            elif slot.state is not SlotState.FREE and not slot.releasing:
                self._release(slot)
        while any(slot.releasing for slot in self.slots):
            await asyncio.sleep(POLL_S / 10)

    def _wanted(self, slot: Slot) -> bool:
        if self._queue.is_quarantined(slot.card_number):
            return False
        return slot.card_number in self._errands or self._queue.has_run_for(slot.number)

    def _try(self, slot: Slot) -> None:
        wanted = self._wanted(slot)
        if (wanted or not self._warmed_up) and slot.lock.try_acquire():
            slot.state = SlotState.STARTING
            granted = partial(self._granted, slot)
            self._flow.acquire(slot.number, slot.card, self._per_card, slot.lock, granted)
        elif wanted:
            slot.state = SlotState.QUEUED
        else:
            slot.lock.withdraw()
            slot.state = SlotState.FREE

    def _granted(self, slot: Slot) -> None:
        slot.state, slot.idle_since = SlotState.HELD, time.monotonic()
        self._wake()

    def _offer(self, slot: Slot) -> None:
        if self._queue.is_quarantined(slot.card_number):
            self._release(slot)
        elif errand := self._errands.pop(slot.card_number, None):
            self._close(slot)
            slot.busy = True
            errand(slot)
        elif not slot.is_open and slot.card_number not in self.unchecked:
            slot.is_open = True
            self._queue.open(slot.number)
            self._wake()

    def _close(self, slot: Slot) -> None:
        slot.is_open = False
        self._queue.close(slot.number)

    def _release(self, slot: Slot) -> None:
        # The limit goes first, so that the lock's next holder finds it free.
        self._close(slot)
        slot.releasing = True
        task = asyncio.create_task(self._give_up(slot))
        self._leaving.add(task)
        task.add_done_callback(self._leaving.discard)
        task.add_done_callback(lambda done: done.cancelled() or done.result())

    async def _give_up(self, slot: Slot) -> None:
        await self._leave(slot)
        self._flow.release(slot.number, partial(self._unlock, slot))

    def _unlock(self, slot: Slot) -> None:
        if not slot.wedged:
            slot.lock.release()
        slot.state, slot.releasing = SlotState.FREE, False
        self._wake()

    def _show_state(self, slot: Slot) -> None:
        state = slot.state
        if self._queue.is_quarantined(slot.card_number):
            state = SlotState.QUARANTINED
        elif self._queue.is_suspended(slot.card_number):
            state = SlotState.SUSPENDED
        elif not self._flow.grants_limits:
            state = SlotState.STARTING
        elif state is SlotState.HELD and not slot.is_open:
            state = (
                SlotState.QUEUED if slot.releasing and self._wanted(slot) else SlotState.STARTING
            )
        if state is not slot.shown:
            slot.shown = state
            self._show(slot, state)
