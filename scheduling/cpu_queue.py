"""The ready runs that use no card."""

from heapq import heappop, heappush

from npuflow.scheduling.named_locks import NamedLocks, Names
from npuflow.scheduling.workload import NO_SLOT, RUN, Start, Workload


class CpuQueue:
    """No narrower run overtakes one that waits for slots, or a wide one could wait for ever."""

    def __init__(self, workload: Workload, slots: int, locks: NamedLocks) -> None:
        self.workload = workload
        self.free = self._slots = slots
        self.waiting: dict[Names, list[tuple[int, int]]] = {}
        """Heaps of ranks and cases. A run that is found blocked moves to that of its locks."""
        self._locks = locks

    def add(self, case: int, rank: int) -> None:
        heappush(self.waiting.setdefault((), []), (rank, case))

    def would_start(self, case: int) -> bool:
        return () not in self.waiting and self._width(case) <= self.free

    def take(self) -> list[Start]:
        taken: list[Start] = []
        locks = self._locks
        while self.free and not locks.exclusive:
            firsts = [(heap[0], key) for key, heap in self.waiting.items() if not locks.block(key)]
            if not firsts:
                break
            (rank, case), key = min(firsts)
            names = self.workload.locks.get(case, ())
            blocked = locks.block(names)
            if not blocked and self._width(case) > self.free:
                break
            heappop(self.waiting[key])
            if not self.waiting[key]:
                del self.waiting[key]
            if blocked or not locks.acquire(names):
                heappush(self.waiting.setdefault(names, []), (rank, case))
            else:
                locks.runs += 1
                self.free -= self._width(case)
                taken.append((case, RUN, NO_SLOT))
        return taken

    def run_ended(self, case: int) -> None:
        self.free += self._width(case)

    def _width(self, case: int) -> int:
        return min(self.workload.cpu_slots.get(case, 1), self._slots)
