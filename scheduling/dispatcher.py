"""The one state machine that says what starts where.

The simulator drives it with estimates and the pipeline with real processes, so a plan predicts a
run. Tell it what happened, then ask it for `starts()`. Whether a failure is final is for the
driver to say (see `triage`): until then the case is parked, and its edges do not fire.
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from heapq import heappop, heappush
from itertools import count

from npuflow.scheduling.card_queue import CardQueue
from npuflow.scheduling.workload import BUILD, RUN, VERIFY, Plan, Pools, Workload
from npuflow.suites.blocking import blocked

NO_SLOT = -1

Start = tuple[int, int, int]
"""A case, its stage, and the card slot that it takes or NO_SLOT."""

# A case that is in no stage is in one of these states.
_NEEDS, _HELD, _AFTER, _QUEUED, _PARKED, _ENDED = range(3, 9)


class Dispatcher:
    def __init__(
        self,
        workload: Workload,
        pools: Pools,
        plan: Plan,
        pins: Mapping[str, int] | None = None,
        held: Iterable[int] = (),
    ) -> None:
        """`pins` gives the card of each group that has already run on one. Slots start closed."""
        self.cards = CardQueue(workload, pools, pins or {})
        self.unfinished = len(workload)
        self.memory_in_use = 0
        self.held_back: int | None = None
        """The case whose build has a worker, and waits for memory."""

        self._workload = workload
        self._held = set(held)
        self._pools = pools
        self._build_rank = _ranks(plan.order)
        self._run_rank = None if plan.run_order is None else _ranks(plan.run_order)
        self._verify_rank = None if plan.verify_order is None else _ranks(plan.verify_order)
        self._arrivals = count()
        self._state = [_NEEDS] * len(workload)
        self._slot = [NO_SLOT] * len(workload)
        self._needs_left = list(map(len, workload.needs))
        self._after_left = list(map(len, workload.after))
        self._builds: list[tuple[int, int]] = []
        self._cpu_runs: list[tuple[int, int]] = []
        self._verifies: list[tuple[int, int]] = []
        self._building = self._cpu_running = self._verifying = 0
        for case in plan.order:
            if not self._needs_left[case]:
                self._begin(case)

    def starts(self) -> list[Start]:
        """Everything that can start now, runs first."""
        starts = [(case, RUN, slot) for case, slot in self.cards.take()]
        while self._cpu_runs and self._cpu_running < self._pools.cpu_slots:
            self._cpu_running += 1
            starts.append((heappop(self._cpu_runs)[1], RUN, NO_SLOT))
        self.held_back = None
        while self._builds and self._building < self._pools.jobs and self._next_build_fits():
            case = heappop(self._builds)[1]
            self._building += 1
            self.memory_in_use += self._workload.memory_bytes[case]
            starts.append((case, BUILD, NO_SLOT))
        while self._verifies and self._verifying < self._pools.jobs:
            self._verifying += 1
            starts.append((heappop(self._verifies)[1], VERIFY, NO_SLOT))
        for case, stage, slot in starts:
            self._state[case] = stage
            self._slot[case] = slot
        return starts

    def stage_ended(self, case: int, passed: bool) -> bool:
        """Free the stage's worker. Return True if the attempt is over and the case is parked."""
        stage = self._state[case]
        if stage == BUILD:
            self._building -= 1
            self.memory_in_use -= self._workload.memory_bytes[case]
        elif stage == VERIFY:
            self._verifying -= 1
        elif self._slot[case] == NO_SLOT:
            self._cpu_running -= 1
        else:
            self.cards.run_ended(self._slot[case])

        _, has_run, has_verify = self._workload.has_stage[case]
        if passed and stage == BUILD and (has_run or has_verify):
            self._built(case)
        elif passed and stage == RUN and has_verify:
            self._queue_verify(case)
        else:
            self._state[case] = _PARKED
            return True
        return False

    def restart(self, case: int, avoid: Set[int] = frozenset()) -> None:
        """Start a parked case again from its build, to run off the `avoid` cards if possible."""
        self.cards.expect_again(case, avoid)
        self._begin(case)

    def hold(self, case: int) -> None:
        """Keep the case's next attempt from beginning, until `release`."""
        self._held.add(case)

    def release(self, case: int) -> None:
        self._held.discard(case)
        if self._state[case] == _HELD:
            self._begin(case)

    def case_ended(self, case: int, passed: bool) -> list[tuple[int, int]]:
        """Fire a parked case's edges. Return each case that this skips, with its prerequisite."""
        if passed:
            self._end(case)
            for dependent in self._workload.dependents[case]:
                self._needs_left[dependent] -= 1
                if not self._needs_left[dependent]:
                    self._begin(dependent)
            return []
        self._end(case)
        skipped = list(blocked([case], self._unfinished_dependents))
        for dependent, _ in skipped:
            self._end(dependent)
        return skipped

    def validate(self) -> None:
        """Raise AssertionError unless the counts agree with the states of the cases."""
        states = self._state
        runs = [self._slot[case] for case, state in enumerate(states) if state == RUN]
        on_cards = [slot for slot in runs if slot != NO_SLOT]
        assert len(on_cards) == len(set(on_cards))
        assert self._building == states.count(BUILD) <= self._pools.jobs
        assert self._verifying == states.count(VERIFY) <= self._pools.jobs
        assert self._cpu_running == runs.count(NO_SLOT) <= self._pools.cpu_slots
        assert self.unfinished == len(states) - states.count(_ENDED)

    def _unfinished_dependents(self, case: int) -> list[int]:
        return [other for other in self._workload.dependents[case] if self._state[other] != _ENDED]

    def _next_build_fits(self) -> bool:
        # No smaller build overtakes one that is held back, or a large one could wait for ever.
        budget, case = self._pools.memory_bytes, self._builds[0][1]
        if budget is None or not self._building:
            return True
        if self.memory_in_use + self._workload.memory_bytes[case] <= budget:
            return True
        self.held_back = case
        return False

    def _begin(self, case: int) -> None:
        if case in self._held:
            self._state[case] = _HELD
        elif self._workload.has_stage[case][BUILD]:
            self._state[case] = _QUEUED
            heappush(self._builds, (self._build_rank[case], case))
        else:
            self._built(case)

    def _built(self, case: int) -> None:
        if self._after_left[case]:
            self._state[case] = _AFTER
        elif not self._workload.has_stage[case][RUN]:
            self._queue_verify(case)
        else:
            self._state[case] = _QUEUED
            rank = self._run_rank[case] if self._run_rank else next(self._arrivals)
            if self._workload.uses_card[case]:
                self.cards.add(case, rank)
            else:
                heappush(self._cpu_runs, (rank, case))

    def _queue_verify(self, case: int) -> None:
        self._state[case] = _QUEUED
        rank = self._verify_rank[case] if self._verify_rank else next(self._arrivals)
        heappush(self._verifies, (rank, case))

    def _end(self, case: int) -> None:
        self._state[case] = _ENDED
        self.unfinished -= 1
        self.cards.case_ended(case)
        for follower in self._workload.followers[case]:
            self._after_left[follower] -= 1
            if not self._after_left[follower] and self._state[follower] == _AFTER:
                self._built(follower)


def _ranks(order: Sequence[int]) -> list[int]:
    ranks = [0] * len(order)
    for rank, case in enumerate(order):
        ranks[case] = rank
    return ranks
