"""Wait for cards where there is no dispatcher: to list tests on them, and to debug one case."""

import asyncio
import math
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

from npuflow.devices.card import Card, ascending
from npuflow.devices.locks import CardLock, Ticket
from npuflow.devices.named_locks import HostNames
from npuflow.records.events import SlotState
from npuflow.runner.cards.slots import POLL_S, Slot, card_locks, placement_on
from npuflow.runner.cards.survey import CardSurvey
from npuflow.sources.executor import Executor, Placement
from npuflow.suites.case import Case
from npuflow.suites.messages import Notify

_QUIET_S = 2.0


class WaitNotices:
    """Says who holds what we have waited for a while, and says it once."""

    def __init__(self, notify: Notify) -> None:
        self._notify = notify
        self._told: set[tuple[str, int]] = set()

    def tell(self, waits: Iterable[tuple[str, CardLock]]) -> None:
        waits = list(waits)
        if all(lock.waited_s < _QUIET_S for _, lock in waits):
            return
        news: dict[str, list[str]] = {}
        for what, lock in waits:
            for holder in lock.holders():
                if (what, holder.pid) not in self._told:
                    self._told.add((what, holder.pid))
                    news.setdefault(str(holder), []).append(what)
        for who, things in news.items():
            self._notify(f"Waiting for {', '.join(things)}, held by {who}.")


class ListingLocks:
    """Holds the cards on which tests were listed, until the run takes them over."""

    def __init__(
        self, slots: Sequence[Slot], have_listed: Collection[Executor], survey: CardSurvey
    ) -> None:
        self._slots = list({slot.card_number: slot for slot in reversed(slots)}.values())[::-1]
        self._have_listed = have_listed
        self._survey = survey
        self._is_gathering = False
        self._watcher: asyncio.Task[None] | None = None

    async def lock_cards(
        self, notify: Notify, executor: Executor, width: int, most: int
    ) -> list[Placement]:
        """As `Host.lock_cards` describes."""
        if width > len(self._slots):
            return []
        self._is_gathering = True
        try:
            groups = _groups(await self._gather(width, WaitNotices(notify)), width)[:most]
            chosen = [slot for group in groups for slot in group]
            for slot in chosen:
                slot.executors[executor] = 0
            await asyncio.gather(*(slot.end_idle_processes(but=executor) for slot in chosen))
        finally:
            self._is_gathering = False
            for slot in self._slots:
                if not slot.executors:
                    slot.lock.release()
                slot.lock.withdraw()
        if not self._watcher or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch())
        return [placement_on(group) for group in groups]

    def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()

    async def _candidates(self, width: int) -> list[Slot]:
        """Listing may start the device, which fails on a card that is sick or full.

        This also comes before a listing on every card. Later, a stranger's memory looks like ours.
        """
        if len(self._slots) == 1:
            return self._slots
        best = {self._survey.cards[card] for card in await self._survey.best_cards()}
        return [slot for slot in self._slots if slot.card in best or len(best) < width]

    async def _gather(self, width: int, notices: WaitNotices) -> list[Slot]:
        slots, ticket = await self._candidates(width), Ticket()
        while True:
            held = [s for s in slots if not s.releasing and s.lock.try_acquire(ticket.since_s)]
            if len(held) >= width:
                return held
            for slot in held:
                if slot.lock.is_outranked(ticket.since_s):
                    await _give_up(slot)
            notices.tell((f"card {s.card.id}", s.lock) for s in slots if not s.lock.held)
            await asyncio.sleep(POLL_S)

    async def _watch(self) -> None:
        while any(map(_is_held_for_listing, self._slots)):
            for slot in filter(_is_held_for_listing, self._slots):
                slot.lock.restore()
                is_idle = all(executor in self._have_listed for executor in slot.executors)
                if is_idle and not self._is_gathering and slot.lock.should_yield(idle=True):
                    await _give_up(slot)
            await asyncio.sleep(POLL_S)


@contextmanager
def locked_for(
    case: Case, cards: Sequence[Card], per_card: int, priority: int, notify: Notify
) -> Iterator[tuple[tuple[Card, ...], tuple[int, ...]]]:
    """Block until we hold the names and cards of the case's run stage. Yield its cards, and the
    descriptors that keep them all locked for as long as a process has them."""
    notices, owner = WaitNotices(notify), f"npuflow debug {case.name}"
    with ExitStack() as stack:
        names = stack.enter_context(closing(HostNames(priority, owner)))
        while not names.wait_for([case.locks]):
            notices.tell(names.waits())
            time.sleep(POLL_S)
        # Some cases need a whole card, which is a slot that shares it with no other.
        per_card = 1 if case.needs_whole_cards else per_card
        every_slot = card_locks(cards, per_card, priority, owner)
        for _, lock in every_slot:
            stack.callback(lock.close)
        held = _wait_for_cards(every_slot, min(math.ceil(case.cards), len(cards)), notices)
        yield ascending(held), (*names.fds, *(fd for lock in held.values() for fd in lock.fds))


def _wait_for_cards(
    locks: Sequence[tuple[Card, CardLock]], width: int, notices: WaitNotices
) -> dict[Card, CardLock]:
    ticket, held = Ticket(), dict[Card, CardLock]()
    while True:
        for card, lock in locks:
            if len(held) < width and card not in held and lock.try_acquire(ticket.since_s):
                held[card] = lock
            elif len(held) == width or card in held:
                lock.withdraw()
        if len(held) == width:
            break
        for card in [card for card, lock in held.items() if lock.is_outranked(ticket.since_s)]:
            held.pop(card).release()
        notices.tell((f"card {card.id}", lock) for card, lock in locks if card not in held)
        time.sleep(POLL_S)
    for _, lock in locks:
        lock.withdraw()
    return held


def _groups(held: Sequence[Slot], width: int) -> list[Sequence[Slot]]:
    """Aligned neighbours if there are any, since the run will prefer those too."""
    blocks: dict[int, list[Slot]] = {}
    for slot in held:
        blocks.setdefault(slot.card_number // width, []).append(slot)
    return [block for block in blocks.values() if len(block) == width] or [held[:width]]


def _is_held_for_listing(slot: Slot) -> bool:
    return slot.lock.held and slot.state is SlotState.FREE and not slot.wedged


async def _give_up(slot: Slot) -> None:
    slot.releasing = True
    await slot.end_idle_processes()
    slot.lock.release()
    slot.releasing = False
