"""The ready runs that wait for cards, in one heap for each kind of demand."""

from heapq import heappop, heappush

from npuflow.scheduling.card_slots import Demand

Entry = tuple[int, int]  # rank, case


class WaitingRuns(dict[Demand, list[Entry]]):
    """If the first run of a heap finds no slots, no other does. No heap is empty."""

    def push(self, demand: Demand, entry: Entry) -> None:
        heappush(self.setdefault(demand, []), entry)

    def remove(self, demand: Demand, index: int = 0) -> Entry:
        heap = self[demand]
        entry = heap[index]
        while index:  # Each parent moves down, which leaves a copy of the first on top.
            parent = (index - 1) // 2
            heap[index], index = heap[parent], parent
        heappop(heap)
        if not heap:
            del self[demand]
        return entry
