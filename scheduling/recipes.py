"""Draft a good plan in one pass, from a few numbers that the search then varies.

Whenever a build worker falls free, it takes the first of these that applies:
1. an urgent case, whose remaining path only just fits before the end;
2. the best feeder, a short build with a long run, if the cards are short of work;
3. the case with the longest remaining path, which leaves the short ones for the end.

With the cards always short this is close to Johnson's rule, and with them never short it is
longest path first. The draft's clock ignores the wait for a card: the simulator is the judge.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from heapq import heappop, heappush, heapreplace
from math import inf
from random import Random
from typing import NamedTuple, Self

from npuflow.scheduling.graph import priorities
from npuflow.scheduling.paths import remaining
from npuflow.scheduling.precedence import required_order
from npuflow.scheduling.workload import BUILD, RUN, VERIFY, Plan, Pools, Workload


class Recipe(NamedTuple):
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

    @classmethod
    def drawn(cls, rng: Random) -> Self:
        return cls(
            margin=1.25 * 3.5 ** rng.random(),
            reserve=0.6 * rng.random() ** 1.5,
            urgent_share=rng.uniform(0.4, 1.0),
            run_weight=rng.uniform(0.2, 1.3),
            queue_factor=5 ** rng.random(),
        )


class Drafter:
    def __init__(self, workload: Workload, pools: Pools, end_s: float) -> None:
        """`end_s` is the end to aim for."""
        self._workload = workload
        self._jobs = min(pools.jobs, len(workload))
        self._end_s = end_s
        self._feed_s = _busiest_later_pool(workload, pools)
        tail_s = [path[VERIFY] for path in remaining(workload)]
        self._run_order = descending(_run_priorities(workload, pools, tail_s))
        self._verify_order = descending(tail_s)

    def plan(self, recipe: Recipe) -> Plan:
        return Plan(self._build_order(recipe), self._run_order, self._verify_order)

    def _build_order(self, recipe: Recipe) -> list[int]:
        workload, end_s = self._workload, self._end_s
        stretched = [(b, r * recipe.queue_factor, v) for b, r, v in workload.seconds]
        path_s = priorities(replace(workload, seconds=stretched))
        ready = _ReadyBuilds(workload, path_s, self._feeder_keys(recipe))
        workers = [0.0] * self._jobs
        urgent_ends: list[float] = []
        feeds: list[tuple[float, float]] = []
        unfed_s = sum(self._feed_s)
        now_s = 0.0
        front: list[int] = []
        order: list[int] = []
        for _ in range(len(workload)):
            now_s, longest, feeder = ready.best_from(max(now_s, workers[0]))
            fed_at_s = now_s + workload.seconds[feeder][BUILD]
            while feeds and feeds[0][0] <= fed_at_s:
                unfed_s -= heappop(feeds)[1]
            while urgent_ends and urgent_ends[0] <= now_s:
                heappop(urgent_ends)

            short = fed_at_s + (1 + recipe.reserve) * unfed_s > end_s
            due_s = end_s - recipe.margin * path_s[longest]
            urgent = now_s >= due_s and len(urgent_ends) < recipe.urgent_share * self._jobs
            case = feeder if short and not urgent else longest

            built_s = now_s + workload.seconds[case][BUILD]
            heapreplace(workers, built_s)
            if urgent:
                heappush(urgent_ends, built_s)
            # A case with `after` edges may not be able to run until the last moment.
            runs_at_s = built_s - now_s + end_s - path_s[case] if workload.after[case] else built_s
            heappush(feeds, (runs_at_s, self._feed_s[case]))
            # A link of a tight chain must get the next free worker, whenever it falls ready.
            tight = urgent and workload.needs[case] and ready.since_s[case] >= due_s
            (front if tight else order).append(case)
            ready.take(case, now_s)
        return required_order(front + order, workload.needs)

    def _feeder_keys(self, recipe: Recipe) -> list[float]:
        cases = zip(self._workload.seconds, self._feed_s, self._workload.after, strict=True)
        return [
            times[BUILD] / feed_s**recipe.run_weight if feed_s and not after else inf
            for times, feed_s, after in cases
        ]


class _ReadyBuilds:
    """The cases whose `needs` would have ended, by longest path and by best feeder."""

    def __init__(
        self, workload: Workload, path_s: Sequence[float], feeder_keys: Sequence[float]
    ) -> None:
        self.since_s = [0.0] * len(workload)
        self._workload = workload
        self._path_s = path_s
        self._feeder_keys = feeder_keys
        self._needs_left = list(map(len, workload.needs))
        self._coming = [(0.0, case) for case, left in enumerate(self._needs_left) if not left]
        self._longest: list[tuple[float, int]] = []
        self._feeders: list[tuple[float, int]] = []
        self._ready: set[int] = set()

    def best_from(self, now_s: float) -> tuple[float, int, int]:
        """The first time from `now_s` at which a case is ready, and the best of each kind then."""
        if not self._ready:
            now_s = max(now_s, self._coming[0][0])
        while self._coming and self._coming[0][0] <= now_s:
            case = heappop(self._coming)[1]
            self._ready.add(case)
            heappush(self._longest, (-self._path_s[case], case))
            heappush(self._feeders, (self._feeder_keys[case], case))
        for heap in (self._longest, self._feeders):
            while heap[0][1] not in self._ready:
                heappop(heap)
        return now_s, self._longest[0][1], self._feeders[0][1]

    def take(self, case: int, now_s: float) -> None:
        self._ready.remove(case)
        for dependent in self._workload.dependents[case]:
            ended_s = now_s + sum(self._workload.seconds[case])
            self.since_s[dependent] = max(self.since_s[dependent], ended_s)
            self._needs_left[dependent] -= 1
            if not self._needs_left[dependent]:
                heappush(self._coming, (self.since_s[dependent], dependent))


def descending(values: Sequence[float]) -> list[int]:
    """The cases by their value, ties in the suite's order."""
    return sorted(range(len(values)), key=values.__getitem__, reverse=True)


def _busiest_later_pool(workload: Workload, pools: Pools) -> list[float]:
    """What each case adds to the time of the pool that builds must keep fed: mostly the cards."""
    cases = list(zip(workload.seconds, workload.uses_card, strict=True))
    return max(
        [times[RUN] / max(pools.cards * pools.slots, 1) if card else 0.0 for times, card in cases],
        [0.0 if card else times[RUN] / pools.cpu_slots for times, card in cases],
        [times[VERIFY] / pools.jobs for times, _ in cases],
        key=sum,
    )


def _run_priorities(workload: Workload, pools: Pools, tail_s: Sequence[float]) -> list[float]:
    """What follows a run, plus the part of the run itself that other cards cannot share.

    So long runs go early and short ones even out the end. A group counts as one long run.
    """
    group_s: defaultdict[str | None, float] = defaultdict(float)
    for group, times in zip(workload.groups, workload.seconds, strict=True):
        group_s[group] += times[RUN]
    found = []
    for case, group in enumerate(workload.groups):
        own_s = workload.seconds[case][RUN]
        width = pools.cards * pools.slots if workload.uses_card[case] else pools.cpu_slots
        if group and workload.uses_card[case]:
            own_s = max(own_s, group_s[group] / pools.slots)
        found.append(tail_s[case] + own_s * (1 - 1 / max(width, 1)))
    return found
