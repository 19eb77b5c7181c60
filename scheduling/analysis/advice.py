"""What would have made a run shorter. Changes are tried on the simulator where time allows.

A change is compared with a simulation of the run as it was, not with the run itself, so that the
costs which the simulator leaves out cannot pass for a saving.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from enum import StrEnum
from math import ceil, inf

from npuflow.scheduling.analysis.health import ScheduleHealth
from npuflow.scheduling.analysis.idle import union
from npuflow.scheduling.analysis.run_conditions import Cause, Loss, Stretch
from npuflow.scheduling.analysis.timeline_index import PoolKind
from npuflow.scheduling.bounds import lower_bound
from npuflow.scheduling.graph import priorities
from npuflow.scheduling.simulator import makespan
from npuflow.scheduling.timeline import Span
from npuflow.scheduling.workload import BUILD, Plan, Pools, Workload
from npuflow.suites.frozen import frozen

WORK_LIMIT = 50_000
"""Cases, summed over all simulations. Ten edges count as a case."""
WORK_PER_SECOND = 1_000
"""Of the run's own length, so that advice adds about 1% to a short run."""
LEAST_SHARE = 0.03
LEAST_S = 0.5

_LEAST_WORK = 4_000
_MOST_SHARERS = 8
_OWN_COSTS = (Cause.HAND_OFF, Cause.WORKER_START, Cause.CHECKING)
_LONG_SETUP_S = 2.0
_LONG_SETUP_SHARE = 0.1


class Change(StrEnum):
    TIMEOUTS = "timeouts"
    RETRIES = "retries"
    FIX_CARDS = "mend_cards"
    JOBS = "jobs"
    CARDS = "cards"
    SHARE_CARDS = "share_cards"
    CPU_SLOTS = "cpu_slots"
    MEMORY = "memory"
    GROUPS = "groups"
    ORDER = "order"
    STAGE = "stage"
    SPLIT_FILES = "split_files"
    PREPARE = "prepare"
    SETUP = "setup"
    STARTING = "starting"
    OTHER_FLOW = "other_flow"
    FEWER_CARDS = "fewer_cards"


@frozen()
class Advice:
    change: Change
    saves_s: float
    old: int = 0
    new: int = 0
    """The width of a pool, where that is what changes."""
    spans: Sequence[Span] = ()
    """The stages that would be shorter."""


@frozen()
class DeviceLoad:
    """What was measured on the cards."""

    worked_s: float
    """Summed over all cards."""
    free_bytes: tuple[int, ...]
    peak_bytes: Mapping[int, int]
    """By case."""
    alone: Set[int]
    """The cases that measure speed."""


def advise(
    health: ScheduleHealth,
    pools: Pools,
    plan: Plan,
    losses: Mapping[Span, Loss],
    *,
    quarantined: int = 0,
    may_reorder: bool = True,
    setup_s: float = 0.0,
    prepare_s: float = 0.0,
    device: DeviceLoad | None = None,
) -> list[Advice]:
    """The changes that are worth making, the largest saving first. Each is tried on its own.

    `may_reorder` is False if the order was already planned from timings. `setup_s` is the time
    before the first stage, and includes `prepare_s`. FEWER_CARDS comes last, and saves no time.
    """
    if not health.indexed.timeline.spans:
        return []
    # The simulator tries no case twice, so a stage stands for all its attempts.
    spent = _adding(health.work, _earlier_attempts(health, losses), 1.0)
    trials = _WhatIf(spent, replace(pools, cards=pools.cards - quarantined), plan, health, setup_s)
    long_s = max(_LONG_SETUP_S, _LONG_SETUP_SHARE * (setup_s + health.makespan_s))
    before = (Advice(Change.PREPARE, prepare_s), Advice(Change.SETUP, setup_s - prepare_s))
    sharing = list(_shared_cards(trials, health, device)) if device else []
    found = [
        *sharing,
        *(item for item in before if item.saves_s >= long_s),
        *_waits_for_cards(trials, health),
        *_shorter_stages(trials, health, losses),
        *_split_files(trials, health),
        *_wider_pools(trials, health, quarantined, more_cards=not sharing),
        *_fewer_constraints(trials, health, may_reorder),
    ]
    advice = sorted(
        (item for item in found if item.saves_s >= trials.least_s), key=lambda item: -item.saves_s
    )
    # Behind a hang, any number of cards would look like too many.
    if PoolKind.CARDS in health.pools and not quarantined and Loss.TIMEOUT not in losses.values():
        advice += _fewer_cards(trials)
    return advice


