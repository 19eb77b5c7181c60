"""The strategies by name. The command line imports this for the names, so the rest loads late."""

from collections.abc import Mapping, Sequence
from typing import Literal, get_args

from npuflow.scheduling.workload import Estimate, Plan, Pools, Workload

Strategy = Literal["auto", "default", "fixed", "build-desc", "frontload-build-desc", "npu-idle-min"]
STRATEGIES: tuple[Strategy, ...] = get_args(Strategy)


def make_plan(
    strategy: Strategy,
    workload: Workload,
    pools: Pools,
    *,
    timings: Mapping[str, Estimate],
    listed: Sequence[str] = (),
    frontload_count: int = 1,
) -> Plan:
    """The same input gives the same plan.

    `timings` are those really known, by case id, unselected cases included: the classic strategies
    fill the gaps by rules of their own. `listed` are the ids in the schedule file.
    """
    from npuflow.scheduling.ordering.auto import auto_plan
    from npuflow.scheduling.ordering.classic import ClassicOrders

    classic = ClassicOrders(workload, pools.jobs, timings, listed, frontload_count)
    if strategy == "auto":
        return auto_plan(workload, pools, classic)
    return Plan(classic.order(strategy))
