"""Put a workload to the Sarkar coarsener, which wants equal weights and knows nothing of pools."""

from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import islice
from math import ceil, log2

from npuflow.scheduling.batching.packing import batch_of
from npuflow.scheduling.batching.task_costs import TASK_CPU_S
from npuflow.scheduling.coarsening.dag import Dag
from npuflow.scheduling.coarsening.driver import steps
from npuflow.scheduling.coarsening.maps import composed, expansion_map
from npuflow.scheduling.coarsening.params import BufferMode, Mode, MultilevelParams
from npuflow.scheduling.timeline import Timeline
from npuflow.scheduling.workload import Batch, Workload

_EFFORT = 100_000
"""Steps times cases, since every step visits the whole suite. Packing sees to what is left."""


def sarkar_batches(
    workload: Workload, timeline: Timeline, eligible: Sequence[bool], limit_s: float
) -> list[Batch]:
    """Merge chains, fans and look-alikes among the `eligible` cases, up to `limit_s` each."""
    edges = zip(workload.dependents, workload.followers, strict=True)
    dag = Dag(
        [_weight_class(sum(seconds)) for seconds in workload.seconds],
        _types(workload, timeline, eligible, limit_s),
        [tuple({*dependents, *followers}) for dependents, followers in edges],
    )
    limit = int(limit_s / TASK_CPU_S)
    params = MultilevelParams(
        comm_costs=(1,),
        geom_decay=0,
        # Sarkar takes a group's members to run one by one. A batch's do not, so refuse no fan.
        leniency=limit,
        max_weight=limit,
        small_weight_threshold=limit // 2,
        buffer_mode=BufferMode.FULL,
    )
    coarse = list(range(len(dag)))
    heads = coarse
    """One case of each coarse vertex. Every other case has been merged away by some mode."""
    merged_by: dict[int, Mode] = {}
    for step in islice(steps(dag, params), max(4, _EFFORT // len(dag))):
        groups = expansion_map(step.coarse, len(heads))
        merged_by |= {heads[vertex]: step.mode for group in groups for vertex in group[1:]}
        heads = [heads[group[0]] for group in groups]
        coarse = composed(coarse, step.coarse)

    def batch(cases: Sequence[int]) -> Batch:
        modes = Counter(merged_by[case] for case in cases if case in merged_by)
        return batch_of(workload, cases, modes.most_common(1)[0][0].value)

    return [batch(cases) for cases in expansion_map(coarse, len(dag)) if len(cases) > 1]


def _weight_class(seconds: float) -> int:
    """In tasks' costs, rounded up to a power of two, so that a limit on classes holds for times."""
    return 1 << ceil(log2(max(1.0, seconds / TASK_CPU_S)))


def _types(
    workload: Workload, timeline: Timeline, eligible: Sequence[bool], window_s: float
) -> list[Hashable]:
    """Cases may share a task if their runs have one size, and start and end in the same windows."""
    starts = {span.case: span.start_s // window_s for span in reversed(timeline.spans)}
    ends = {span.case: span.end_s // window_s for span in timeline.spans}
    return [
        (workload.cards[case], starts[case], ends[case]) if is_eligible else case
        for case, is_eligible in enumerate(eligible)
    ]
