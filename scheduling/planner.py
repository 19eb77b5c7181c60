"""Order and batch a workload, either at once or as a draft that a run can start on."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from npuflow.scheduling.batching.batches import batched, may_need_batches
from npuflow.scheduling.ordering.auto import first_draft
from npuflow.scheduling.ordering.strategies import Strategy, make_plan
from npuflow.scheduling.simulator import makespan
from npuflow.scheduling.workload import Estimate, Plan, Pools, Workload
from npuflow.suites.frozen import frozen


class Prediction(NamedTuple):
    plan: Plan
    predicted_s: float | None
    """None if no timing is known."""


@frozen()
class Planner:
    """All that decides a plan. The same values give the same plan, in any process."""

    strategy: Strategy
    workload: Workload
    pools: Pools
    timings: Mapping[str, Estimate]
    listed: Sequence[str] = ()
    frontload_count: int = 1
    urgent: Set[int] = frozenset()
    """These cases go ahead of all others."""
    may_batch: Sequence[bool] = ()
    """By case. Empty if batching is off."""
    ordered: Plan | None = None
    """The final order, once it is known."""

    def plan(self) -> Plan:
        plan = self.ordered or self._order()
        return batched(self.workload, self.pools, plan, self.may_batch) if self.may_batch else plan

    def prediction(self) -> Prediction:
        return with_prediction(self.workload, self.pools, self.plan())

    def draft(self) -> tuple[Plan, "Planner | None"]:
        """A plan that is quick to make, and the planner of the final one if that is another."""
        is_open = self.strategy == "auto" and not self.ordered
        if is_open and (draft := first_draft(self.workload, self.pools)):
            return self._urgent_first(draft), self
        plan = self.ordered or self._order()
        return plan, replace(self, ordered=plan) if self.may_make_batches else None

    @property
    def may_make_batches(self) -> bool:
        return bool(self.may_batch) and may_need_batches(self.workload, self.may_batch)

    def _order(self) -> Plan:
        plan = make_plan(
            self.strategy,
            self.workload,
            self.pools,
            timings=self.timings,
            listed=self.listed,
            frontload_count=self.frontload_count,
        )
        return self._urgent_first(plan)

    def _urgent_first(self, plan: Plan) -> Plan:
        if not self.urgent:
            return plan

        def moved(order: Sequence[int]) -> list[int]:
            return sorted(order, key=lambda case: case not in self.urgent)

        return replace(plan, order=moved(plan.order), run_order=moved(plan.run_order or plan.order))


def with_prediction(workload: Workload, pools: Pools, plan: Plan) -> Prediction:
    is_timed = any(map(any, workload.seconds))
    return Prediction(plan, makespan(workload, pools, plan) if is_timed else None)