class _WhatIf:
    """Simulates variations of one run, until the work allowed for that is spent."""

    def __init__(
        self, work: Workload, pools: Pools, plan: Plan, health: ScheduleHealth, setup_s: float
    ) -> None:
        self.work, self.pools, self.plan = work, pools, plan
        edges = sum(map(len, work.needs)) + sum(map(len, work.after))
        allowed = min(WORK_LIMIT, max(_LEAST_WORK, int(WORK_PER_SECOND * health.makespan_s)))
        self._left = allowed // (len(work) + edges // 10) - 1
        if health.makespan_s < LEAST_S or max(work.cards) > pools.cards:
            self._left = 0
        self.base_s = makespan(work, pools, plan) if self._left > 0 else health.bound.seconds
        """What the run would have taken with no waits from outside."""
        self.least_s = max(LEAST_S, LEAST_SHARE * (setup_s + health.makespan_s))

    @property
    def are_spent(self) -> bool:
        return self._left <= 0

    def saving_s(
        self, work: Workload | None = None, pools: Pools | None = None, plan: Plan | None = None
    ) -> float:
        if self.are_spent or max(self.work.cards) > (pools or self.pools).cards:
            return -inf
        self._left -= 1
        return self.base_s - makespan(work or self.work, pools or self.pools, plan or self.plan)


def _waits_for_cards(trials: _WhatIf, health: ScheduleHealth) -> Iterator[Advice]:
    """A wait costs no more than its length, nor more than the run lost to its simulation."""
    if cards := health.pools.get(PoolKind.CARDS):
        lost_s = health.makespan_s - trials.base_s - sum(cards.idle_s[c] for c in _OWN_COSTS)
        for change, cause in (
            (Change.STARTING, Cause.STARTING),
            (Change.OTHER_FLOW, Cause.OTHER_FLOW),
        ):
            waits = (idle for slot in health.idle for idle in slot if idle.cause is cause)
            yield Advice(change, min(lost_s, _covered_s(waits)))


def _shorter_stages(
    trials: _WhatIf, health: ScheduleHealth, losses: Mapping[Span, Loss]
) -> Iterator[Advice]:
    indexed = health.indexed

    def shortened(change: Change, spans: Sequence[Span], share: float) -> Advice:
        if not trials.are_spent:
            return Advice(change, trials.saving_s(_adding(trials.work, spans, -share)), spans=spans)
        # Too large to simulate. The time in which nothing else ran is a safe estimate.
        own, every = set(spans), indexed.timeline.spans
        alone_s = _covered_s(every) - _covered_s(span for span in every if span not in own)
        return Advice(change, min(alone_s, share * _covered_s(spans)), spans=spans)

    timeouts = [span for span, loss in losses.items() if loss is Loss.TIMEOUT]
    hung = {span.case for span in timeouts if span in indexed.last_attempt(span.case)}
    if hung:
        yield shortened(Change.TIMEOUTS, [span for span in timeouts if span.case in hung], 1.0)
    if repeated := [span for span in _earlier_attempts(health, losses) if span.case not in hung]:
        yield shortened(Change.RETRIES, repeated, 1.0)
    on_path = (indexed.timeline.spans[link.span] for link in health.critical_path)
    if useful := [span for span in on_path if span not in losses]:
        longest = max(useful, key=lambda span: span.end_s - span.start_s)
        if (longest.end_s - longest.start_s) / 2 >= trials.least_s:
            yield shortened(Change.STAGE, [longest], 0.5)


def _covered_s(intervals: Iterable[Span | Stretch]) -> float:
    return sum(end_s - start_s for start_s, end_s in union((i.start_s, i.end_s) for i in intervals))


def _split_files(trials: _WhatIf, health: ScheduleHealth) -> Iterator[Advice]:
    if not trials.work.sequences or trials.work.splittable:
        return
    split = trials.work.with_split_sequences()
    if not trials.are_spent:
        yield Advice(Change.SPLIT_FILES, trials.saving_s(split))
    elif health.bound.resource == "sequence":
        least_s = lower_bound(split, trials.pools).seconds
        yield Advice(Change.SPLIT_FILES, health.bound.seconds - least_s)


def _earlier_attempts(health: ScheduleHealth, losses: Mapping[Span, Loss]) -> list[Span]:
    return [
        span
        for span, loss in losses.items()
        if loss is not Loss.INTERRUPTED
        and health.work.has_stage[span.case][span.stage]
        and span not in health.indexed.last_attempt(span.case)
    ]


