"""Fill batches with cases that run at about the same time, and keep their graph acyclic."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from math import inf

from npuflow.scheduling.timeline import Timeline
from npuflow.scheduling.workload import Batch, Workload

PACKING = "PACKING"

_OPEN_BINS = 8
"""How many of the latest bins of its kind a part may join. This keeps packing linear."""

_Hull = dict[int, tuple[float, float]]
"""The first start and last end of each of a batch's tasks, by stage."""


@dataclass(slots=True)
class _Part:
    """What is packed whole: a batch formed earlier, or a case that is in none."""

    batch: Batch
    weight_s: float
    hull: _Hull
    parents: set[int]


@dataclass(slots=True)
class _Bin:
    rank: int
    parts: list[Batch]
    weight_s: float
    hull: _Hull

    def is_near(self, hull: _Hull, gap_s: float) -> bool:
        for stage, (start_s, end_s) in hull.items():
            first_s, last_s = self.hull.get(stage, (start_s, end_s))
            if start_s - last_s > gap_s or first_s - end_s > gap_s:
                return False
        return True

    def add(self, part: _Part) -> None:
        self.parts.append(part.batch)
        self.weight_s += part.weight_s
        for stage, (start_s, end_s) in part.hull.items():
            _stretch(self.hull, stage, start_s, end_s)


class Packer:
    """Packs `batches`, and the `eligible` cases outside them, at any number of limits.

    Bins are ranked as they are opened, and a part never joins a bin ranked below one of its
    parents. So edges only climb, and no cycle can form.
    """

    def __init__(
        self,
        workload: Workload,
        timeline: Timeline,
        eligible: Sequence[bool],
        batches: Sequence[Batch] = (),
    ) -> None:
        self._workload = workload
        self._eligible = eligible
        self._parts = _parts(workload, timeline, batches)
        self._order = list(_topological(self._parts))

    def pack(
        self, limit_s: float, gap_s: float = inf, *, across_edges: bool = False
    ) -> list[list[Batch]]:
        """The parts of each bin, which weighs at most `limit_s` unless it has only one.

        A part joins a bin only within `gap_s` of its commands. Independent cases are kept apart
        from dependent ones, so as to keep a task per stage, unless `across_edges`.
        """
        bins: list[_Bin] = []
        latest: dict[tuple[bool, bool], deque[_Bin]] = defaultdict(lambda: deque(maxlen=_OPEN_BINS))
        ranks = [0.0] * len(self._parts)
        for index in self._order:
            part = self._parts[index]
            first = part.batch.cases[0]
            floor = max((ranks[parent] for parent in part.parents), default=-1)
            if not self._eligible[first]:
                # As low as it can be, between two bins, so that it closes few to its children.
                ranks[index] = floor // 1 + 0.5
                continue
            one_task = across_edges or not part.batch.by_stage
            open_bins = latest[self._workload.uses_card[first], one_task]
            for bin_ in open_bins:
                if (
                    bin_.weight_s + part.weight_s <= limit_s
                    and (bin_.rank > floor or (one_task and bin_.rank == floor))
                    and bin_.is_near(part.hull, gap_s)
                ):
                    break
            else:
                bin_ = _Bin(len(bins), [], 0.0, {})
                bins.append(bin_)
                open_bins.append(bin_)
            bin_.add(part)
            ranks[index] = bin_.rank
        return [bin_.parts for bin_ in bins]


def merged(workload: Workload, parts: Sequence[Batch]) -> Batch:
    """The parts as one batch, credited to the mode that made the most of its merges."""
    merges = Counter({PACKING: len(parts) - 1})
    for part in parts:
        merges[part.mode] += len(part.cases) - 1
    cases = [case for part in parts for case in part.cases]
    return batch_of(workload, cases, merges.most_common(1)[0][0])


def batch_of(workload: Workload, cases: Sequence[int], mode: str) -> Batch:
    members = set(cases)
    independent = all(members.isdisjoint(prerequisites(workload, case)) for case in cases)
    return Batch(tuple(cases), independent, mode)


def prerequisites(workload: Workload, case: int) -> tuple[int, ...]:
    return (*workload.needs[case], *workload.after[case])


def _parts(workload: Workload, timeline: Timeline, batches: Sequence[Batch]) -> list[_Part]:
    """In order of first start."""
    given = {case: batch for batch in batches for case in batch.cases}
    parts: list[_Part] = []
    number: dict[int, int] = {}
    for case, stage, _, start_s, end_s in timeline.spans:
        if case not in number:
            batch = given.get(case) or Batch((case,), True, PACKING)
            number.update(dict.fromkeys(batch.cases, len(parts)))
            parts.append(_Part(batch, 0.0, {}, set()))
        part = parts[number[case]]
        part.weight_s += end_s - start_s
        _stretch(part.hull, stage if part.batch.by_stage else 0, start_s, end_s)
    for case, index in number.items():
        parents = (number[other] for other in prerequisites(workload, case))
        parts[index].parents.update(parent for parent in parents if parent != index)
    return parts


def _topological(parts: Sequence[_Part]) -> Iterator[int]:
    """Each part after its parents, and otherwise in the order given."""
    children: list[list[int]] = [[] for _ in parts]
    for index, part in enumerate(parts):
        for parent in part.parents:
            children[parent].append(index)
    waiting = [len(part.parents) for part in parts]
    ready = [index for index, count in enumerate(waiting) if not count]
    heapify(ready)
    while ready:
        yield (index := heappop(ready))
        for child in children[index]:
            waiting[child] -= 1
            if not waiting[child]:
                heappush(ready, child)


def _stretch(hull: _Hull, stage: int, start_s: float, end_s: float) -> None:
    first_s, last_s = hull.get(stage, (start_s, end_s))
    hull[stage] = min(first_s, start_s), max(last_s, end_s)
