"""Take card slots when there is a run for them, keep them between runs, and give them up."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from functools import partial

from npuflow.devices.locks import CardLock, Ticket
from npuflow.records.events import SlotState
from npuflow.runner.cards.slots import Slot
from npuflow.runner.flow.link import FlowLink
from npuflow.scheduling.card_queue import CardQueue
from npuflow.suites.messages import Notify

LINGER_S = 2.0  # an idle slot that nobody asks for is kept this long, as its next run may be near
_SEQUENCE_TURNS = 4  # a sequence that loses its card must set up its fixtures again
_TOGETHER_S = 1.0  # for the other cards of a wide run to come up, before narrow runs take the first


class SlotKeeper:
    """A slot is open in the dispatcher only while we hold its lock and its Prefect limit."""

    def __init__(
        self,
        slots: Sequence[Slot],
        per_card: int,
        queue: CardQueue,
        flow: FlowLink,
        *,
        probe: Callable[[Slot], Coroutine[None, None, None]],
        show: Callable[[Slot, SlotState], None],
        wake: Callable[[], None],
        spawn: Callable[[Coroutine[None, None, None]], asyncio.Task[None]],
    ) -> None:
        """`wake` has `tend` called soon. `spawn` runs work in the background, and then wakes."""
        self.slots = slots
        self.unchecked: set[int] = set()
        """Cards whose first health query is still out."""
        self.probing: set[int] = set()
        self.paused = False
        self._cards = [slots[start : start + per_card] for start in range(0, len(slots), per_card)]
        self._queue = queue
        self._flow = flow
        self._probe = probe
        self._show = show
        self._wake = wake
        self._spawn = spawn
        self._to_probe: set[int] = set()
        self._releases: dict[Slot, asyncio.Task[None]] = {}
        self._warmed_up = False
        self._ticket: Ticket | None = None
        """From when we lack cards for a wide run, until it starts."""
        self._ticket_width = 0

    def request_probe(self, card_number: int) -> None:
        """Probe the card once it has no run of ours."""
        self._to_probe.add(card_number)
        for slot in self._cards[card_number]:
            self._close(slot)

    def pass_over(self, cards: Mapping[int, str], notify: Notify) -> None:
        """From now on, these take only the runs that the others cannot. Each has its reason."""
        for number in cards.keys() - self._queue.standing.passed_over:
            if number in self._queue.standing.healthy:
                notify(f"Card {self._cards[number][0].card.id} is passed over: {cards[number]}.")
        self._queue.standing.passed_over = cards.keys()

    def occupy(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            slot.runs += 1
        if self._ticket and len(slots) >= max(2, self._ticket_width):
            self._ticket = None

    def vacate(self, slots: Sequence[Slot]) -> None:
        """The gap after a run: the moment at which another flow can get its cards."""
        now_s = time.monotonic()
        for slot in slots:
            slot.runs -= 1
            slot.idle_since_s = now_s
        for slot in slots:
            if slot.wedged or self._is_due_to_a_rival(slot):
                self._drain(slot)

    def has_work(self) -> bool:
        """Whether a run or a probe is under way, or waits for a slot."""
        return any(slot.runs or self._wanted(slot) for slot in self.slots)

    def waits(self) -> Iterator[tuple[str, CardLock]]:
        """What we wait for, in words, each with its lock."""
        return ((f"card {s.card.id}", s.lock) for s in self.slots if s.state is SlotState.QUEUED)

    def tend(self) -> None:
        """Bring the slots in line with what the dispatcher wants of them."""
        if self._ticket or not all(slot.is_open for slot in self.slots):
            self._review_ticket()
        for slot in self.slots:
            if slot.state is SlotState.FREE and not slot.releasing:
                self._try(slot)
        self._warmed_up = True
        for slot in self.slots:
            if slot.state in (SlotState.STARTING, SlotState.HELD) and not slot.releasing:
                self._offer(slot)
            self._show_state(slot)

    def poll(self) -> None:
        for slot in self.slots:
            slot.lock.restore()
            if slot.state is SlotState.QUEUED:
                self._try(slot)
            elif slot.state is SlotState.HELD and not slot.runs and self._is_spare(slot):
                self._drain(slot)

    async def release_all(self) -> None:
        for slot in self.slots:
            slot.lock.withdraw()
            if slot.state in (SlotState.STARTING, SlotState.HELD):
                self._release(slot)
        await asyncio.gather(*self._releases.values())

    def _wanted(self, slot: Slot, alone: bool = False) -> bool:
        if self.paused or self._queue.standing.is_quarantined(slot.card_number):
            return False
        return slot.card_number in self._to_probe or self._queue.has_run_for(slot.number, alone)

    def _cards_gathered(self) -> int:
        return sum(
            all(slot.lock.held and not slot.draining for slot in card) and self._wanted(card[0])
            for card in self._cards
        )

    def _review_ticket(self) -> None:
        self._ticket_width = 0 if self.paused else self._queue.gathering
        if not self._ticket_width:
            self._ticket = None
        elif not self._ticket and self._cards_gathered() < self._ticket_width:
            self._ticket = Ticket()

    def _is_due_to_a_rival(self, slot: Slot) -> bool:
        if self._ticket:
            return slot.lock.is_outranked(self._ticket.since_s)
        turns = _SEQUENCE_TURNS if self._queue.in_sequence(slot.number) else 1
        return slot.lock.should_yield(idle=False, turns=turns)

    def _is_spare(self, slot: Slot) -> bool:
        """Whether to give up a slot that is idle."""
        if not self._wanted(slot):
            lingered = time.monotonic() - slot.idle_since_s > LINGER_S
            return lingered or slot.lock.should_yield(idle=True)
        if self._wanted(slot, alone=True):
            return False
        if not self._ticket and slot.lock.should_yield(idle=True):
            return self._cards_gathered() > self._queue.gathering or self._is_due_to_a_rival(slot)
        return self._is_due_to_a_rival(slot)

    def _try(self, slot: Slot) -> None:
        # At the start every free slot is taken, so that its limit is held by the first run.
        wanted = self._wanted(slot)
        since_s = self._ticket.since_s if self._ticket else None
        if (wanted or not (self._warmed_up or self.paused)) and slot.lock.try_acquire(since_s):
            slot.state, size = SlotState.STARTING, len(self._cards[0])
            granted = partial(self._granted, slot)
            self._flow.acquire(slot.number, slot.card, size, slot.lock, granted)
        elif wanted:
            slot.state = SlotState.QUEUED
        else:
            slot.lock.withdraw()
            slot.state = SlotState.FREE

    def _granted(self, slot: Slot) -> None:
        if slot.state is SlotState.STARTING and not slot.releasing:
            slot.state, slot.idle_since_s = SlotState.HELD, time.monotonic()
            self._wake()

    def _offer(self, slot: Slot) -> None:
        card = slot.card_number
        is_closed = slot.number in self._flow.closed_slots
        if slot.draining or self.paused or is_closed or self._queue.standing.is_quarantined(card):
            self._drain(slot)
        elif slot.is_open or slot.state is SlotState.STARTING or card in self.probing:
            pass
        elif card in self._to_probe:
            if not any(each.runs for each in self._cards[card]):
                self._to_probe.remove(card)
                self.probing.add(card)
                self.occupy([slot])
                self._spawn(self._probe_alone(slot))
        elif card not in self.unchecked and not self._awaits_others(slot):
            slot.is_open = True
            self._queue.open(slot.number)
            self._wake()

    def _awaits_others(self, slot: Slot) -> bool:
        if not self._ticket_width or time.monotonic() - slot.idle_since_s > _TOGETHER_S:
            return False
        return bool(self.unchecked) or any(s.state is SlotState.STARTING for s in self.slots)

    async def _probe_alone(self, slot: Slot) -> None:
        await self._probe(slot)
        self.probing.remove(slot.card_number)
        self.vacate([slot])

    def _close(self, slot: Slot) -> None:
        if slot.is_open:
            slot.is_open = False
            self._queue.close(slot.number)

    def _drain(self, slot: Slot) -> None:
        """A slot that an executor keeps stays ours, unless two runs would wait for each other."""
        is_outranked = self._ticket and slot.lock.is_outranked(self._ticket.since_s)
        is_kept = slot.is_kept and not is_outranked
        slot.draining = (
            not is_kept or slot.wedged or self._queue.standing.is_quarantined(slot.card_number)
        )
        if slot.draining:
            self._close(slot)
        if not (slot.runs or is_kept):
            self._release(slot)

    def _release(self, slot: Slot) -> None:
        if not slot.releasing:
            slot.releasing = True
            self._releases[slot] = self._spawn(self._give_up(slot))

    async def _give_up(self, slot: Slot) -> None:
        await slot.end_idle_processes()
        # The limit goes first, so that the lock's next holder finds it free.
        returned = asyncio.Event()
        self._flow.release(slot.number, returned.set)
        await returned.wait()
        if not slot.wedged:
            slot.lock.release()
        slot.state, slot.draining, slot.releasing = SlotState.FREE, False, False

    def _show_state(self, slot: Slot) -> None:
        state = slot.state
        if self._queue.standing.is_quarantined(slot.card_number):
            state = SlotState.QUARANTINED
        elif self._queue.standing.is_suspended(slot.card_number):
            state = SlotState.SUSPENDED
        elif slot.releasing:
            state = SlotState.QUEUED if self._wanted(slot) else SlotState.FREE
        elif state is SlotState.HELD and not slot.is_open and not slot.runs:
            state = SlotState.STARTING
        if state is not slot.shown:
            slot.shown = state
            self._show(slot, state)
