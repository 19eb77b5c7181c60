"""The Prefect tasks of a plan: how many, what they cost, and how true a picture they give."""

from collections.abc import Sequence

from npuflow.scheduling.timeline import Timeline
from npuflow.scheduling.workload import Batch, Workload

RUNNER_CPU_S = 0.015
SERVER_CPU_S = 0.025
TASK_CPU_S = RUNNER_CPU_S + SERVER_CPU_S

MOST_CASES = 10_000
"""A larger run has no batches. It has a task for each card, stage and window of time."""
SHORTEST_WINDOW_S = 5.0
WINDOW_SHARE = 0.1
"""Of the run's time so far. So the number of tasks grows only with the logarithm of that time."""

_CONTENTION = 0.1
"""The share of the tasks' CPU time that is assumed to come out of the commands' time."""


def task_count(workload: Workload, batches: Sequence[Batch]) -> int:
    """How many Prefect tasks a run makes if no case is tried twice."""
    unbatched = sum(map(sum, workload.has_stage))
    return unbatched - sum(tasks_saved(workload, batch) for batch in batches)


def window_count(workload: Workload, cards: int, makespan_s: float) -> int:
    """About how many tasks a run of over `MOST_CASES` makes."""
    windows, now_s = 1, SHORTEST_WINDOW_S
    while now_s < makespan_s:
        windows, now_s = windows + 1, now_s + max(SHORTEST_WINDOW_S, WINDOW_SHARE * now_s)
    builds, runs, verifies = map(any, zip(*set(workload.has_stage), strict=True))
    return windows * (builds + runs * max(cards, 1) + verifies)


def tasks_saved(workload: Workload, batch: Batch) -> int:
    has_stage = [workload.has_stage[case] for case in batch.cases]
    tasks = sum(map(any, zip(*has_stage, strict=True))) if batch.by_stage else 1
    return sum(map(sum, has_stage)) - tasks


def overhead_s(tasks: int, makespan_s: float) -> float:
    """How much later a run is expected to end for its tasks.

    They are recorded beside the commands, one after another. So they cost the CPU time that they
    take from the commands, and whatever the server has not caught up with by the end.
    """
    backlog_s = max(0.0, tasks * SERVER_CPU_S - makespan_s)
    return _CONTENTION * tasks * TASK_CPU_S + backlog_s


def idle_share(timeline: Timeline, batches: Sequence[Batch]) -> float:
    """The share of the batches' Running time in which none of their commands runs."""
    number = {case: index for index, batch in enumerate(batches) for case in batch.cases}
    busy_until: dict[tuple[int, int], float] = {}
    busy_s = idle_s = 0.0
    for case, stage, _, start_s, end_s, _ in timeline.spans:
        if (index := number.get(case)) is None:
            continue
        task = index, stage if batches[index].by_stage else 0
        until_s = busy_until.get(task, start_s)
        idle_s += max(0.0, start_s - until_s)
        busy_s += max(0.0, end_s - max(start_s, until_s))
        busy_until[task] = max(until_s, end_s)
    return idle_s / (idle_s + busy_s) if idle_s else 0.0
