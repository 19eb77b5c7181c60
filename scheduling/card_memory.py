"""Device memory as a resource: which runs may be on one card at the same time."""

from collections.abc import Callable, Iterable, Set
from itertools import cycle, islice

from npuflow.scheduling.workload import Pools, Workload

CONTEXT_BYTES = 512 * 2**20
"""About what a process takes of a card as soon as it starts the device. An idle worker keeps it."""

_LEAST = 1e-6  # of a card's room, so that a run which takes all of it has no neighbour
_FULL = 1 + 1e-9


class CardMemory:
    """A run that has its slot starts once it fits beside the others on its cards.

    Later runs may pass the first one that waits, as long as they leave room for it.
    """

    def __init__(self, workload: Workload, pools: Pools) -> None:
        self.workload = workload
        self.free_bytes = list(islice(cycle(pools.card_free_bytes or [0]), pools.cards))
        """What each card has without any process of ours. 0 is unknown, and limits nothing."""
        self.workers = pools.slots
        """How many processes of ours may have started each card."""
        self.alone = set(workload.alone)
        """The cases that no run may be beside. Idle workers stay."""
        self.guess: Callable[[int], int] = lambda _: 0
        """The need of a case that has no estimate. With 0, it gets an equal part of the card."""
        self._running: list[dict[int, float]] = [{} for _ in range(pools.cards)]
        self._waiting: list[dict[int, Set[int]]] = [{} for _ in range(pools.cards)]
        """In order of arrival, each with the runs that were on the card then."""

    @property
    def most_workers(self) -> int | None:
        """On one card. They must leave half of it to the tests."""
        most_bytes = max(self.free_bytes, default=0)
        return max(1, most_bytes // 2 // CONTEXT_BYTES) if most_bytes else None

    def room_bytes(self, card: int) -> int:
        """What the runs on a card have between them."""
        return max(1, self.free_bytes[card] - self.workers * CONTEXT_BYTES)

    def too_large(self) -> set[int]:
        """The cases that fit on no card while the other workers are on it."""
        known = [card for card, free in enumerate(self.free_bytes) if free]
        if not known:
            return set()
        room = max(map(self.room_bytes, known))
        return {case for case, need in self.workload.device_bytes.items() if need > room}

    def cards_too_small(self, need_bytes: float) -> frozenset[int]:
        """Those that a stranger has left too little of. The emptiest cards never are."""
        enough = min(need_bytes + self.workers * CONTEXT_BYTES, max(self.free_bytes))
        sizes = enumerate(self.free_bytes)
        return frozenset(card for card, free in sizes if 0 < free < enough - CONTEXT_BYTES)

    def admits(self, case: int, cards: Iterable[int]) -> bool:
        """If not, the run keeps its place in line until it starts or is withdrawn."""
        if all(self._fits(case, card) for card in cards):
            return True
        for card in cards:
            self._waiting[card].setdefault(case, set(self._running[card]))
        return False

    def withdraw(self, case: int, cards: Iterable[int]) -> None:
        for card in cards:
            self._waiting[card].pop(case, None)

    def run_started(self, case: int, cards: Iterable[int]) -> None:
        for card in cards:
            self._waiting[card].pop(case, None)
            self._running[card][case] = self._part(case, card)

    def run_ended(self, case: int, cards: Iterable[int]) -> None:
        for card in cards:
            self._running[card].pop(case, None)

    def _fits(self, case: int, card: int) -> bool:
        running, part = self._running[card], self._part(case, card)
        if sum(running.values()) + part > _FULL:
            return False
        first, ahead = next(iter(self._waiting[card].items()), (case, ()))
        if first == case:
            return True
        behind = sum(taken for other, taken in running.items() if other not in ahead)
        return behind + part + self._part(first, card) <= _FULL

    def _part(self, case: int, card: int) -> float:
        if case in self.alone:
            return 1.0
        if not self.free_bytes[card]:
            return _LEAST
        if need := self.workload.device_bytes.get(case) or self.guess(case):
            return max(_LEAST, min(1.0, need / self.room_bytes(card)))
        return min(self.workload.cards[case], 1) / self.workers
