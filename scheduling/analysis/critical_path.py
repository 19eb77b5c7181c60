"""The spans that, one after another, made a timeline as long as it is."""

from enum import StrEnum
from typing import NamedTuple

from npuflow.scheduling.analysis.timeline_index import PoolKind, TimelineIndex, pool_of
from npuflow.scheduling.timeline import Span
from npuflow.scheduling.workload import SERIAL


class Wait(StrEnum):
    """What ties a span to the one before it on the path."""

    NOTHING = "nothing"
    OWN_STAGE = "own_stage"
    PREREQUISITE = "prerequisite"
    CARD = "card"
    WORKER = "worker"
    MEMORY = "memory"
    LOCK = "lock"


class PathStep(NamedTuple):
    span: int
    waited_for: Wait


def critical_path(indexed: TimelineIndex) -> list[PathStep]:
    """Walk back from the last span to end, each time to whatever released it last."""
    spans = indexed.timeline.spans
    if not spans:
        return []
    made_room = _room_makers(indexed)
    path = []
    index: int | None = max(range(len(spans)), key=lambda index: (spans[index].end_s, index))
    while index is not None:
        before, wait = _released_by(indexed, index, made_room[index])
        path.append(PathStep(index, wait))
        index = before
    return path[::-1]


def _released_by(
    indexed: TimelineIndex, index: int, room: tuple[int, Wait] | None
) -> tuple[int | None, Wait]:
    spans, before = indexed.timeline.spans, indexed.readied_by[index]
    if room and spans[room[0]].end_s > indexed.ready_s[index]:
        return room
    if before is None or before >= index:
        return None, Wait.NOTHING
    return before, Wait.OWN_STAGE if spans[before].case == spans[index].case else Wait.PREREQUISITE


def _room_makers(indexed: TimelineIndex) -> list[tuple[int, Wait] | None]:
    """For each span, the one that left it its card, its worker or its memory."""
    spans = indexed.timeline.spans
    spilled = {spill.case for spill in indexed.timeline.spills}
    latest: dict[PoolKind, dict[int, int]] = {pool: {} for pool in PoolKind}
    makers: list[tuple[int, Wait] | None] = []
    for index, (span, lane) in enumerate(zip(spans, indexed.lanes, strict=True)):
        pool = pool_of(span)
        on_lane = latest[pool]
        if pool is PoolKind.BUILD and span.case in spilled and on_lane:
            ended = [other for other in on_lane.values() if spans[other].end_s <= span.start_s]
            last = max(ended, key=lambda other: spans[other].end_s, default=None)
            makers.append(None if last is None else (last, Wait.MEMORY))
        elif (other := indexed.made_way.get(index)) is not None:
            makers.append((other, _between_runs(indexed, spans[other], span)))
        elif lane in on_lane and spans[on_lane[lane]].end_s <= span.start_s:
            makers.append((on_lane[lane], Wait.CARD if pool is PoolKind.CARDS else Wait.WORKER))
        else:
            makers.append(None)
        on_lane[lane] = index
    return makers


def _between_runs(indexed: TimelineIndex, first: Span, second: Span) -> Wait:
    held, wanted = (indexed.workload.locks.get(span.case, ()) for span in (first, second))
    if SERIAL in held + wanted or not set(held).isdisjoint(wanted):
        return Wait.LOCK
    return Wait.CARD if second.slots else Wait.WORKER
