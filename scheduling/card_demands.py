"""What each run asks of the cards at this moment."""

from collections import Counter
from collections.abc import Callable, Mapping, Set
from functools import cache
from itertools import compress, count
from math import ceil, inf

from npuflow.scheduling.card_memory import CardMemory
from npuflow.scheduling.card_slots import Allocation, CardSlots, Demand
from npuflow.scheduling.named_locks import NamedLocks, Names
from npuflow.scheduling.sequences import Sequences
from npuflow.scheduling.topology import Cards
from npuflow.scheduling.workload import NO_SLOT, Workload

interned = cache(Demand)


class CardDemands:
    """A group is pinned to the cards of its first run."""

    def __init__(
        self,
        workload: Workload,
        pins: Mapping[str, int],
        slots: CardSlots,
        memory: CardMemory,
        locks: NamedLocks,
        sequences: Sequences,
        is_usable: Callable[[Allocation], bool],
    ) -> None:
        self._slots = slots
        self._memory = memory
        self._locks = locks
        self._sequences = sequences
        self._is_usable = is_usable
        self.avoid: dict[int, frozenset[int]] = {}
        self._cleared_for: set[int] = set()
        """The cases that failed until they had an empty card."""
        self._unfinished: Counter[str] = Counter()
        self._special: set[int] = set()
        """The cases whose demand can be more than their size, besides those of sequences."""
        self.extend(workload, 0)
        self.pins: dict[str, Cards] = {g: (c,) for g, c in pins.items() if g in self._unfinished}

    def extend(self, workload: Workload, first: int) -> None:
        self.workload = workload
        self._unfinished.update(filter(None, workload.groups[first:]))
        self._special.update(workload.locks, compress(count(), workload.groups))
        self.review()

    def resized(self, workload: Workload, case: int) -> None:
        self.workload = workload
        self._special.add(case)
        self._slots.packs = True

    def run_started(self, case: int, cards: Cards) -> None:
        self.avoid.pop(case, None)
        if group := self.workload.groups[case]:
            self.pins[group] = tuple(dict.fromkeys(self.pins.get(group, ()) + cards))

    def clear_cards_for(self, case: int) -> None:
        """From now on its runs take every slot of the emptiest cards."""
        self._cleared_for.add(case)
        self.unshared.add(case)
        self._special.add(case)
        self._slots.packs = True

    def review(self) -> None:
        """Work out again which runs need whole cards, or cards with more free memory."""
        self.unshared = set(self._cleared_for)
        if self._slots.per_card > 1:
            self.unshared.update(self.workload.unshared, self._memory.too_large())
            shares = [case for case in self.unshared if self.workload.cards[case] < 1]
            self.unshared.difference_update(shares)
        self._slots.packs |= self.workload.has_mixed_sizes or bool(self.unshared)
        self._special.update(self.unshared)
        self._cards_differ = bool(self._memory.free_bytes and self._memory.cards_too_small(inf))
        if self._cards_differ:
            self._special.update(self.workload.device_bytes)

    def member_ended(self, group: str) -> None:
        self._unfinished[group] -= 1
        if not self._unfinished[group]:
            self.pins.pop(group, None)

    def expect_again(self, case: int, avoid: Set[int]) -> None:
        """The case's next run goes ahead of first attempts, off the `avoid` cards if possible."""
        self.avoid[case] = frozenset(avoid)
        self._special.add(case)

    def is_special(self, case: int) -> bool:
        return case in self._special or case in self.workload.sequences

    def of(self, case: int, waited_for: Names = ()) -> Demand:
        workload = self.workload
        size, group = workload.cards[case], workload.groups[case]
        pin: Cards = ()
        if group and group in self.pins:
            pin = self.pins[group][: ceil(size)]
        elif (piece := self._sequences.fronts.get(case)) and not piece.splittable:
            home = piece.homes.get(size)
            pin = home.cards if home and self._is_usable(home) else ()
        names = workload.locks.get(case, ())
        if names and not waited_for and not self._locks.block(names):
            names = ()
        too_small = frozenset[int]()
        if self._cards_differ:
            need = inf if case in self._cleared_for else workload.device_bytes.get(case, 0)
            too_small = self._memory.cards_too_small(need) if need else too_small
        return interned(size, case in self.unshared, pin, self.avoid.get(case), names, too_small)

    def home_of(self, case: int) -> int:
        """The slot whose worker has the fixtures of the case's sequence."""
        piece = self._sequences.fronts.get(case)
        home = piece and piece.homes.get(self.workload.cards[case])
        return home.lead if home else NO_SLOT

    def owed(self) -> dict[int, int]:
        """By card, how many runs of groups can go nowhere else."""
        owed: dict[int, int] = {}
        for group, pin in self.pins.items():
            owed[pin[0]] = owed.get(pin[0], 0) + self._unfinished[group]
        return owed
