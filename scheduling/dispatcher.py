"""The one state machine that says what starts where.

The simulator drives it with estimates and the pipeline with real processes, so a plan predicts a
run. Tell it what happened, then ask it for `starts()`. Whether a failure is final is for the
retry policy to say. Until then the case is parked, and its edges do not fire.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from heapq import heappop, heappush
from itertools import count, islice, takewhile

from npuflow.scheduling.card_queue import BEGUN_RANK, CardQueue
from npuflow.scheduling.cpu_queue import CpuQueue
from npuflow.scheduling.named_locks import NamedLocks, TakeLocks
from npuflow.scheduling.sequences import Piece, Sequences
from npuflow.scheduling.workload import (
    BUILD,
    NO_SLOT,
    RUN,
    VERIFY,
    Estimate,
    Plan,
    Pools,
    Start,
    Workload,
)
from npuflow.suites.blocking import blocked
from npuflow.suites.case import Case

# A case that is in no stage is in one of these states.
_NEEDS, _TO_BUILD, _AFTER, _TURN, _QUEUED, _PARKED, _PASSED, _NOT_PASSED = range(3, 11)
_LATE_RANK = 2**62
_ONLY_A_RUN = (False, True, False)


class Dispatcher:
    def __init__(
        self,
        workload: Workload,
        pools: Pools,
        plan: Plan,
        pins: Mapping[str, int] | None = None,
        take_locks: TakeLocks | None = None,
    ) -> None:
        """`pins` gives the card of each group that has already run on one. Slots start closed."""
        self.workload = workload
        self.pools = pools
        self.locks = NamedLocks(take_locks)
        self._sequences = Sequences()
        self.cards = CardQueue(workload, pools, pins or {}, self.locks, self._sequences)
        self.unfinished = len(workload)
        self.memory_in_use = 0
        self.held_back: int | None = None
        """The case whose build has a worker, and waits for memory."""

        self._cpu = CpuQueue(workload, pools.cpu_slots, self.locks)
        self._widened: set[int] = set()
        self._early = set(filter(self._may_move, self.cards.memory.too_large()))
        """The cases that are known to need whole cards. They go before other workers start."""
        self._late: set[int] = set()
        """Those found to need them during the run. They go together at the end."""
        self._put_off: list[int] = []
        self._jobs, self._budget = pools.jobs, pools.memory_bytes
        self._placeholders: list[int] = []
        """For each case that was added, the one whose place it took."""
        self._rank_by(plan)
        self._arrivals = count()
        self._state = [_NEEDS] * len(workload)
        self._needs_left = list(map(len, workload.needs))
        self._after_left = list(map(len, workload.after))
        self._builds: list[tuple[int, int]] = []
        self._verifies: list[tuple[int, int]] = []
        self._building = self._verifying = 0
        if workload.sequences:
            self.line_up(workload.topological_order)
        for case in plan.order:
            if not self._needs_left[case]:
                self._begin(case)

    def starts(self, now_s: float = 0.0) -> list[Start]:
        """Everything that can start now, runs first. Only backfilling needs the time."""
        starts = self.cards.take(now_s)
        if self._cpu.waiting:
            starts += self._cpu.take()
        for case, _, _ in starts:
            self._state[case] = RUN
            if case in self._sequences.fronts:
                self._sequences.begin(self._sequences.fronts[case])
        if self._sequences.dividing and self._halve_a_sequence():
            return starts + self.starts(now_s)
        if self._put_off and not (self.cards.lacks_slots or any(self._sequences.halves())):
            for case in self._put_off:
                self.cards.add(case, _LATE_RANK + case)
            self._put_off = []
            return starts + self.starts(now_s)
        self.held_back = None
        while self._builds and self._building < self._jobs:
            if self._budget is not None and not self._next_build_fits(self._budget):
                break
            case = heappop(self._builds)[1]
            self._building += 1
            self.memory_in_use += self.workload.memory_bytes[case]
            self._state[case] = BUILD
            starts.append((case, BUILD, NO_SLOT))
        while self._verifies and self._verifying < self._jobs:
            case = heappop(self._verifies)[1]
            self._verifying += 1
            self._state[case] = VERIFY
            starts.append((case, VERIFY, NO_SLOT))
        return starts

    def stage_ended(self, case: int, passed: bool, keeps_turn: bool = False) -> bool:
        """Free the stage's worker. Return True if the attempt is over and the case is parked.

        With `keeps_turn`, a run holds up its sequence until `restart` or `end_turn`.
        """
        stage, workload = self._state[case], self.workload
        _, has_run, has_verify = workload.has_stage[case]
        if stage == BUILD:
            self._building -= 1
            self.memory_in_use -= workload.memory_bytes[case]
            if passed and (has_run or has_verify):
                self._built(case)
                return False
        elif stage == VERIFY:
            self._verifying -= 1
        else:
            self.locks.runs -= 1
            if case in workload.locks:
                self.locks.release(workload.locks[case])
            (self.cards if workload.cards[case] else self._cpu).run_ended(case)
        if case in self._sequences.places and not (keeps_turn and stage == RUN):
            self._leave_sequence(case)
        if passed and stage == RUN and has_verify:
            self._queue_verify(case)
            return False
        self._state[case] = _PARKED
        return True

    def open_batch(
        self, first: int, most: int, quick_s: float, suits: Callable[[int], bool]
    ) -> list[int]:
        """A run that has just started, and those that can follow it with no further decision.

        No other slot gets them until `close_batch`. The list is empty if none can follow.
        """
        workload, piece = self.workload, self._sequences.fronts.get(first)
        size = workload.cards[first]
        if not piece or size > 1 or (size and self.cards.is_shared):
            return []

        def can_follow(case: int) -> bool:
            return (
                (case == first or self._state[case] == _TURN)
                and workload.has_stage[case] == _ONLY_A_RUN
                and workload.seconds[case][RUN] < quick_s
                and workload.cards[case] == size
                and not (workload.groups[case] or case in workload.locks)
                and case not in workload.cpu_slots
                and suits(case)
            )

        batch = list(takewhile(can_follow, islice(self._sequences.waiting_in(piece), most)))
        if len(batch) < 2:
            return []
        piece.sent_until = self._sequences.places[batch[-1]] + 1
        return batch

    def go_on_in_batch(self, cases: Sequence[int]) -> None:
        """The first of them was running. All but the last have passed, and that one runs now."""
        piece = self._sequences.fronts[cases[0]]
        for case in cases[:-1]:
            self._sequences.remove(case)
            self.case_ended(case, passed=True)
        self._state[cases[-1]] = RUN
        if self.workload.cards[cases[0]]:
            self.cards.hand_on(cases[0], cases[-1], piece)

    def close_batch(self, running: int) -> None:
        self._sequences.fronts[running].sent_until = 0

    def put_back(self, case: int) -> None:
        """The run of a batch has not started after all."""
        self.locks.runs -= 1
        (self.cards if self.workload.cards[case] else self._cpu).run_ended(case)
        self._queue_run(case)

    @property
    def needs_a_card(self) -> bool:
        """Whether a case that runs on cards has no result yet."""
        cases = zip(self._state, self.workload.has_stage, self.workload.cards, strict=True)
        return any(state < _PASSED and has[RUN] and size for state, has, size in cases)

    def has_passed(self, case: int) -> bool:
        return self._state[case] == _PASSED

    def restart(self, case: int, avoid: Set[int] = frozenset()) -> None:
        """Start a parked case again from its build, to run off the `avoid` cards if possible."""
        self.cards.demands.expect_again(case, avoid)
        self._begin(case)

    def end_turn(self, case: int) -> None:
        """Let a sequence go on, unless its case has been started again."""
        if self._state[case] == _PARKED and case in self._sequences.places:
            self._leave_sequence(case)

    def widen(self, case: int, cards: int) -> None:
        """Start a parked case again on more cards, once the runs that are ready have started.

        Such runs then follow each other, so that the cards are gathered only once.
        """
        self.end_turn(case)
        self._late.add(case)
        self._resize(case, cards)
        self._begin(case)

    def restart_alone(self, case: int, avoid: Set[int]) -> None:
        """Start a parked case again, with no other run on its cards."""
        self.cards.memory.alone.add(case)
        self.restart(case, avoid)

    def restart_on_empty_cards(self, case: int) -> None:
        """As `restart_alone`, with the idle workers gone too."""
        self.cards.demands.clear_cards_for(case)
        if self.workload.cards[case] < 1:
            self._resize(case, 1)
        if self._may_move(case):
            self.end_turn(case)
            self._late.add(case)
            self._begin(case)
        else:
            self.restart(case)

    def replan(self, plan: Plan) -> None:
        """Follow a better plan for the same cases, in all that has not started yet."""
        self._rank_by(plan)
        for ranks, heaps in (
            (self._build_rank, [self._builds]),
            (self._run_rank, [*self.cards.heaps, *self._cpu.waiting.values()]),
            (self._verify_rank, [self._verifies]),
        ):
            for heap in heaps:
                heap.sort()
                for index, (rank, case) in enumerate(heap):
                    if 0 <= rank < _LATE_RANK:  # any other rank is not the plan's
                        heap[index] = ranks[case] if ranks else next(self._arrivals), case
                heap.sort()

    def line_up(self, cases: Iterable[int]) -> None:
        """Have the next runs of `cases` go in this order, where they are of one sequence."""
        in_turn = (case for case in cases if case not in self._early and case not in self._late)
        self._sequences.add(self.workload, in_turn, self._run_rank or self._build_rank)

    def quarantine(self, card: int) -> None:
        """A run that is left with too few cards does not hold up the rest of its sequence."""
        self.cards.quarantine(card)
        sizes, healthy = self.workload.cards, len(self.cards.standing.healthy)
        for case in self._widened:
            if sizes[case] > healthy > 0 and self._state[case] != RUN:
                self.workload.resize(case, healthy)
        for case in [case for case in self._sequences.places if sizes[case] > healthy]:
            if self._state[case] != RUN:
                self._leave_sequence(case)
                if self._state[case] == _TURN:
                    self._queue_run(case)

    def case_ended(self, case: int, passed: bool) -> list[tuple[int, int]]:
        """Fire a parked case's edges. Return each case that this skips, with its prerequisite."""
        if not passed:
            self._end(case, _NOT_PASSED)
            return self._skip_dependents([case])
        self._end(case, _PASSED)
        for dependent in self.workload.dependents[case]:
            self._needs_left[dependent] -= 1
            if not self._needs_left[dependent] and self._state[dependent] == _NEEDS:
                self._begin(dependent)
        return []

    def extend(
        self, placeholder: int, cases: Sequence[Case], estimates: Mapping[str, Estimate]
    ) -> list[tuple[int, int]]:
        """Put `cases` in the place of a case whose build has just ended. They are numbered last.

        Return those that are skipped at once, as `case_ended` does.
        """
        state, first = self._state, len(self.workload)
        workload = self.workload.replacing(placeholder, cases, estimates)
        added = [case for case in workload.topological_order if case >= first]

        self.workload = self._cpu.workload = workload
        self.cards.extend(workload, first)
        self.unfinished += len(added)
        self._placeholders += [placeholder] * len(added)
        for ranks in filter(None, (self._build_rank, self._run_rank, self._verify_rank)):
            ranks += [ranks[placeholder]] * len(added)
        state += [_NEEDS] * len(added)
        self._needs_left = [sum(state[o] != _PASSED for o in own) for own in workload.needs]
        self._after_left = [sum(state[o] < _PASSED for o in own) for own in workload.after]
        self.line_up(self._sequences.insert(workload, placeholder, added))
        self.stage_ended(placeholder, passed=False)
        for case in added:
            if not self._needs_left[case]:
                self._begin(case)
        self.case_ended(placeholder, passed=True)
        needed = {other for case in added for other in workload.needs[case]}
        return self._skip_dependents(sorted(o for o in needed if state[o] == _NOT_PASSED))

    def validate(self) -> None:
        """Raise AssertionError unless the counts agree with the states of the cases."""
        states, load = self._state, dict[int, float]()
        runs = [case for case, state in enumerate(states) if state == RUN]
        for case in runs:
            for slot in self.cards.slots_of(case):
                load[slot] = load.get(slot, 0) + min(self.workload.cards[case], 1)
        assert max(load.values(), default=0) < 1 + 1e-6
        assert self.locks.runs == len(runs)
        assert self._building == states.count(BUILD) <= self.pools.jobs
        assert self._verifying == states.count(VERIFY) <= self.pools.jobs
        assert 0 <= self._cpu.free <= self.pools.cpu_slots
        assert self.unfinished == sum(state < _PASSED for state in states)

    def _rank_by(self, plan: Plan) -> None:
        self._build_rank = _ranks(plan.order, self._placeholders)
        self._run_rank = _ranks(plan.run_order or (), self._placeholders)
        self._verify_rank = _ranks(plan.verify_order or (), self._placeholders)

    def _resize(self, case: int, cards: int) -> None:
        if not self._widened:
            self.workload = self._cpu.workload = self.workload.with_own_sizes()
        self._widened.add(case)
        self.workload.resize(case, cards)
        self.cards.resized(self.workload, case)

    def _may_move(self, case: int) -> bool:
        workload = self.workload
        if case in workload.sequences and workload.sequences[case] not in workload.splittable:
            return False
        waited_for = workload.dependents[case] or workload.followers[case]
        return self.pools.slots > 1 and workload.cards[case] > 0 and not waited_for

    def _halve_a_sequence(self) -> bool:
        """Give an idle slot the later half of the longest sequence that may be split."""
        all_on_cards = all(piece.allocation for piece in self._sequences.dividing)
        if self.locks.exclusive or (all_on_cards and not self.cards.has_room):
            return False
        for piece, case, run_s in self._sequences.halves():
            if self._state[case] == _TURN and self._would_start(case, run_s):
                self._sequences.cut(piece, case)
                self._queue_run(case)
                return True
        return False

    def _would_start(self, case: int, run_s: float) -> bool:
        if self.locks.block(self.workload.locks.get(case, ())):
            return False
        on_cards = self.workload.cards[case]
        return self.cards.would_start(case, run_s) if on_cards else self._cpu.would_start(case)

    def _leave_sequence(self, case: int) -> None:
        if moved := self._sequences.remove(case):
            piece, front = moved
            if front is None or not self._can_follow(piece, front):
                self.cards.let_go(piece)
            if front is not None and self._state[front] == _TURN:
                self._queue_run(front)

    def _can_follow(self, piece: Piece, case: int) -> bool:
        """Slots are kept for a build, which is sure to end, but not for another case."""
        return (
            piece.allocation is not None
            and piece.allocation.size == self.workload.cards[case]
            and self._state[case] in (_TURN, _TO_BUILD, BUILD)
            and not self._after_left[case]
        )

    def _skip_dependents(self, causes: Sequence[int]) -> list[tuple[int, int]]:
        def unfinished(case: int) -> list[int]:
            return [o for o in self.workload.dependents[case] if self._state[o] < _PASSED]

        skipped = list(blocked(causes, unfinished))
        for dependent, _ in skipped:
            self._end(dependent, _NOT_PASSED)
        return skipped

    def _next_build_fits(self, budget: int) -> bool:
        # No smaller build overtakes one that is held back, or a large one could wait for ever.
        case = self._builds[0][1]
        if not self._building or self.memory_in_use + self.workload.memory_bytes[case] <= budget:
            return True
        self.held_back = case
        return False

    def _begin(self, case: int) -> None:
        if self.workload.has_stage[case][BUILD]:
            self._state[case] = _TO_BUILD
            delay = _LATE_RANK if case in self.workload.last_builds else 0
            heappush(self._builds, (self._build_rank[case] + delay, case))
        else:
            self._built(case)

    def _built(self, case: int) -> None:
        if self._after_left[case]:
            self._state[case] = _AFTER
        elif not self.workload.has_stage[case][RUN]:
            self._queue_verify(case)
        elif case in self._sequences.places and case not in self._sequences.fronts:
            self._state[case] = _TURN
        else:
            self._queue_run(case)

    def _queue_run(self, case: int) -> None:
        self._state[case] = _QUEUED
        rank = self._run_rank[case] if self._run_rank else next(self._arrivals)
        if (piece := self._sequences.fronts.get(case)) and piece.begun:
            rank = BEGUN_RANK
        elif case in self._late:
            self._put_off.append(case)
            return
        elif case in self._early:
            rank = BEGUN_RANK
        (self.cards if self.workload.cards[case] else self._cpu).add(case, rank)

    def _queue_verify(self, case: int) -> None:
        self._state[case] = _QUEUED
        rank = self._verify_rank[case] if self._verify_rank else next(self._arrivals)
        heappush(self._verifies, (rank, case))

    def _end(self, case: int, state: int) -> None:
        self._state[case] = state
        self.unfinished -= 1
        if group := self.workload.groups[case]:
            self.cards.demands.member_ended(group)
        if case in self._sequences.places:
            self._leave_sequence(case)
        for follower in self.workload.followers[case]:
            self._after_left[follower] -= 1
            if not self._after_left[follower] and self._state[follower] == _AFTER:
                self._built(follower)


def _ranks(order: Sequence[int], placeholders: Sequence[int]) -> list[int]:
    ranks = [0] * len(order)
    for rank, case in enumerate(order):
        ranks[case] = rank
    for placeholder in placeholders if order else ():
        ranks.append(ranks[placeholder])
    return ranks
