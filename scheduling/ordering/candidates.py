"""Draft a build order in one pass, from a few numbers that `auto` varies.

Whenever a build worker falls free, it takes the first of these that applies:
1. the shortest build, if a link of a critical chain is about to want a worker;
2. an urgent case, whose remaining path only just fits before the end;
3. the best feeder, a short build with a long run, if the cards are short of work;
4. the case with the longest remaining path, which leaves the short ones for the end.

With the cards always short this is close to Johnson's rule, and with them never short it is
longest path first. The draft's clock ignores the wait for a card: the simulator is the judge.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from heapq import heappop, heappush, heapreplace
from itertools import cycle
from math import inf
from random import Random
from typing import NamedTuple, Self

from npuflow.scheduling.graph import priorities
from npuflow.scheduling.paths import remaining
from npuflow.scheduling.topological_order import required_order
from npuflow.scheduling.workload import BUILD, RUN, VERIFY, Plan, Pools, Workload

_LONGEST, _FEEDER, _SHORTEST = range(3)


class Weights(NamedTuple):
    margin: float = 2.0
    """A case is urgent once this multiple of its remaining path no longer fits."""
    reserve: float = 0.2
    """The cards are short unless the runs yet to be built would fit with this share to spare."""
    urgent_share: float = 0.8
    """While the cards are short, the share of the workers that urgent cases may hold."""
    run_weight: float = 0.9
    """Feeders go by build time over this power of the run time."""
    queue_factor: float = 2.0
    """Paths count each run this many times over, for the wait that it meets and causes."""
    window: float = 0.15
    """How far from its expected time a critical link may fall ready, as a share of that time."""

    @classmethod
    def drawn(cls, rng: Random) -> Self:
        return cls(
            margin=1.25 * 3.5 ** rng.random(),
            reserve=0.6 * rng.random() ** 1.5,
            urgent_share=rng.uniform(0.4, 1.0),
            run_weight=rng.uniform(0.2, 1.3),
            queue_factor=5 ** rng.random(),
            window=max(0.0, rng.uniform(-0.15, 0.3)),
        )


class Candidates:
    def __init__(self, workload: Workload, pools: Pools, end_s: float) -> None:
        """`end_s` is the end to aim for."""
        self._workload = workload
        self._jobs = min(pools.jobs, len(workload))
        self._end_s = end_s
        self._feed_s = _busiest_later_pool(workload, pools)
        tail_s = [path[VERIFY] for path in remaining(workload)]
        self._run_orders = _run_orders(workload, _run_priorities(workload, pools, tail_s))
        self._verify_order = descending(tail_s)

    def plans(self, all_weights: Iterable[Weights]) -> list[Plan]:
        """One for each of the weights, less those that come out the same."""
        workload, found = self._workload, {}
        for weights, run_order in zip(all_weights, cycle(self._run_orders)):
            order = _Draft(workload, self._jobs, self._end_s, self._feed_s, weights).build_order()
            found[tuple(order), id(run_order)] = Plan(order, run_order, self._verify_order)
        plans = list(found.values())
        if workload.has_mixed_sizes:
            # Where builds are quick, it is they that decide which runs start first.
            plans += [
                Plan(required_order(order, workload.needs), order, self._verify_order)
                for order in self._run_orders[: len(plans)]
            ]
        return plans


class _Draft:
    def __init__(
        self, workload: Workload, jobs: int, end_s: float, feed_s: Sequence[float], weights: Weights
    ) -> None:
        """`feed_s` is what each case adds to the time of the cards."""
        self._workload = workload
        self._end_s = end_s
        self._feed_s = feed_s
        self._weights = weights
        stretched = [(b, r * weights.queue_factor, v) for b, r, v in workload.seconds]
        self._path_s = priorities(workload.with_seconds(stretched))
        self._build_s = [times[BUILD] for times in workload.seconds]
        feeder_keys = [
            build_s / own_s**weights.run_weight if own_s and not after else inf
            for build_s, own_s, after in zip(self._build_s, feed_s, workload.after, strict=True)
        ]
        keys = ([-path_s for path_s in self._path_s], feeder_keys, self._build_s)
        self._ready = _ReadyBuilds(workload, keys)
        self._now_s = 0.0
        self._unfed_s = sum(feed_s)
        # Heaps of times: of workers, urgent builds, runs getting ready, and critical links.
        self._workers = [0.0] * jobs
        self._urgent_ends: list[float] = []
        self._feeds: list[tuple[float, float]] = []
        self._links: list[float] = []

    def build_order(self) -> list[int]:
        front: list[int] = []
        order: list[int] = []
        for _ in range(len(self._workload)):
            self._now_s = self._ready.first_time_from(max(self._now_s, self._workers[0]))
            case = self._choose()
            # A link of a tight chain must get the next free worker, whenever it falls ready.
            tight = self._workload.needs[case] and self._ready.since_s[case] >= self._due_s(case)
            (front if tight else order).append(case)
            self._start(case)
        return required_order(front + order, self._workload.needs)

    def _choose(self) -> int:
        longest, feeder = self._ready.best(_LONGEST), self._ready.best(_FEEDER)
        if self._link_is_near() and self._now_s + self._path_s[longest] < self._end_s:
            return self._ready.best(_SHORTEST)
        while self._urgent_ends and self._urgent_ends[0] <= self._now_s:
            heappop(self._urgent_ends)
        has_room = len(self._urgent_ends) < self._weights.urgent_share * len(self._workers)
        if has_room and self._now_s >= self._due_s(longest):
            heappush(self._urgent_ends, self._now_s + self._build_s[longest])
            return longest
        return feeder if self._cards_are_short(self._now_s + self._build_s[feeder]) else longest

    def _start(self, case: int) -> None:
        now_s, build_s = self._now_s, self._build_s[case]
        heapreplace(self._workers, now_s + build_s)
        # A case with `after` edges may not be able to run until the last moment.
        from_s = self._end_s - self._path_s[case] if self._workload.after[case] else now_s
        heappush(self._feeds, (from_s + build_s, self._feed_s[case]))
        for dependent in self._ready.take(case, now_s):
            if (ready_s := self._ready.since_s[dependent]) + self._path_s[dependent] >= self._end_s:
                heappush(self._links, ready_s)

    def _due_s(self, case: int) -> float:
        return self._end_s - self._weights.margin * self._path_s[case]

    def _cards_are_short(self, at_s: float) -> bool:
        while self._feeds and self._feeds[0][0] <= at_s:
            self._unfed_s -= heappop(self._feeds)[1]
        return at_s + (1 + self._weights.reserve) * self._unfed_s > self._end_s

    def _link_is_near(self) -> bool:
        links, window = self._links, self._weights.window
        while links and links[0] * (1 + window) <= self._now_s:
            heappop(links)
        return bool(links) and links[0] * (1 - window) < self._now_s


class _ReadyBuilds:
    """The cases whose `needs` would have ended, sorted by several keys at once."""

    def __init__(self, workload: Workload, keys: Sequence[Sequence[float]]) -> None:
        self.since_s = [0.0] * len(workload)
        self._workload = workload
        self._keys = keys
        self._needs_left = list(map(len, workload.needs))
        self._coming = [(0.0, case) for case, left in enumerate(self._needs_left) if not left]
        self._heaps: list[list[tuple[float, int]]] = [[] for _ in keys]
        self._ready: set[int] = set()

    def first_time_from(self, now_s: float) -> float:
        """Move on to the first time at which some case is ready."""
        if not self._ready:
            now_s = max(now_s, self._coming[0][0])
        while self._coming and self._coming[0][0] <= now_s:
            case = heappop(self._coming)[1]
            self._ready.add(case)
            for heap, keys in zip(self._heaps, self._keys, strict=True):
                heappush(heap, (keys[case], case))
        return now_s

    def best(self, key: int) -> int:
        heap = self._heaps[key]
        while heap[0][1] not in self._ready:
            heappop(heap)
        return heap[0][1]

    def take(self, case: int, now_s: float) -> list[int]:
        """Return the dependents for which this was the last of their `needs` to start."""
        self._ready.remove(case)
        released = []
        for dependent in self._workload.dependents[case]:
            ended_s = now_s + sum(self._workload.seconds[case])
            self.since_s[dependent] = max(self.since_s[dependent], ended_s)
            self._needs_left[dependent] -= 1
            if not self._needs_left[dependent]:
                heappush(self._coming, (self.since_s[dependent], dependent))
                released.append(dependent)
        return released


def descending(values: Sequence[float] | Sequence[tuple[float, ...]]) -> list[int]:
    """The cases by their value, ties in the suite's order."""
    return sorted(range(len(values)), key=values.__getitem__, reverse=True)


