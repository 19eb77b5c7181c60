"""Plan a suite with sequences as a much smaller one, in which each sequence is a single case."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from npuflow.scheduling.topological_order import Edges
from npuflow.scheduling.workload import RUN, Plan, Workload

Pieces = Sequence[Sequence[int]]
"""Every case once. A case outside the sequences is a piece of its own."""


def pieces_of(workload: Workload, long_s: float) -> Pieces:
    """Splittable sequences are cut around each run of `long_s` or more, and between sizes.

    No other cut is needed, since an idle slot takes half of a piece when the time comes.
    """
    members: defaultdict[str | int, list[int]] = defaultdict(list)
    for case in workload.topological_order:
        members[workload.sequences.get(case, case)].append(case)

    def parts(cases: Sequence[int]) -> Iterator[list[int]]:
        def kind(case: int) -> tuple[float, int]:
            return workload.cards[case], case if workload.seconds[case][RUN] >= long_s else -1

        return (list(part) for _, part in groupby(cases, kind))

    return [
        part
        for name, cases in members.items()
        for part in (parts(cases) if name in workload.splittable else [cases])
    ]


def contracted(workload: Workload, pieces: Pieces) -> Workload:
    """One case for each piece. It is a rough model, and good only for finding an order."""
    number = {case: index for index, piece in enumerate(pieces) for case in piece}

    def edges(of_cases: Edges) -> Edges:
        return [
            tuple(sorted({number[other] for case in piece for other in of_cases[case]} - {index}))
            for index, piece in enumerate(pieces)
        ]

    def by_stage(values: Sequence[Sequence[float]], piece: Sequence[int]) -> Iterator[float]:
        return map(sum, zip(*(values[case] for case in piece), strict=True))

    model = Workload(
        ids=[workload.ids[piece[0]] for piece in pieces],
        seconds=[(b, r, v) for b, r, v in (by_stage(workload.seconds, p) for p in pieces)],
        has_stage=[
            (b > 0, r > 0, v > 0) for b, r, v in (by_stage(workload.has_stage, p) for p in pieces)
        ],
        needs=edges(workload.needs),
        after=edges(workload.after),
        groups=[workload.groups[piece[0]] for piece in pieces],
        cards=[max(workload.cards[case] for case in piece) for piece in pieces],
        memory_bytes=[max(workload.memory_bytes[case] for case in piece) for piece in pieces],
        unshared={number[case] for case in workload.unshared},
        locks={number[case]: names for case, names in workload.locks.items()},
        cpu_slots={number[case]: slots for case, slots in workload.cpu_slots.items()},
    )
    try:
        _ = model.topological_order
    except ValueError:  # Two files each have a test that waits for one in the other.
        return replace(model, needs=[()] * len(pieces), after=[()] * len(pieces))
    return model


def expanded(workload: Workload, pieces: Pieces, model: Workload, plan: Plan) -> Plan:
    """The plan of the contracted `model`, for the workload itself."""

    def evens_out_the_end(index: int) -> bool:
        piece = pieces[index]
        divisible = len(piece) > 1 and workload.sequences[piece[0]] in workload.splittable
        is_awaited = model.dependents[index] or model.followers[index]
        return divisible and not is_awaited and model.cards[index] <= 1

    def cases(order: Iterable[int]) -> list[int]:
        return [case for index in sorted(order, key=evens_out_the_end) for case in pieces[index]]

    return Plan(
        cases(plan.order),
        cases(plan.run_order or plan.order),
        plan.verify_order and cases(plan.verify_order),
    )
