"""The one queue of ready runs that all cards share, and which slot takes which run."""

from collections import Counter
from collections.abc import Mapping, Set
from heapq import heappop, heappush

from npuflow.scheduling.workload import Pools, Workload

_Entry = tuple[int, int]  # rank, case


class CardQueue:
    """A slot takes runs only while it is open, which in a real run means that its lock is held.

    A group is pinned to the card of its first run. A suspended card takes only second attempts,
    and those only if no other card can. A quarantined card takes nothing, for good.
    """

    def __init__(self, workload: Workload, pools: Pools, pins: Mapping[str, int]) -> None:
        self._groups = workload.groups
        self._slots = pools.slots
        self._cards = range(pools.cards)
        self._free: list[int] = []
        self._open: set[int] = set()
        self._shared: list[_Entry] = []
        self._pinned: list[list[_Entry]] = [[] for _ in self._cards]
        self._again: list[int] = []
        self._avoid: dict[int, Set[int]] = {}
        self._unfinished = Counter(filter(None, workload.groups))
        self._pins = {group: card for group, card in pins.items() if group in self._unfinished}
        self._suspended: set[int] = set()
        self._quarantined: set[int] = set()
        self._waiting = 0

    @property
    def healthy(self) -> list[int]:
        return [card for card in self._cards if card not in self._quarantined]

    def is_quarantined(self, card: int) -> bool:
        return card in self._quarantined

    def is_suspended(self, card: int) -> bool:
        return card in self._suspended

    def open(self, slot: int) -> None:
        self._open.add(slot)
        self._free.append(slot)

    def close(self, slot: int) -> None:
        """Close a slot, which may be running its last run."""
        self._open.discard(slot)
        if slot in self._free:
            self._free.remove(slot)

    def suspend(self, card: int) -> None:
        self._suspended.add(card)

    def resume(self, card: int) -> None:
        self._suspended.discard(card)

    def quarantine(self, card: int) -> None:
        self._quarantined.add(card)
        self._pins = {group: pin for group, pin in self._pins.items() if pin != card}
        self._unpin_ready(card)

    def move_group(self, group: str, card: int) -> None:
        old, self._pins[group] = self._pins.get(group), card
        if old is not None:
            self._unpin_ready(old)

    def has_run_for(self, slot: int) -> bool:
        """Whether the slot, if it were open and free, would take a run now."""
        card = slot // self._slots
        if card in self._quarantined:
            return False
        if self._second_attempt_for(card) is not None:
            return True
        return card not in self._suspended and self._best_heap(card) is not None

    def expect_again(self, case: int, avoid: Set[int]) -> None:
        """The case's next run goes ahead of first attempts, off the `avoid` cards if possible."""
        self._avoid[case] = avoid

    def add(self, case: int, rank: int) -> None:
        self._waiting += 1
        if case in self._avoid:
            self._again.append(case)
        else:
            heappush(self._shared, (rank, case))

    def run_ended(self, slot: int) -> None:
        if slot in self._open:
            self._free.append(slot)

    def case_ended(self, case: int) -> None:
        if group := self._groups[case]:
            self._unfinished[group] -= 1
            if not self._unfinished[group]:
                self._pins.pop(group, None)

    def take(self) -> list[tuple[int, int]]:
        """Hand ready runs to free slots; return (case, slot) pairs."""
        taken: list[tuple[int, int]] = []
        while self._waiting and self._free and (match := self._match()):
            case, slot = match
            self._waiting -= 1
            self._free.remove(slot)
            if group := self._groups[case]:
                self._pins[group] = slot // self._slots
            taken.append(match)
        return taken

    def _match(self) -> tuple[int, int] | None:
        for slot in self._by_preference():
            card = slot // self._slots
            if card in self._quarantined:
                continue
            if self._again and (case := self._second_attempt_for(card)) is not None:
                self._again.remove(case)
                del self._avoid[case]
                return case, slot
            if card not in self._suspended and (heap := self._best_heap(card)):
                return heappop(heap)[1], slot
        return None

    def _by_preference(self) -> list[int]:
        """Free slots: those of cards that no group waits for first, then of the emptiest cards."""
        if len(self._free) == 1 or (not self._pins and self._slots == 1):
            return self._free
        owed: Counter[int] = Counter()
        for group, card in self._pins.items():
            owed[card] += self._unfinished[group]
        free = Counter(slot // self._slots for slot in self._free)
        return sorted(
            self._free, key=lambda slot: (owed[slot // self._slots], -free[slot // self._slots])
        )

    def _best_heap(self, card: int) -> list[_Entry] | None:
        """The heap whose top is the card's best run. Pinned runs leave the shared one lazily."""
        shared, own = self._shared, self._pinned[card]
        while shared and (group := self._groups[shared[0][1]]) and group in self._pins:
            heappush(self._pinned[self._pins[group]], heappop(shared))
        if own and (not shared or own[0] < shared[0]):
            return own
        return shared or None

    def _unpin_ready(self, card: int) -> None:
        while self._pinned[card]:
            heappush(self._shared, self._pinned[card].pop())

    def _second_attempt_for(self, card: int) -> int | None:
        return next((case for case in self._again if card in self._cards_for(case)), None)

    def _cards_for(self, case: int) -> list[int]:
        if (group := self._groups[case]) and group in self._pins:
            return [self._pins[group]]
        allowed = [card for card in self.healthy if card not in self._avoid[case]] or self.healthy
        return [card for card in allowed if card not in self._suspended] or allowed
