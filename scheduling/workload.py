"""What is scheduled (a workload), on what (pools), and how (a plan).

Cases are numbered in the suite's order and stages are 0, 1 and 2, because the planner simulates a
workload many times over.
"""

from collections.abc import Iterator, Mapping, Sequence, Set
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol, Self

from npuflow.scheduling.topological_order import Edges, required_order
from npuflow.suites.case import Case
from npuflow.suites.frozen import frozen

BUILD, RUN, VERIFY = range(3)

NO_SLOT = -1

Seconds = Sequence[tuple[float, float, float]]
"""By case and stage."""

Start = tuple[int, int, int]
"""A case, its stage, and the lowest card slot that it takes or NO_SLOT."""

_NO_TIME = (0.0, 0.0, 0.0)

SERIAL = ""
"""Among a case's locks, this says that no other run may overlap its own."""


@frozen()
class Estimate:
    """What a case is expected to take."""

    build_s: float = 0.0
    run_s: float = 0.0
    verify_s: float = 0.0
    memory_bytes: int = 0
    """The peak of its build."""
    device_memory_bytes: int = 0
    """The peak of its run, on each of its cards."""
    runs_alone: bool = False
    """Whether it has been seen to fail because of its neighbours, and would again."""

    def of_stages(self, has_stage: tuple[bool, bool, bool]) -> tuple[float, float, float]:
        """The seconds by stage, with 0 for one that is left out."""
        build, run, verify = has_stage
        if not (self.build_s or self.run_s or self.verify_s):
            return _NO_TIME
        return self.build_s * build, self.run_s * run, self.verify_s * verify


@frozen()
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
    numbers: tuple[int, ...] = ()
    """Each card's physical number. Without them, the cards count from 0."""
    boards: tuple[int, ...] = ()
    """Each card's board, where a board has several chips."""
    card_free_bytes: tuple[int, ...] = ()
    """Each card's free memory, or 0 where that is not known."""
    workers: int | None = None
    """The slots of all cards together that take runs, if not all. Each card has at least one."""
    slots_adapt: bool = False
    """Whether `slots` is only the most, and the run finds how many of them help."""


class Schedulable(Protocol):
    """What a case of a suite and a case of a journal have in common."""

    @property
    def id(self) -> str: ...
    @property
    def needs(self) -> Sequence[str]: ...
    @property
    def after(self) -> Sequence[str]: ...
    @property
    def group(self) -> str | None: ...
    @property
    def cards(self) -> float: ...
    @property
    def needs_whole_cards(self) -> bool: ...
    @property
    def locks(self) -> Sequence[str]: ...
    @property
    def serial(self) -> bool: ...
    @property
    def builds_last(self) -> bool: ...
    @property
    def cpu_slots(self) -> int: ...
    @property
    def sequence(self) -> str | None: ...
    @property
    def splittable(self) -> bool: ...


