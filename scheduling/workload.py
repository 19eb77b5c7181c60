"""What is scheduled (a workload), on what (pools), and how (a plan).

Cases are numbered in the suite's order and stages are 0, 1 and 2, because the planner simulates a
workload many times over.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from npuflow.suites.case import Case

BUILD, RUN, VERIFY = range(3)

Edges = Sequence[Sequence[int]]


@dataclass(frozen=True, slots=True)
class Estimate:
    """What a case is expected to take."""

    build_s: float = 0.0
    run_s: float = 0.0
    verify_s: float = 0.0
    memory_bytes: int = 0
    """The peak of its build."""

    def of_stages(self, has_stage: tuple[bool, bool, bool]) -> tuple[float, float, float]:
        """The seconds by stage, with 0 for one that is left out."""
        build, run, verify = has_stage
        return self.build_s * build, self.run_s * run, self.verify_s * verify


@dataclass(frozen=True, slots=True)
class Pools:
    jobs: int
    """Build workers, and as many verify workers."""
    cards: int
    slots: int = 1
    """Runs at once on each card. Slot `s` of a run belongs to card `s // slots`."""
    cpu_slots: int = 1
    """Runs at once of the cases that use no card."""
    memory_bytes: int | None = None
    """The budget of all builds together."""


@dataclass(frozen=True)
class Workload:
    """Each field has one entry per case."""

    ids: Sequence[str]
    seconds: Sequence[tuple[float, float, float]]
    """By stage; 0 for a stage that is left out."""
    has_stage: Sequence[tuple[bool, bool, bool]]
    needs: Edges
    after: Edges
    groups: Sequence[str | None]
    uses_card: Sequence[bool]
    memory_bytes: Sequence[int]

    @classmethod
    def of(cls, cases: Sequence[Case], estimates: Mapping[str, Estimate]) -> Self:
        """Edges to cases outside `cases` are dropped. A case with no estimate takes no time."""
        number = {case.id: index for index, case in enumerate(cases)}
        known = [estimates.get(case.id, Estimate()) for case in cases]
        has_stage = [(bool(case.build), bool(case.run), bool(case.verify)) for case in cases]
        return cls(
            ids=list(number),
            seconds=[e.of_stages(has) for e, has in zip(known, has_stage, strict=True)],
            has_stage=has_stage,
            needs=[numbered(case.needs, number) for case in cases],
            after=[numbered(case.after, number) for case in cases],
            groups=[case.group for case in cases],
            uses_card=[case.uses_card for case in cases],
            memory_bytes=[
                estimate.memory_bytes if case.memory_bytes is None else case.memory_bytes
                for case, estimate in zip(cases, known, strict=True)
            ],
        )

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def dependents(self) -> Edges:
        """The cases that name each case in `needs`."""
        return _reversed(self.needs)

    @cached_property
    def followers(self) -> Edges:
        """The cases that name each case in `after`."""
        return _reversed(self.after)


def numbered(ids: Sequence[str], number: Mapping[str, int]) -> tuple[int, ...]:
    """Each once, less those that have no number."""
    return tuple(number[other] for other in dict.fromkeys(ids) if other in number)


def _reversed(edges: Edges) -> Edges:
    reverse: list[list[int]] = [[] for _ in edges]
    for case, others in enumerate(edges):
        for other in others:
            reverse[other].append(case)
    return reverse


@dataclass(frozen=True, slots=True)
class Batch:
    """Cases that share Prefect tasks. Each is still dispatched, logged and judged on its own."""

    cases: tuple[int, ...]
    by_stage: bool
    """Independent cases make one task per stage; cases joined by edges make a single task."""
    mode: str
    """What formed it: a Sarkar mode, or "PACKING"."""


@dataclass(frozen=True, slots=True)
class Plan:
    order: Sequence[int]
    """Every case, in the order in which workers take the builds that are ready."""
    run_order: Sequence[int] | None = None
    """The same for runs. None serves them as they get ready."""
    verify_order: Sequence[int] | None = None
    batches: Sequence[Batch] = ()
