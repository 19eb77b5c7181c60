"""Put every case behind the cases that it waits for."""

from collections.abc import Iterable, Sequence
from heapq import heappop, heappush

Edges = Sequence[Sequence[int]]


def required_order(order: Iterable[int], prerequisites: Edges) -> list[int]:
    """Repeatedly take the earliest case whose prerequisites within `order` are all placed."""
    listed = list(order)
    if not any(prerequisites[case] for case in listed):
        return listed
    unplaced = set(listed)
    placed: list[int] = []
    blocked_by: dict[int, list[int]] = {}
    left: dict[int, int] = {}
    for position, case in enumerate(listed):
        if blockers := [other for other in prerequisites[case] if other in unplaced]:
            left[position] = len(blockers)
            for other in blockers:
                blocked_by.setdefault(other, []).append(position)
            continue
        ready = [position]
        while ready:
            placed.append(taken := listed[heappop(ready)])
            unplaced.remove(taken)
            for waiting in blocked_by.pop(taken, ()):
                left[waiting] -= 1
                if not left[waiting]:
                    heappush(ready, waiting)
    if unplaced:
        raise ValueError("the edges form a cycle")
    return placed
