"""What runs in each card slot, where another run would fit, and when."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil, inf
from typing import NamedTuple

from npuflow.scheduling.named_locks import Names
from npuflow.scheduling.topology import Cards, boards_under, closest
from npuflow.scheduling.workload import Pools

Slots = tuple[int, ...]

_FULL = 1 + 1e-9  # Ten shares of 0.1 must fit, however they round.


class Demand(NamedTuple):
    """All that decides where a run can start."""

    size: float
    """A number of cards, or a share of one."""
    unshared: bool = False
    """Whether it takes every slot of its cards, where a card has several."""
    pin: Cards = ()
    """The cards that must be among its own."""
    avoid: frozenset[int] | None = None
    """For a second attempt, the cards that it would rather not have."""
    locks: Names = ()
    """Its locks, once it has been found waiting for one."""
    too_small: frozenset[int] = frozenset()
    """The cards that have too little free memory for it."""

    @property
    def is_wide(self) -> bool:
        return self.size > 1 or self.unshared


@dataclass(slots=True, eq=False)
class Allocation:
    """What a run holds. The runs of a sequence hand it on."""

    slots: Slots
    """Ascending."""
    cards: Cards
    size: float
    end_s: float
    """As estimated."""
    lead: int
    """The slot whose worker does the run."""
    is_kept: bool = False
    """Whether a later run of its sequence should get it."""


@dataclass(slots=True)
class Reservation:
    """Slots held back for the first run that does not fit yet."""

    case: int
    promised_s: float
    """When it was first expected to start."""
    ahead: Collection[Allocation]
    """What was running then."""
    wait_s: float = 0.0
    """How much longer it is expected to wait."""
    spare: dict[int, float] = field(default_factory=dict)
    """By reserved slot, the share that will still be free once it has started."""

    def has_time_for(self, run_s: float) -> bool:
        return self.wait_s > 0 and run_s <= self.wait_s + 1e-9


class CardSlots:
    """A run takes one slot on each of its cards. Shares of a card all go into its first slot."""

    def __init__(self, pools: Pools) -> None:
        self.free: list[int] = []
        """The open slots that are empty, the longest idle first."""
        self.shared: set[int] = set()
        """The slots that hold shares."""
        self.open: set[int] = set()
        self.taken: list[list[Allocation]] = [[] for _ in range(pools.cards * pools.slots)]
        self.packs = False
        """Whether runs differ in size, so that small ones must leave room for large ones."""
        self.in_use = pools.cards * pools.slots
        """How many slots take runs: the first of each card, then the second, and so on."""
        self._pools = pools
        self.per_card = pools.slots

    def open_slot(self, slot: int) -> None:
        if slot not in self.open and not self.taken[slot]:
            self.free.append(slot)
        self.open.add(slot)

    def close_slot(self, slot: int) -> None:
        self.open.discard(slot)
        if slot in self.free:
            self.free.remove(slot)

    def allocate(self, slots: Slots, size: float, end_s: float) -> Allocation:
        if size < 1:
            self.shared.add(slots[0])
        cards = slots
        if self.per_card > 1:
            cards = tuple(dict.fromkeys(slot // self.per_card for slot in slots))
        allocation = Allocation(slots, cards, size, end_s, slots[0])
        for slot in slots:
            if not self.taken[slot]:
                self.free.remove(slot)
            self.taken[slot].append(allocation)
        return allocation

    def release(self, allocation: Allocation) -> None:
        for slot in allocation.slots:
            self.taken[slot].remove(allocation)
            if not self.taken[slot]:
                self.shared.discard(slot)
                if slot in self.open:
                    self.free.append(slot)

    def with_room(self, demand: Demand, cards: Collection[int]) -> list[int]:
        """The open slots of `cards` that could take their part of such a run now."""
        per_card, size = self.per_card, demand.size
        if size >= 1:
            free = [slot for slot in self.free if slot // per_card in cards]
            return [slot for slot in free if self.takes(slot, demand)] if per_card > 1 else free
        started = [s for s in sorted(self.shared & self.open) if self._load(s) + size <= _FULL]
        return [s for s in started + self.free if not s % per_card and s // per_card in cards]

    def takes(self, slot: int, demand: Demand) -> bool:
        """Whether such a run may be put in the slot. One that takes whole cards needs them all."""
        card, index = divmod(slot, self.per_card)
        if demand.size < 1:
            return index == 0
        return demand.unshared or index * self._pools.cards + card < self.in_use

    def best(
        self, demand: Demand, slots: Sequence[int], cards: Collection[int], owed: Mapping[int, int]
    ) -> Slots | None:
        """The best of the `slots` with room, if they are enough.

        `cards` are all that the run may use. `owed` counts the runs that only one card can take.
        """
        if not slots:
            return None
        per_card = self.per_card
        if demand.size < 1:
            sign = -1 if self.packs else 1
            return (min(slots, key=lambda s: (owed.get(s // per_card, 0), sign * self._load(s))),)
        if demand.is_wide:
            return self._together(demand, slots, cards)
        if owed:
            least = min(owed.get(slot // per_card, 0) for slot in slots)
            slots = [slot for slot in slots if owed.get(slot // per_card, 0) == least]
        if per_card > 1:
            room = Counter(slot // per_card for slot in self.free)
            most = max(room[slot // per_card] for slot in slots)
            slots = [slot for slot in slots if room[slot // per_card] == most]
        if len(slots) > 1 and self.packs:
            return self._together(demand, slots, cards)
        return (slots[0],)

    def reserve(
        self,
        case: int,
        demand: Demand,
        cards: Collection[int],
        now_s: float,
        earlier: Reservation | None,
    ) -> Reservation | None:
        """The slots in which the run could start soonest. None if too few are open."""
        if earlier is None or earlier.case != case:
            earlier = Reservation(case, inf, {each for taken in self.taken for each in taken})
        per_card, share = self.per_card, min(demand.size, 1)
        room = {
            slot: self._next_room(slot, share, now_s, earlier.ahead)
            for slot in sorted(self.open)
            if slot // per_card in cards and self.takes(slot, demand)
        }
        for start_s in sorted({at_s for at_s, _ in room.values()}):
            soon = [slot for slot, (at_s, _) in room.items() if at_s <= start_s]
            if chosen := self._together(demand, soon, cards):
                # Once the estimates have proved wrong, any of the slots may be the first to free.
                kept = soon if now_s >= earlier.promised_s else chosen
                spare = {slot: room[slot][1] for slot in kept}
                promised_s = min(earlier.promised_s, start_s)
                return Reservation(case, promised_s, earlier.ahead, start_s - now_s, spare)
        return None

    def _next_room(
        self, slot: int, share: float, now_s: float, ahead: Collection[Allocation]
    ) -> tuple[float, float]:
        """When the slot should have room for `share`, and how much would then be left over."""

        def end_s(run: Allocation) -> float:
            # An overdue run may go on for long, and idle cards should not wait for it. But if that
            # held for the runs that fill the wait too, there might be no end of them.
            overdue_s = now_s - run.end_s
            return run.end_s if overdue_s < 0 else now_s + (overdue_s / 2 if run in ahead else 0)

        at_s, spare = now_s, _FULL - share - self._load(slot)
        for run in sorted(self.taken[slot], key=end_s):
            if spare >= 0:
                break
            at_s, spare = end_s(run), spare + min(run.size, 1)
        return at_s, spare

    def _together(
        self, demand: Demand, slots: Collection[int], cards: Collection[int]
    ) -> Slots | None:
        """Those of the `slots` that lie closest. It is worth a wait to keep boards whole."""
        pools, width = self._pools, ceil(demand.size)
        if len(slots) < width:
            return None
        slots_on = self._by_card(demand, slots)
        chosen = closest(pools, tuple(slots_on), width, demand.pin)
        if chosen and pools.boards:
            usable = tuple(card for card in self._by_card(demand, self.open) if card in cards)
            ideal = closest(pools, usable, width, demand.pin) or chosen
            if boards_under(pools, chosen) > boards_under(pools, ideal):
                return None
        return chosen and tuple(slot for card in chosen for slot in slots_on[card])

    def _by_card(self, demand: Demand, slots: Iterable[int]) -> dict[int, list[int]]:
        """The cards on which `slots` are enough for the run, and what it would take of each."""
        each = self.per_card if demand.unshared else 1
        on_card: dict[int, list[int]] = {}
        for slot in sorted(slots):
            on_card.setdefault(slot // self.per_card, []).append(slot)
        return {card: own[:each] for card, own in on_card.items() if len(own) >= each}

    def _load(self, slot: int) -> float:
        return sum([min(run.size, 1) for run in self.taken[slot]])
