"""The one queue of ready runs that all cards share, and which slots take which run.

Runs start in the order of their ranks. The first that does not fit has slots reserved for it, and
later runs may use those only if they should end before it can start (EASY backfilling).
"""

from collections.abc import Collection, Iterator, Mapping
from itertools import chain, count
from math import ceil

from npuflow.scheduling.card_demands import CardDemands, interned
from npuflow.scheduling.card_memory import CardMemory
from npuflow.scheduling.card_slots import Allocation, CardSlots, Demand, Reservation, Slots
from npuflow.scheduling.card_standing import CardStanding
from npuflow.scheduling.named_locks import NamedLocks
from npuflow.scheduling.sequences import Piece, Sequences
from npuflow.scheduling.topology import Cards
from npuflow.scheduling.waiting_runs import Entry, WaitingRuns
from npuflow.scheduling.workload import RUN, Pools, Start, Workload

BEGUN_RANK = -1
"""A sequence that has begun goes ahead of all but second attempts."""

_BACKFILL_DEPTH = 128
"""How many runs of each heap are looked at to fill a wait. This keeps large suites linear."""

_ONE_CARD = Demand(1)


class CardQueue:
    """A slot takes runs only while it is open, which in a real run means that its lock is held."""

    def __init__(
        self,
        workload: Workload,
        pools: Pools,
        pins: Mapping[str, int],
        locks: NamedLocks,
        sequences: Sequences,
    ) -> None:
        self.standing = CardStanding(pools.cards)
        self._per_card = pools.slots
        self._slots = CardSlots(pools)
        self._locks = locks
        self._sequences = sequences
        self._waiting = WaitingRuns()
        self.memory = CardMemory(workload, pools)
        self._following: dict[int, Allocation] = {}
        """Ready runs that have their slots: their sequence kept them, or they wait for memory."""
        self._allocations: dict[int, Allocation] = {}
        self._reservation: Reservation | None = None
        self._second_ranks = count(-(2**62))
        self._set_workload(workload)
        self.use_slots(pools.workers or pools.cards * pools.slots)
        self.demands = CardDemands(
            workload, pins, self._slots, self.memory, locks, sequences, self._is_usable
        )

    def extend(self, workload: Workload, first: int) -> None:
        """The cases from `first` on are new."""
        self._set_workload(workload)
        self.demands.extend(workload, first)

    def _set_workload(self, workload: Workload) -> None:
        self._workload = self.memory.workload = workload
        self.is_shared = self._per_card > 1 or any(0 < size < 1 for size in set(workload.cards))
        self.memory.alone.update(workload.alone)

    def use_slots(self, wanted: int) -> None:
        """Start runs in that many slots of all cards together, as far as the memory allows."""
        cards = len(self.memory.free_bytes)
        most = min(self._per_card, self.memory.most_workers or self._per_card)
        self._slots.in_use = max(cards, min(wanted, most * cards))
        self._slots_wanted = wanted
        self.memory.workers = ceil(self._slots.in_use / cards) if cards else 1

    @property
    def slots_in_use(self) -> int:
        return self._slots.in_use

    @property
    def wants_slots(self) -> bool:
        """Whether further slots would start further runs."""
        slots = self._slots
        if self._following or any(slots.takes(slot, _ONE_CARD) for slot in slots.free):
            return False
        return bool(slots.open) and (self.lacks_slots or any(self._sequences.halves()))

    def set_free_memory(self, card: int, free_bytes: int) -> None:
        self.memory.free_bytes[card] = free_bytes
        self.use_slots(self._slots_wanted)
        self.demands.review()

    def resized(self, workload: Workload, case: int) -> None:
        """The case now takes more cards, and may take fewer again after a quarantine."""
        self._workload = self.memory.workload = workload
        self.demands.resized(workload, case)

    def open(self, slot: int) -> None:
        self._slots.open_slot(slot)

    def close(self, slot: int) -> None:
        """Close a slot, which may be running its last runs."""
        self._slots.close_slot(slot)

    def quarantine(self, card: int) -> None:
        self.standing.quarantine(card)
        self.demands.pins = {g: pin for g, pin in self.demands.pins.items() if card not in pin}
        self._unpin_waiting()

    def move_group(self, group: str, card: int) -> None:
        self.demands.pins[group] = (card,)
        self._unpin_waiting()

    def slots_of(self, case: int) -> Slots:
        """Those of its latest run."""
        return self._allocations[case].slots if case in self._allocations else ()

    def worker_slots_of(self, case: int) -> Slots:
        """One on each card. The workers of its other slots must leave."""
        slots, lead = self._allocations[case].slots, self._allocations[case].lead
        on_card = {slot // self._per_card: slot for slot in (*reversed(slots), lead)}
        return tuple(sorted(on_card.values()))

    def cards_of(self, case: int) -> Cards:
        return self._allocations[case].cards

    def in_sequence(self, slot: int) -> bool:
        """Whether a sequence holds the slot, and has runs to come."""
        return any(allocation.is_kept for allocation in self._slots.taken[slot])

    def has_sequence_on(self, card: int) -> bool:
        return any(map(self.in_sequence, range(card * self._per_card, (card + 1) * self._per_card)))

    def has_run_for(self, slot: int, alone: bool = False) -> bool:
        """Whether a waiting run could use the slot. `alone` leaves out those that need others."""
        if any(slot in allocation.slots for allocation in self._following.values()):
            return True
        card = slot // self._per_card
        halves = (
            self.demands.of(c) for piece, c, _ in self._sequences.halves() if piece.allocation
        )
        return any(
            demand.size > 0
            and self._slots.takes(slot, demand)
            and not (alone and demand.is_wide)
            and card in self.standing.cards_for(demand)
            for demand in chain(self._lacking_only_slots(), halves)
        )

    @property
    def heaps(self) -> Collection[list[Entry]]:
        return self._waiting.values()

    @property
    def has_room(self) -> bool:
        return bool(self._slots.free or self._slots.shared)

    @property
    def lacks_slots(self) -> bool:
        """Whether a ready run waits for nothing but a slot."""
        return bool(self._lacking_only_slots())

    @property
    def gathering(self) -> int:
        """The number of cards of the first waiting run that needs several slots, or 0."""
        wide = [(self._waiting[d][0], d.size) for d in self._lacking_only_slots() if d.is_wide]
        return int(min(wide)[1]) if wide else 0

    @property
    def stranded(self) -> list[int]:
        """The ready runs that need more cards than are healthy."""
        heaps = (
            heap
            for demand, heap in self._waiting.items()
            if demand.size > len(self.standing.healthy)
        )
        return sorted(case for heap in heaps for _, case in heap)

    def add(self, case: int, rank: int) -> None:
        if not self.demands.is_special(case):
            self._waiting.push(interned(self._workload.cards[case]), (rank, case))
        elif (piece := self._sequences.fronts.get(case)) and piece.allocation:
            self._following[case] = piece.allocation
        else:
            self._push((next(self._second_ranks) if case in self.demands.avoid else rank, case))

    def run_ended(self, case: int) -> None:
        """The slots of a run in a sequence stay taken until `let_go`."""
        if self.is_shared:
            self.memory.run_ended(case, self._allocations[case].cards)
        if case not in self._sequences.fronts:
            self._slots.release(self._allocations[case])

    def hand_on(self, case: int, following: int, piece: Piece) -> None:
        """The next run of a batch takes over the slots."""
        self._allocations[following] = allocation = self._allocations.pop(case)
        allocation.is_kept = piece.start + 1 < piece.end

    def let_go(self, piece: Piece) -> None:
        if piece.allocation:
            self._slots.release(piece.allocation)
            piece.allocation = None

    def would_start(self, case: int, run_s: float) -> bool:
        """Whether a further run would start at once. Ask straight after `take`."""
        return self._place(case, self.demands.of(case), self._reservation, run_s) is not None

    def take(self, now_s: float) -> list[Start]:
        """Hand ready runs to slots that have room."""
        taken = self._follow(now_s) if self._following else []
        slots, waiting, free = self._slots, self._waiting, self._slots.free
        # Planning spends most of its time on the plain hand-off, in which there is no choice.
        while free and len(waiting) == 1 and (heap := waiting.get(_ONE_CARD)):
            case, slot = heap[0][1], free[0]
            if self.demands.is_special(case) or slot // self._per_card not in self.standing.trusted:
                break
            has_choice = len(free) > 1 and (self.demands.pins or self._slots.packs)
            if has_choice or self._locks.exclusive or self.is_shared or self.standing.passed_over:
                break
            waiting.remove(_ONE_CARD)
            end_s = now_s + self._workload.seconds[case][RUN]
            self._allocations[case] = slots.allocate((slot,), 1, end_s)
            self._locks.runs += 1
            taken.append((case, RUN, slot))
        if not waiting:
            self._reservation = None
        elif free or slots.shared:
            taken += self._fill(now_s)
        return taken

    def _fill(self, now_s: float) -> Iterator[Start]:
        slots, waiting = self._slots, self._waiting
        reservation: Reservation | None = None
        passed: set[Demand] = set()
        while (slots.free or slots.shared) and not self._locks.exclusive:
            firsts = [(heap[0], demand) for demand, heap in waiting.items() if demand not in passed]
            if not firsts:
                self._reservation = reservation
                return
            (_, case), demand = min(firsts)
            if self.demands.is_special(case) and not self._stays(case, demand):
                continue
            if found := self._choose(case, demand, reservation):
                yield from self._start(demand, *found, now_s, reservation)
            else:
                passed.add(demand)
                if slots.packs and not reservation:
                    reservation = self._reserve(case, demand, now_s)
                    self._reservation = reservation or self._reservation

    def _follow(self, now_s: float) -> list[Start]:
        """Start each run in the slots that it has, or keep it waiting, or queue it for others."""
        following, self._following, taken = self._following, {}, []
        for case, allocation in following.items():
            piece = self._sequences.fronts.get(case)
            is_held = allocation in self._slots.taken[allocation.lead]
            if is_held and self._suits(case, allocation):
                if self.is_shared and not self.memory.admits(case, allocation.cards):
                    self._following[case] = allocation
                    continue
                names, locks = self._workload.locks.get(case), self._locks
                if not names or (not locks.block(names) and locks.acquire(names)):
                    allocation.end_s = now_s + self._run_s(case)
                    taken.append(self._started(case, allocation, piece))
                    continue
            self.memory.withdraw(case, allocation.cards)
            if piece:
                self.let_go(piece)
            elif is_held:
                self._slots.release(allocation)
            self._push((BEGUN_RANK, case))
        return taken

    def _suits(self, case: int, allocation: Allocation) -> bool:
        if self._locks.exclusive or not self._is_usable(allocation):
            return False
        if not (self._workload.groups[case] or self.is_shared):
            return True
        demand = self.demands.of(case)
        count = ceil(demand.size) * (self._per_card if demand.unshared else 1)
        if len(allocation.slots) != count or not {*demand.pin} <= {*allocation.cards}:
            return False
        if (piece := self._sequences.fronts.get(case)) and not piece.splittable:
            return True
        is_in_use = self._slots.takes(allocation.lead, demand)
        return is_in_use and demand.too_small.isdisjoint(allocation.cards)

    def _choose(
        self, first: int, demand: Demand, reservation: Reservation | None
    ) -> tuple[int, Slots] | None:
        """A run with this demand that can start now, as its index in the heap, and its slots."""
        if demand.locks and self._locks.block(demand.locks):
            return None
        run_s = self._run_s(first) if reservation else 0.0
        if slots := self._place(first, demand, reservation, run_s):
            return 0, slots
        if (
            not reservation
            or len(self._slots.with_room(demand, self.standing.healthy)) < demand.size
        ):
            return None
        # The longest run that fits in the wait leaves the least of it idle.
        heap = self._waiting[demand]
        fitting = [
            (run_s, -rank, index, case)
            for index, (rank, case) in enumerate(heap[:_BACKFILL_DEPTH])
            if reservation.has_time_for(run_s := self._run_s(case))
        ]
        for run_s, _, index, case in sorted(fitting, reverse=True):
            if self.demands.of(case, demand.locks) == demand:
                slots = self._place(case, demand, reservation, run_s)
                return (index, slots) if slots else None
        return None

    def _place(
        self, case: int, demand: Demand, reservation: Reservation | None, run_s: float
    ) -> Slots | None:
        size, cards = demand.size, self.standing.cards_for(demand)
        slots = self._slots.with_room(demand, cards)
        if reservation:
            locks = self._workload.locks
            if case in locks and not set(locks[case]).isdisjoint(locks.get(reservation.case, ())):
                return None
            if not reservation.has_time_for(run_s):
                slots = [slot for slot in slots if reservation.spare.get(slot, size) >= size]
        if (
            self._per_card > 1
            and not demand.is_wide
            and (lead := self.demands.home_of(case)) in slots
        ):
            slots = [lead]
        return self._slots.best(demand, slots, cards, self.demands.owed() if len(slots) > 1 else {})

    def _reserve(self, case: int, demand: Demand, now_s: float) -> Reservation | None:
        """A run that needs one slot gets the next anyway, unless shares keep filling them."""
        if not (demand.is_wide or self._slots.shared) or self._locks.block(demand.locks):
            return None
        return self._slots.reserve(
            case, demand, self.standing.cards_for(demand), now_s, self._reservation
        )

    def _start(
        self,
        demand: Demand,
        index: int,
        slots: Slots,
        now_s: float,
        reservation: Reservation | None,
    ) -> list[Start]:
        """Nothing starts if another invocation turns out to hold one of the run's locks."""
        _, case = entry = self._waiting.remove(demand, index)
        cards = {slot // self._per_card for slot in slots}
        fits = not self.is_shared or self.memory.admits(case, cards)
        if fits and (names := self._workload.locks.get(case)) and not self._locks.acquire(names):
            self._push(entry)
            return []
        size, run_s = demand.size, self._run_s(case)
        if reservation and slots[0] in reservation.spare and not reservation.has_time_for(run_s):
            reservation.spare[slots[0]] -= size
        piece = self._sequences.fronts.get(case)
        allocation = self._slots.allocate(slots, size, now_s + run_s)
        if piece:
            if (lead := self.demands.home_of(case)) in slots:
                allocation.lead = lead
            piece.allocation = piece.homes[size] = allocation
        if not fits:
            self._following[case] = allocation
            return []
        return [self._started(case, allocation, piece)]

    def _started(self, case: int, allocation: Allocation, piece: Piece | None) -> Start:
        self._locks.runs += 1
        self._allocations[case] = allocation
        self.demands.run_started(case, allocation.cards)
        if self.is_shared:
            self.memory.run_started(case, allocation.cards)
        if piece:
            allocation.is_kept = piece.start + 1 < piece.end
        return case, RUN, allocation.slots[0]

    def _lacking_only_slots(self) -> list[Demand]:
        waiting = self._waiting
        while not all(self._stays(heap[0][1], demand) for demand, heap in list(waiting.items())):
            pass
        healthy = len(self.standing.healthy)
        return [d for d in waiting if d.size <= healthy and not self._locks.block(d.locks)]

    def _stays(self, first: int, demand: Demand) -> bool:
        """A run's demand can change as it waits. It is moved once it is the first of its heap."""
        if self.demands.of(first, demand.locks) == demand:
            return True
        self._push(self._waiting.remove(demand))
        return False

    def _unpin_waiting(self) -> None:
        for heap in [self._waiting.pop(demand) for demand in list(self._waiting) if demand.pin]:
            for entry in heap:
                self._push(entry)

    def _push(self, entry: Entry) -> None:
        self._waiting.push(self.demands.of(entry[1]), entry)

    def _run_s(self, case: int) -> float:
        """How long the run, or the sequence that it opens, should hold its slots."""
        piece = self._sequences.fronts.get(case)
        return self._sequences.left_s(piece) if piece else self._workload.seconds[case][RUN]

    def _is_usable(self, allocation: Allocation) -> bool:
        is_open = self._slots.open.issuperset(allocation.slots)
        return is_open and self.standing.trusted.issuperset(allocation.cards)