@dataclass(frozen=True)
class Workload:
    """Each sequence has one entry per case. The mappings leave out the ordinary cases."""

    ids: Sequence[str] = ()
    seconds: Seconds = ()
    """By stage; 0 for a stage that is left out."""
    has_stage: Sequence[tuple[bool, bool, bool]] = ()
    needs: Edges = ()
    after: Edges = ()
    groups: Sequence[str | None] = ()
    cards: Sequence[float] = ()
    """What the run takes: a number of cards, a share of one, or 0 for the CPU."""
    memory_bytes: Sequence[int] = ()
    unshared: Set[int] = frozenset()
    """The cases that take every slot of their cards."""
    last_builds: Set[int] = frozenset()
    """The cases whose builds start after all others that are ready."""
    device_bytes: Mapping[int, int] = field(default_factory=dict)
    alone: Set[int] = frozenset()
    """The cases that have no other run beside them."""
    locks: Mapping[int, tuple[str, ...]] = field(default_factory=dict)
    cpu_slots: Mapping[int, int] = field(default_factory=dict)
    sequences: Mapping[int, str] = field(default_factory=dict)
    splittable: Set[str] = frozenset()
    """The names of the sequences that may be cut."""

    @classmethod
    def of(cls, cases: Sequence[Case], estimates: Mapping[str, Estimate]) -> Self:
        """Edges to cases outside `cases` are dropped. A case with no estimate takes no time."""
        return cls().plus(cases, *_stages_and_estimates(cases, estimates))

    def plus(
        self,
        cases: Sequence[Schedulable],
        has_stage: Sequence[tuple[bool, bool, bool]],
        estimates: Sequence[Estimate],
    ) -> Self:
        """With `cases` at the end."""
        ids = [*self.ids, *(case.id for case in cases)]
        has_edges = any(case.needs or case.after for case in cases)
        number = {case_id: index for index, case_id in enumerate(ids)} if has_edges else {}
        runs = [
            (n, case) for n, case in enumerate(cases, len(self)) if has_stage[n - len(self)][RUN]
        ]
        locks = {n: _locks_of(case) for n, case in runs if case.locks or case.serial}
        last_builds = (n for n, case in enumerate(cases, len(self)) if case.builds_last)
        needs = {n: size for n, _ in runs if (size := estimates[n - len(self)].device_memory_bytes)}
        return type(self)(
            ids=ids,
            seconds=[*self.seconds, *map(Estimate.of_stages, estimates, has_stage)],
            has_stage=[*self.has_stage, *has_stage],
            needs=[*self.needs, *(numbered(case.needs, number) for case in cases)],
            after=[*self.after, *(numbered(case.after, number) for case in cases)],
            groups=[*self.groups, *(case.group for case in cases)],
            cards=[*self.cards, *map(_size_of, cases)],
            memory_bytes=[*self.memory_bytes, *(estimate.memory_bytes for estimate in estimates)],
            unshared={*self.unshared, *(n for n, c in runs if c.needs_whole_cards and c.cards)},
            last_builds={*self.last_builds, *last_builds},
            device_bytes={**self.device_bytes, **needs},
            alone={*self.alone, *(n for n, _ in runs if estimates[n - len(self)].runs_alone)},
            locks={**self.locks, **locks},
            cpu_slots={**self.cpu_slots, **{n: c.cpu_slots for n, c in runs if c.cpu_slots > 1}},
            sequences={**self.sequences, **{n: c.sequence for n, c in runs if c.sequence}},
            splittable={*self.splittable, *(c.sequence or "" for _, c in runs if c.splittable)},
        )

    def replacing(
        self, placeholder: int, cases: Sequence[Case], estimates: Mapping[str, Estimate]
    ) -> Self:
        """With `cases` at the end. Each edge to `placeholder` leads to all of them too."""
        grown = self.plus(cases, *_stages_and_estimates(cases, estimates))
        added = range(len(self), len(grown))

        def rewired(edges: Edges) -> Edges:
            old = [(*own, *added) if placeholder in own else own for own in edges[: len(self)]]
            return old + [tuple(o for o in edges[case] if o != placeholder) for case in added]

        return replace(grown, needs=rewired(grown.needs), after=rewired(grown.after))

    def estimates(self) -> Iterator[tuple[str, Estimate]]:
        """By id. Where no timing is known, only those of the cases with a need for memory."""
        is_timed = any(map(any, self.seconds))
        for case, name in enumerate(self.ids):
            needs = self.memory_bytes[case], self.device_bytes.get(case, 0), case in self.alone
            if is_timed or any(needs):
                yield name, Estimate(*self.seconds[case], *needs)

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def uses_card(self) -> Sequence[bool]:
        return [cards > 0 for cards in self.cards]

    @cached_property
    def has_mixed_sizes(self) -> bool:
        return len(set(self.cards) - {0}) > 1

    def slots_taken(self, case: int, pools: Pools) -> float:
        """By its run, of the cards' slots or else of the CPU's."""
        if size := self.cards[case]:
            return size * pools.slots if case in self.unshared else size
        return min(self.cpu_slots.get(case, 1), pools.cpu_slots)

    @cached_property
    def prerequisites(self) -> Edges:
        """`needs` and `after` together."""
        return [(*needs, *after) for needs, after in zip(self.needs, self.after, strict=True)]

    @cached_property
    def topological_order(self) -> Sequence[int]:
        """As near to the suite's order as the edges allow. A cycle raises ValueError."""
        return required_order(range(len(self)), self.prerequisites)

    def with_seconds(self, seconds: Seconds) -> Self:
        """A copy that keeps what has been worked out from the edges."""
        other = copy(self)
        vars(other)["seconds"] = seconds
        return other

    def with_own_sizes(self) -> Self:
        """A copy that may be resized."""
        other = copy(self)
        vars(other)["cards"] = list(self.cards)
        return other

    def resize(self, case: int, cards: float) -> None:
        vars(self)["cards"][case] = cards
        vars(self).pop("has_mixed_sizes", None)

    def with_split_sequences(self) -> Self:
        return replace(self, splittable=set(self.sequences.values()))

    def with_nominal_times(self) -> Self:
        """Give a second per stage to the cases with no timings."""
        pairs = zip(self.seconds, self.has_stage, strict=True)
        return self.with_seconds([known if any(known) else has for known, has in pairs])

    @cached_property
    def dependents(self) -> Edges:
        """The cases that name each case in `needs`."""
        return _reversed(self.needs)

    @cached_property
    def followers(self) -> Edges:
        """The cases that name each case in `after`."""
        return _reversed(self.after)


def _stages_and_estimates(
    cases: Sequence[Case], estimates: Mapping[str, Estimate]
) -> tuple[list[tuple[bool, bool, bool]], list[Estimate]]:
    unknown = Estimate()

    def estimate_of(case: Case) -> Estimate:
        known = estimates.get(case.id, unknown)
        return (
            known if case.memory_bytes is None else replace(known, memory_bytes=case.memory_bytes)
        )

    return [case.has_stage for case in cases], [estimate_of(case) for case in cases]


def _size_of(case: Schedulable) -> float:
    return 1 if case.needs_whole_cards and 0 < case.cards < 1 else case.cards


def _locks_of(case: Schedulable) -> tuple[str, ...]:
    return tuple(sorted({*case.locks, SERIAL} if case.serial else {*case.locks}))


def numbered(ids: Sequence[str], number: Mapping[str, int]) -> tuple[int, ...]:
    """Each once, less those that have no number."""
    return tuple(number[other] for other in dict.fromkeys(ids) if other in number) if ids else ()


def _reversed(edges: Edges) -> Edges:
    reverse: dict[int, list[int]] = {}
    for case, others in enumerate(edges):
        for other in others:
            reverse.setdefault(other, []).append(case)
    return [reverse.get(case, ()) for case in range(len(edges))]


@frozen()
class Batch:
    """Cases that share Prefect tasks. Each is still dispatched, logged and judged on its own."""

    cases: tuple[int, ...]
    by_stage: bool
    """Independent cases make one task per stage; cases joined by edges make a single task."""
    mode: str
    """What formed it: a Sarkar mode, or "PACKING"."""


@frozen()
class Plan:
    order: Sequence[int]
    """Every case, in the order in which workers take the builds that are ready."""
    run_order: Sequence[int] | None = None
    """The same for runs. None serves them as they get ready. A splittable sequence is cut
    wherever this order parts two of its cases."""
    verify_order: Sequence[int] | None = None
    batches: Sequence[Batch] = ()
