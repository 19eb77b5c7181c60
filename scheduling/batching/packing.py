"""Fill batches with cases that run at about the same time, and keep their graph acyclic."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf

from npuflow.scheduling.timeline import Timeline
from npuflow.scheduling.topological_order import required_order
from npuflow.scheduling.workload import Batch, Workload

PACKING = "PACKING"

_OPEN_BINS = 8
"""How many of the latest bins of its size of run a part may join. This keeps packing linear."""

_Hull = dict[int, tuple[float, float]]
"""The first start and last end of each of a batch's tasks, by stage."""


@dataclass(slots=True)
class _Part:
    """What is packed whole: a batch formed earlier, or a case that is in none."""

    batch: Batch
    weight_s: float
    hull: _Hull
    parents: list[int]


@dataclass(slots=True)
class _Bin:
    rank: int
    one_task: bool
    parts: list[Batch] = field(default_factory=list)
    weight_s: float = 0.0
    hull: _Hull = field(default_factory=dict)

    def suits(self, floor: float, one_task: bool) -> bool:
        """Whether a part whose highest parent has the rank `floor` belongs here."""
        if self.rank == floor:
            return self.one_task
        return self.rank > floor and self.one_task == one_task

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
        self._order = required_order(
            range(len(self._parts)), [part.parents for part in self._parts]
        )

    def pack(
        self, limit_s: float, gap_s: float = inf, *, across_edges: bool = False
    ) -> list[list[Batch]]:
        """The parts of each bin, which weighs at most `limit_s` unless it has only one.

        A part joins a bin only within `gap_s` of its commands. A bin of independent cases takes no
        dependent one, so that it keeps a task per stage, unless `across_edges`.
        """
        bins: list[_Bin] = []
        latest: dict[float, deque[_Bin]] = defaultdict(lambda: deque(maxlen=_OPEN_BINS))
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
            open_bins = latest[self._workload.cards[first]]
            for bin_ in open_bins:
                if (
                    bin_.weight_s + part.weight_s <= limit_s
                    and bin_.suits(floor, one_task)
                    and bin_.is_near(part.hull, gap_s)
                ):
                    break
            else:
                bin_ = _Bin(len(bins), one_task)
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
    independent = all(members.isdisjoint(workload.prerequisites[case]) for case in cases)
    return Batch(tuple(cases), independent, mode)


def _parts(workload: Workload, timeline: Timeline, batches: Sequence[Batch]) -> list[_Part]:
    """In order of first start."""
    given = {case: batch for batch in batches for case in batch.cases}
    parts: list[_Part] = []
    number: dict[int, int] = {}
    for case, stage, _, start_s, end_s, _ in timeline.spans:
        if case not in number:
            batch = given.get(case) or Batch((case,), True, PACKING)
            number.update(dict.fromkeys(batch.cases, len(parts)))
            parts.append(_Part(batch, 0.0, {}, []))
        part = parts[number[case]]
        part.weight_s += end_s - start_s
        _stretch(part.hull, stage if part.batch.by_stage else 0, start_s, end_s)
    for case, index in number.items():
        parents = (number[other] for other in workload.prerequisites[case])
        parts[index].parents += (parent for parent in parents if parent != index)
    return parts


def _stretch(hull: _Hull, stage: int, start_s: float, end_s: float) -> None:
    first_s, last_s = hull.get(stage, (start_s, end_s))
    hull[stage] = min(first_s, start_s), max(last_s, end_s)
