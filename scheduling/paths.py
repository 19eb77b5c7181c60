"""The longest paths before and after each stage, if workers and cards were without limit."""

from npuflow.scheduling.workload import RUN, VERIFY, Workload

ByStage = tuple[float, float, float]


def waits_for_after(workload: Workload, case: int) -> bool:
    """`after` holds back what follows the build, so a case that only builds never waits."""
    return workload.has_stage[case][RUN] or workload.has_stage[case][VERIFY]


def heads(workload: Workload) -> list[ByStage]:
    """The earliest start of each stage."""
    starts = [(0.0, 0.0, 0.0)] * len(workload)
    ends = [0.0] * len(workload)
    for case in workload.topological_order:
        if not any(workload.has_stage[case]):
            continue  # It was skipped, at a time that its edges do not tell.
        build_s, run_s, verify_s = workload.seconds[case]
        start_s = max([ends[other] for other in workload.needs[case]], default=0.0)
        ready_s = start_s + build_s
        if workload.after[case] and waits_for_after(workload, case):
            ready_s = max(ready_s, *(ends[other] for other in workload.after[case]))
        starts[case] = (start_s, ready_s, ready_s + run_s)
        ends[case] = ready_s + run_s + verify_s
    return starts


def remaining(workload: Workload) -> list[ByStage]:
    """The least time from the start of each stage to the end of the suite."""
    paths = [(0.0, 0.0, 0.0)] * len(workload)
    beyond = [0.0] * len(workload)
    for case in reversed(workload.topological_order):
        if not any(workload.has_stage[case]):
            continue
        build_s, run_s, verify_s = workload.seconds[case]
        from_verify_s = verify_s + beyond[case]
        from_run_s = run_s + from_verify_s
        from_build_s = build_s + from_run_s
        paths[case] = (from_build_s, from_run_s, from_verify_s)
        for other in workload.needs[case]:
            beyond[other] = max(beyond[other], from_build_s)
        if workload.after[case] and waits_for_after(workload, case):
            for other in workload.after[case]:
                beyond[other] = max(beyond[other], from_run_s)
    return paths
