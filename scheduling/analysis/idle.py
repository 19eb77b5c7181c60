"""Give every second in which a card slot ran nothing its cause."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter

from npuflow.scheduling.analysis.run_conditions import Cause, Stretch
from npuflow.scheduling.analysis.timeline_index import PoolKind, TimelineIndex, pool_of
from npuflow.scheduling.workload import BUILD, NO_SLOT, RUN, SERIAL, Pools

_Interval = tuple[float, float]
_Layer = tuple[Cause, list[_Interval]]


def idle_stretches(
    indexed: TimelineIndex, pools: Pools, outages: Sequence[Stretch]
) -> list[list[Stretch]]:
    """By slot and in order of time. With the slot's runs, they cover the makespan exactly once."""
    spans = indexed.timeline.spans
    runs: list[list[int]] = [[] for _ in range(pools.cards * pools.slots)]
    for index, span in enumerate(spans):
        for slot in span.slots:
            runs[slot].append(index)
    known: dict[tuple[int, Cause], list[_Interval]] = defaultdict(list)
    for slot, cause, start_s, end_s in outages:
        known[slot, cause].append((start_s, end_s))
    waits = _waits_by_card(indexed, pools)

    stretches = []
    for slot, own in enumerate(runs):
        known[slot, Cause.HAND_OFF] += _hand_offs(indexed, own)
        card = slot // pools.slots
        layers = [
            (cause, union([*known[slot, cause], *waits[card, cause], *waits[None, cause]]))
            for cause in Cause
        ]
        busy = [(spans[run].start_s, spans[run].end_s) for run in own]
        stretches.append(
            [
                Stretch(slot, *piece)
                for gap in _gaps(busy, indexed.timeline.makespan_s)
                for piece in _split(gap, layers)
            ]
        )
    return stretches


def _hand_offs(indexed: TimelineIndex, runs: Sequence[int]) -> Iterator[_Interval]:
    """Before each run of one slot, the time in which nothing was in its way any more."""
    spans, free_s = indexed.timeline.spans, 0.0
    for run in runs:
        if run in indexed.made_way:
            free_s = spans[indexed.made_way[run]].end_s
        # The journal does not tell when another invocation let go of a lock.
        if spans[run].case not in indexed.workload.locks:
            yield max(indexed.ready_s[run], free_s), spans[run].start_s
        free_s = spans[run].end_s


def _waits_by_card(
    indexed: TimelineIndex, pools: Pools
) -> dict[tuple[int | None, Cause], list[_Interval]]:
    """When runs to come were held up. A group's concern its own card; the rest, any (None)."""
    workload, spans = indexed.workload, indexed.timeline.spans
    homes = {
        group: span.slot // pools.slots
        for span in spans
        if (group := workload.groups[span.case]) and pool_of(span) is PoolKind.CARDS
    }
    waits: dict[tuple[int | None, Cause], list[_Interval]] = defaultdict(list)
    for case in range(len(workload)):
        if workload.uses_card[case] and workload.has_stage[case][RUN]:
            for cause, start_s, end_s in _waits(indexed, case):
                waits[homes.get(workload.groups[case] or ""), cause].append((start_s, end_s))
    for span, ready_s in zip(spans, indexed.ready_s, strict=True):
        case, wait = span.case, (ready_s, span.start_s)
        if span.stage == RUN and SERIAL in workload.locks.get(case, ()):
            waits[None, Cause.LOCK].append((span.start_s, span.end_s))
        if span.slot == NO_SLOT:
            continue
        if case in workload.locks:
            waits[None, Cause.LOCK].append(wait)
        if span.other_slots:
            waits[None, Cause.GATHERING].append(wait)
        elif case in workload.sequences:
            waits[None, Cause.SEQUENCE].append(wait)
    return defaultdict(list, {key: union(intervals) for key, intervals in waits.items()})


def _waits(indexed: TimelineIndex, case: int) -> Iterator[tuple[Cause, float, float]]:
    workload, ended_s = indexed.workload, indexed.ended_s
    needs_s = max((ended_s[other] for other in workload.needs[case]), default=0.0)
    after_s = max((ended_s[other] for other in workload.after[case]), default=0.0)
    yield Cause.PREREQUISITE, 0.0, min(max(needs_s, after_s), ended_s[case])
    if not indexed.attempts[case] and workload.has_stage[case][BUILD]:
        yield Cause.BUILD, needs_s, ended_s[case]
    for attempt in indexed.attempts[case]:
        first = indexed.timeline.spans[attempt[0]]
        # A build that ends before the case's `after` edges fire holds nothing up.
        if first.stage == BUILD and first.end_s >= min(after_s, ended_s[case]):
            yield Cause.BUILD, indexed.ready_s[attempt[0]], first.end_s


def union(intervals: Iterable[_Interval]) -> list[_Interval]:
    merged: list[_Interval] = []
    for start_s, end_s in sorted(intervals):
        if merged and start_s <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end_s)
        elif start_s < end_s:
            merged.append((start_s, end_s))
    return merged


def _gaps(busy: Iterable[_Interval], makespan_s: float) -> Iterator[_Interval]:
    now_s = 0.0
    for start_s, end_s in [*union(busy), (makespan_s, makespan_s)]:
        if now_s < start_s:
            yield now_s, start_s
        now_s = end_s


def _split(gap: _Interval, layers: Sequence[_Layer]) -> Iterator[tuple[Cause, float, float]]:
    """Cut a gap into pieces, each with the cause of the first layer that covers it."""
    now_s, end_s = gap
    if now_s >= end_s:
        return
    if not layers:
        yield Cause.NOTHING_LEFT, now_s, end_s
        return
    (cause, intervals), *lower = layers
    index = bisect_right(intervals, now_s, key=itemgetter(1))
    while index < len(intervals) and intervals[index][0] < end_s:
        from_s, to_s = max(now_s, intervals[index][0]), min(end_s, intervals[index][1])
        yield from _split((now_s, from_s), lower)
        yield cause, from_s, to_s
        now_s, index = to_s, index + 1
    yield from _split((now_s, end_s), lower)
