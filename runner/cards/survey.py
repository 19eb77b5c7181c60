"""Ask the vendor's tool which of a run's cards are sick, and which are better left alone."""

import asyncio
import time
from collections.abc import Mapping, Sequence

from npuflow.devices.card import CardHealth, CardUsage
from npuflow.devices.discovery import check_health, read_usage
from npuflow.devices.vendor_tool import off_the_loop
from npuflow.runner.cards.slots import Slot

# How much longer than for its health a card waits for its memory to be known: this long, or on a
# slow host, this many times as long as the health query took.
_PATIENCE_S = 1.0
_PATIENCE_IN_QUERIES = 3
_FREEING_S = 3.0  # for the driver to take back the memory of a process that has just ended


class CardSurvey:
    """Cards go by their numbers in the run. A tool that hangs or cannot say convicts no card."""

    def __init__(self, slots: Sequence[Slot], environ: Mapping[str, str]) -> None:
        self.has_tool = any(slot.card.device not in ("host", "other") for slot in slots)
        self._environ = environ
        self.follow(slots)

    def follow(self, slots: Sequence[Slot]) -> None:
        """Start anew, with the slots that the run keeps. Their cards may have new numbers."""
        self.cards = list({slot.card_number: slot.card for slot in slots}.values())
        self.usages: dict[int, CardUsage] = {}
        """What the tool said last."""
        self.idle_usages: dict[int, CardUsage] = {}
        """What it said last of each card while no run was on it."""
        self._slots = slots
        self._healths: dict[int, CardHealth] = {}
        self._measuring: asyncio.Task[None] | None = None

    async def fault_at_start(self, card: int) -> str | None:
        """Why the card is sick, if it is. The tool is asked only once."""
        if self.has_tool and card not in self._healths:
            await self._ask(card)
        return self._sickness(card)

    async def fault_now(self, card: int) -> str | None:
        """The same after a failure, when a stranger may also have filled the card."""
        if not self.has_tool:
            return None
        was_filled = card in self.filled  # then its case could have gone nowhere else
        await self._mark_if_empty(card)
        self._measuring = None  # a query that began during the case would pass over its card
        await self._ask(card)
        if self._sickness(card) or was_filled or card not in self.filled:
            return self._sickness(card)
        await asyncio.sleep(_FREEING_S)
        await asyncio.wait([self.measure()])
        return self.filled.get(card) if card in self.usages else None

    def measure(self) -> asyncio.Task[None]:
        """Read `usages` again. One query answers for all cards, and for all who ask meanwhile."""
        if not self._measuring or self._measuring.done():
            self._measuring = asyncio.create_task(self._read_usages())
        return self._measuring

    @property
    def filled(self) -> dict[int, str]:
        """The cards with less than half as much room as the emptiest one, each with the reason."""
        free = {card: self._free_share(card) for card in self._working}
        emptiest = max(free.values(), default=0)
        return {
            card: f"another program has left only {share:.0%} of its memory"
            for card, share in free.items()
            if share < emptiest / 2
        }

    @property
    def passed_over(self) -> dict[int, str]:
        """The cards that work, but get only the cases that the others cannot take."""
        filled = self.filled
        roomy = [card for card in self._working if card not in filled]
        degraded = {c: self._healths[c].detail for c in roomy if self._state(c) == "degraded"}
        return filled | degraded if len(degraded) < len(roomy) else filled

    async def best_cards(self) -> list[int]:
        await asyncio.gather(*map(self.fault_at_start, range(len(self.cards))))
        passed_over = self.passed_over
        return [card for card in self._working if card not in passed_over]

    @property
    def _working(self) -> list[int]:
        return [card for card in range(len(self.cards)) if self._state(card) != "sick"]

    def _state(self, card: int) -> str:
        return self._healths[card].state if card in self._healths else "unknown"

    def _sickness(self, card: int) -> str | None:
        if self._state(card) != "sick":
            return None
        return f"its health query found a fault: {self._healths[card].detail}"

    def _free_share(self, card: int) -> float:
        usage = self.idle_usages.get(card)
        return usage.free_bytes / usage.total_bytes if usage else 1.0

    async def _mark_if_empty(self, card: int) -> None:
        """Let it count as unused, unless a worker is still there, whose state must not be lost."""
        own = [slot for slot in self._slots if slot.card_number == card]
        commands = (each for slot in self._slots for each in slot.supervisor.running.values())
        inherited = {fd for command in commands for fd in command.fds}
        if all(inherited.isdisjoint(slot.lock.fds) for slot in own):
            await asyncio.gather(*(slot.end_idle_processes() for slot in own))

    async def _ask(self, card: int) -> None:
        measuring, asked_at = self.measure(), time.monotonic()
        self._healths[card] = await off_the_loop(check_health, self.cards[card], self._environ)
        patience_s = max(_PATIENCE_S, _PATIENCE_IN_QUERIES * (time.monotonic() - asked_at))
        has_choice = len(self.cards) > 1
        if has_choice and self._state(card) != "unknown":
            await asyncio.wait([measuring], timeout=patience_s)

    async def _read_usages(self) -> None:
        unused = self._unused()
        by_id = await off_the_loop(read_usage, self.cards, self._environ)
        self.usages = {n: by_id[card.id] for n, card in enumerate(self.cards) if card.id in by_id}
        for card in unused & self._unused() & self.usages.keys():
            self.idle_usages[card] = self.usages[card]

    def _unused(self) -> set[int]:
        """The cards that no run is on. Memory that is taken there belongs to a stranger."""
        in_use = {slot.card_number for slot in self._slots if slot.executors or slot.lock.holders()}
        return set(range(len(self.cards))) - in_use
