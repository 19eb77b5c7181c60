"""Gather the evidence on whether a failure on a shared card is due to its neighbours.

A suspect runs again with no other run on its card. That is cheap, since the idle workers stay. If
their memory could still be the cause, it runs a last time with the card emptied.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import accumulate, count

from npuflow.records.events import StageEnded
from npuflow.records.outcomes import Ending
from npuflow.records.record import ran_out_of_time
from npuflow.scheduling.dispatcher import Dispatcher
from npuflow.suites.case import Case
from npuflow.suites.frozen import frozen

FREE_CHECKS = 8  # that may find nothing. After those, one failure in 50 is checked.
_FAILURES_PER_CHECK = 50


class Solitude(Enum):
    NO_OTHER_RUN = auto()
    EMPTY_CARD = auto()


@dataclass(slots=True, eq=False)
class _SharedRun:
    began: int
    ended: float = math.inf
    peak_bytes: int = 0


@frozen()
class Crowd:
    """What was on the cards of one attempt."""

    others: Sequence[_SharedRun]
    room_bytes: float
    """What it and the others had between them."""

    def explains(self, failed: StageEnded, alone: StageEnded) -> bool:
        """Whether the crowd caused the failure, given what the case took when it passed alone."""
        slowdown = 1 + self._most(lambda _: 1)
        if ran_out_of_time(failed) and _seconds(alone) * slowdown >= _seconds(failed):
            return True
        need = alone.device_memory_bytes
        taken = self._most(lambda run: run.peak_bytes)
        return need > failed.device_memory_bytes and need + taken > self.room_bytes

    def _most(self, weight: Callable[[_SharedRun], int]) -> int:
        """The largest sum of the weights of the others at any one moment."""
        changes = [(float(run.began), weight(run)) for run in self.others]
        changes += [(run.ended, -weight(run)) for run in self.others]
        return max(accumulate(change for _, change in sorted(changes)), default=0)


class Crowding:
    def __init__(self, cases: Sequence[Case], dispatcher: Dispatcher) -> None:
        self._cases = cases
        self._dispatcher = dispatcher
        self._cards = dispatcher.cards
        self._clock = count()
        self._runs = defaultdict[int, dict[int, _SharedRun]](dict)
        """By card and case, those that are under way."""
        self._others: dict[int, list[_SharedRun]] = {}
        self._used_slots = defaultdict[int, set[int]](set)
        self._solitude: dict[int, Solitude] = {}
        self._settled: set[tuple[str, str]] = set()
        """The kinds of failure that have been seen with no neighbour too."""
        self._failures = self._idle_checks = 0

    def run_started(self, case: int) -> None:
        if not self._cards.is_shared:
            return
        run, others = _SharedRun(next(self._clock)), []
        for card in self._cards.cards_of(case):
            for other, beside in self._runs[card].items():
                self._others[other].append(run)
                others.append(beside)
            self._runs[card][case] = run
            self._used_slots[card].add(self._cards.slots_of(case)[0])
        self._others[case] = others

    def run_ended(self, case: int, event: StageEnded) -> Crowd | None:
        """None unless the stage was a run on a card that can be shared."""
        if (others := self._others.pop(case, None)) is None:
            return None
        cards, memory = self._cards.cards_of(case), self._cards.memory
        for card in cards:
            run = self._runs[card].pop(case)
            run.ended, run.peak_bytes = next(self._clock), event.device_memory_bytes
        rooms = (memory.room_bytes(card) for card in cards if memory.free_bytes[card])
        return Crowd(list(dict.fromkeys(others)), min(rooms, default=math.inf))

    def solitude_for(self, case: int, event: StageEnded, crowd: Crowd) -> Solitude | None:
        """How to try a case again that did not pass. None if its attempt counts as it is."""
        before = self._solitude.get(case)
        if before is Solitude.EMPTY_CARD or case in self._cards.demands.unshared:
            return self._settle(case, event)
        wanted = Solitude.NO_OTHER_RUN if crowd.others else Solitude.EMPTY_CARD
        if not crowd.others and not self._has_other_workers(case):
            return self._settle(case, event)
        if not event.out_of_memory:
            if event.ending is Ending.SKIPPED:
                return None
            self._failures += before is None
            if not self._is_suspect(case, event, crowd):
                return self._settle(case, event)
            self._idle_checks += wanted is Solitude.EMPTY_CARD
        self._solitude[case] = wanted
        return wanted

    def found_nothing(self) -> None:
        """A case passed alone, and the crowd does not explain its failure."""
        self._idle_checks += 1

    def _has_other_workers(self, case: int) -> bool:
        return any(len(self._used_slots[card]) > 1 for card in self._cards.cards_of(case))

    def _is_suspect(self, case: int, event: StageEnded, crowd: Crowd) -> bool:
        if self._kind(case, event) in self._settled:
            return False
        if self._idle_checks >= FREE_CHECKS + self._failures // _FAILURES_PER_CHECK:
            return False
        if ran_out_of_time(event):
            return bool(crowd.others)
        usual_bytes = self._dispatcher.workload.device_bytes.get(case)
        if crowd.room_bytes == math.inf or 0 < (usual_bytes or 0) <= event.device_memory_bytes:
            return False
        # Only a tool that names its errors keeps workers. Wrong numbers need no empty card.
        return bool(crowd.others or (event.error and "Assertion" not in event.error.type))

    def _settle(self, case: int, event: StageEnded) -> Solitude | None:
        if case in self._solitude and not event.out_of_memory:
            self._idle_checks += self._solitude[case] is Solitude.NO_OTHER_RUN
            self._settled.add(self._kind(case, event))
        return None

    def _kind(self, case: int, event: StageEnded) -> tuple[str, str]:
        if event.error and not ran_out_of_time(event):
            return event.error.type, event.error.place
        return self._cases[case].function, event.reason


def _seconds(event: StageEnded) -> float:
    return sum(step.duration_s for step in event.steps)
