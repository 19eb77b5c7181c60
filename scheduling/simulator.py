"""Drive the dispatcher with estimated durations."""

from heapq import heappop, heappush

from npuflow.scheduling.dispatcher import Dispatcher
from npuflow.scheduling.timeline import Span, Spill, Timeline
from npuflow.scheduling.workload import NO_SLOT, Plan, Pools, Seconds, Workload


def simulate(workload: Workload, pools: Pools, plan: Plan) -> Timeline:
    """The timeline of a run in which every case passes in its estimated time."""
    dispatcher = _with_open_cards(workload, pools, plan)
    seconds = workload.seconds
    spans: list[Span] = []
    spills: list[Spill] = []
    running: list[tuple[float, int, int]] = []
    now_s = 0.0
    while dispatcher.unfinished:
        for case, stage, slot in dispatcher.starts(now_s):
            end_s = now_s + seconds[case][stage]
            heappush(running, (end_s, len(spans), case))
            others = () if slot == NO_SLOT else dispatcher.cards.slots_of(case)[1:]
            spans.append(Span(case, stage, slot, now_s, end_s, others))
        next_s = running[0][0]
        if (held := dispatcher.held_back) is not None:
            if spills and spills[-1].case == held and spills[-1].end_s == now_s:
                spills[-1] = spills[-1]._replace(end_s=next_s)
            else:
                asked = workload.memory_bytes[held]
                spills.append(Spill(held, now_s, next_s, asked, dispatcher.memory_in_use))
        now_s = next_s
        while running and running[0][0] == now_s:
            case = heappop(running)[2]
            if dispatcher.stage_ended(case, True):
                dispatcher.case_ended(case, True)
    return Timeline(spans, now_s, spills)


def makespan(workload: Workload, pools: Pools, plan: Plan, actual: Seconds | None = None) -> float:
    """The end of `simulate`'s timeline, without the cost of keeping it.

    Stages take the `actual` times if there are any, while the dispatcher still has the estimates.
    """
    dispatcher = _with_open_cards(workload, pools, plan)
    seconds = actual or workload.seconds
    running: list[tuple[float, int, int]] = []
    now_s, started = 0.0, 0
    while dispatcher.unfinished:
        for case, stage, _ in dispatcher.starts(now_s):
            started += 1
            heappush(running, (now_s + seconds[case][stage], started, case))
        now_s = running[0][0]
        while running and running[0][0] == now_s:
            case = heappop(running)[2]
            if dispatcher.stage_ended(case, True):
                dispatcher.case_ended(case, True)
    return now_s


def _with_open_cards(workload: Workload, pools: Pools, plan: Plan) -> Dispatcher:
    dispatcher = Dispatcher(workload, pools, plan)
    for slot in range(pools.cards * pools.slots):
        dispatcher.cards.open(slot)
    return dispatcher
