"""The default strategy."""

from npuflow.scheduling.classic import ClassicOrders
from npuflow.scheduling.graph import priorities
from npuflow.scheduling.workload import Plan, Pools, Workload


def auto_plan(workload: Workload, pools: Pools, classic: ClassicOrders) -> Plan:
    order = sorted(range(len(workload)), key=priorities(workload).__getitem__, reverse=True)
    return Plan(order, order, order)