def _busiest_later_pool(workload: Workload, pools: Pools) -> list[float]:
    """What each case adds to the time of the pool that builds must keep fed: mostly the cards."""
    runs = [
        (times[RUN] * workload.slots_taken(case, pools), workload.uses_card[case])
        for case, times in enumerate(workload.seconds)
    ]
    return max(
        [run_s / max(pools.cards * pools.slots, 1) if card else 0.0 for run_s, card in runs],
        [0.0 if card else run_s / pools.cpu_slots for run_s, card in runs],
        [times[VERIFY] / pools.jobs for times in workload.seconds],
        key=sum,
    )


def _run_priorities(workload: Workload, pools: Pools, tail_s: Sequence[float]) -> list[float]:
    """What follows a run, plus the part of the run itself that other cards cannot share.

    So long runs go early and short ones even out the end. The runs of a group count as one long
    run, and so do those that share a lock.
    """
    group_s: defaultdict[str | None, float] = defaultdict(float)
    for group, times in zip(workload.groups, workload.seconds, strict=True):
        group_s[group] += times[RUN]
    lock_s: defaultdict[str, float] = defaultdict(float)
    for case, names in workload.locks.items():
        for name in names:
            lock_s[name] += workload.seconds[case][RUN]
    found = []
    for case, group in enumerate(workload.groups):
        own_s = workload.seconds[case][RUN]
        width = pools.cards * pools.slots if workload.uses_card[case] else pools.cpu_slots
        if group and workload.uses_card[case]:
            own_s = max(own_s, group_s[group] / pools.slots)
        if case in workload.locks:
            own_s = max(own_s, *(lock_s[name] for name in workload.locks[case]))
        found.append(tail_s[case] + own_s * (1 - 1 / max(width, 1)))
    return found


def _run_orders(workload: Workload, priority: Sequence[float]) -> list[list[int]]:
    """Larger runs leave gaps that smaller ones can fill, but not the other way round. So with
    mixed sizes the orders go from widest first to longest first."""
    if not workload.has_mixed_sizes:
        return [descending(priority)]
    pairs = [(size or 1, own) for size, own in zip(workload.cards, priority, strict=True)]
    by_area = (descending([size**power * own for size, own in pairs]) for power in (2, 1, 0))
    return [descending(pairs), *by_area]