def _adding(work: Workload, spans: Iterable[Span], factor: float) -> Workload:
    """Lengthen each span's stage by a multiple of the span."""
    seconds = list(work.seconds)
    for case, stage, _, start_s, end_s, _ in spans:
        own = list(seconds[case])
        own[stage] = max(0.0, own[stage] + factor * (end_s - start_s))
        seconds[case] = own[0], own[1], own[2]
    return work.with_seconds(seconds)


def _shared_cards(trials: _WhatIf, health: ScheduleHealth, device: DeviceLoad) -> Iterator[Advice]:
    """The simulator does not know that a card can be busy, so the measured work limits the gain."""
    pools, cards = trials.pools, health.pools.get(PoolKind.CARDS)
    if not cards or not pools.cards or pools.slots_adapt:
        return
    runs_s = cards.busy_s * cards.width
    slots = min(_MOST_SHARERS, int(runs_s / device.worked_s) if device.worked_s else _MOST_SHARERS)
    if slots < 2 * pools.slots:
        return
    work = trials.work
    work = replace(work, device_bytes=device.peak_bytes, alone={*work.alone, *device.alone})
    shared = replace(pools, slots=slots, workers=None, card_free_bytes=device.free_bytes)
    saves_s = min(trials.saving_s(work, shared), trials.base_s - device.worked_s / pools.cards)
    if saves_s >= trials.least_s:
        yield Advice(Change.SHARE_CARDS, saves_s, pools.slots, slots)


def _wider_pools(
    trials: _WhatIf, health: ScheduleHealth, quarantined: int, more_cards: bool
) -> Iterator[Advice]:
    pools = trials.pools

    def widened(change: Change, old: int, vary: Callable[[int], Pools]) -> Advice:
        """Twice the width, or half as much again if that gives most of the saving."""
        double = Advice(change, trials.saving_s(pools=vary(2 * old)), old, 2 * old)
        if double.saves_s < trials.least_s or (new := ceil(1.5 * old)) == double.new:
            return double
        modest = Advice(change, trials.saving_s(pools=vary(new)), old, new)
        return modest if modest.saves_s >= max(trials.least_s, 0.6 * double.saves_s) else double

    if health.pools.keys() & {PoolKind.BUILD, PoolKind.VERIFY}:
        yield widened(Change.JOBS, pools.jobs, lambda width: replace(pools, jobs=width))
    if quarantined:
        fixed = replace(pools, cards=pools.cards + quarantined)
        yield Advice(Change.FIX_CARDS, trials.saving_s(pools=fixed), pools.cards, fixed.cards)
    elif more_cards and PoolKind.CARDS in health.pools:
        yield widened(Change.CARDS, pools.cards, lambda width: replace(pools, cards=width))
    if PoolKind.CPU in health.pools:
        yield widened(
            Change.CPU_SLOTS, pools.cpu_slots, lambda width: replace(pools, cpu_slots=width)
        )


def _fewer_constraints(
    trials: _WhatIf, health: ScheduleHealth, may_reorder: bool
) -> Iterator[Advice]:
    work, pools = trials.work, trials.pools
    if health.indexed.timeline.spills:
        yield Advice(Change.MEMORY, trials.saving_s(pools=replace(pools, memory_bytes=None)))
    if any(work.groups) and pools.cards > 1:
        yield Advice(Change.GROUPS, trials.saving_s(replace(work, groups=[None] * len(work))))
    if (
        may_reorder
        and not trials.are_spent
        and trials.base_s - health.bound.seconds >= trials.least_s
    ):
        # The planner's search is too slow for the end of every run; two plain orders stand in.
        longest = sorted(range(len(work)), key=priorities(work).__getitem__, reverse=True)
        quickest = sorted(longest, key=lambda case: work.seconds[case][BUILD])
        plans = (Plan(order, longest, longest) for order in (longest, quickest))
        yield Advice(Change.ORDER, max(trials.saving_s(plan=plan) for plan in plans))


def _fewer_cards(trials: _WhatIf) -> list[Advice]:
    """Cards are scarce, so those that a suite does not need are worth knowing of too."""
    old = trials.pools.cards
    for new in sorted({ceil(old / 2), ceil(old * 3 / 4)} - {old}):
        saves_s = trials.saving_s(pools=replace(trials.pools, cards=new))
        if LEAST_S < LEAST_SHARE * trials.base_s > -saves_s:
            return [Advice(Change.FEWER_CARDS, 0.0, old, new)]
    return []
