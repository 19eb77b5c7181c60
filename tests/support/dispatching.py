"""Small cases, and a dispatcher that runs them on a pretend clock."""

from heapq import heappop, heappush
from pathlib import Path
from typing import NamedTuple

from npuflow.scheduling.dispatcher import Dispatcher
from npuflow.scheduling.workload import RUN, Estimate, Plan, Workload
from npuflow.suites.case import Case, MetricRule, Step

GIB = 2**30
STEP = (Step("step", "true"),)
MEASURED = {"latency": MetricRule("lower", 0.05)}


class Run(NamedTuple):
    start: float
    end: float
    slots: tuple


def case(name, cards=1, **fields):
    return Case(name, Path(), cards=cards, **{"run": STEP} | fields)


def opened(cases, pools, estimates=None, run_order=None, gibs=None, **options):
    """`gibs` has the device memory of the cases that `estimates` names."""
    known = {
        name: Estimate(1, run_s, 1, device_memory_bytes=int((gibs or {}).get(name, 0) * GIB))
        for name, run_s in (estimates or {}).items()
    }
    order = range(len(cases))
    dispatcher = Dispatcher(Workload.of(cases, known), pools, Plan(order, run_order), **options)
    for slot in range(pools.cards * pools.slots):
        dispatcher.cards.open(slot)
    return dispatcher


def played(cases, pools, seconds=None, estimates=None, run_order=None, gibs=None):
    """Each case's run. A stage takes 1 s unless `seconds` says otherwise for the run."""
    seconds = {each.id: 1 for each in cases} | (seconds or {})
    dispatcher = opened(cases, pools, seconds if estimates is None else estimates, run_order, gibs)
    runs, events, now = {}, [], 0
    while dispatcher.unfinished:
        for number, stage, _ in dispatcher.starts(now):
            name, queue = cases[number].id, dispatcher.cards
            end = now + (seconds[name] if stage == RUN else 1)
            heappush(events, (end, number))
            if stage == RUN:
                runs[name] = Run(now, end, queue.slots_of(number))
        now = min(events[0][0], now + 1)  # The runner asks between events too.
        while events and events[0][0] == now:
            if dispatcher.stage_ended(number := heappop(events)[1], True):
                dispatcher.case_ended(number, True)
    return runs


def finish(dispatcher, number, passed=True):
    assert dispatcher.stage_ended(number, passed)
    return dispatcher.case_ended(number, passed)


def started(dispatcher):
    return [number for number, _, _ in dispatcher.starts()]
