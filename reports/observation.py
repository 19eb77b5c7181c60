"""Put a record into the scheduler's terms: a workload, a timeline and its circumstances."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from npuflow.records.events import SlotChanged, SlotState
from npuflow.records.outcomes import Ending
from npuflow.records.planned_workload import workload_of
from npuflow.records.record import CaseRecord, Record, StageRecord
from npuflow.reports.bundles import MOST_APART, bundled
from npuflow.reports.results import command_times
from npuflow.scheduling.analysis.run_conditions import Cause, Circumstances, Loss, Stretch
from npuflow.scheduling.analysis.timeline_index import PoolKind, assign_lanes, pool_of
from npuflow.scheduling.timeline import Span, Spill, Timeline
from npuflow.scheduling.workload import NO_SLOT, Batch, Plan, Pools, Workload, numbered
from npuflow.suites.case import STAGES

_OUTAGES = {
    SlotState.QUEUED: Cause.OTHER_FLOW,
    SlotState.STARTING: Cause.STARTING,
    SlotState.SUSPENDED: Cause.SUSPENDED,
    SlotState.QUARANTINED: Cause.QUARANTINED,
}


class Observation(NamedTuple):
    """Cases are those that were to be dispatched, numbered in the suite's order."""

    cases: Sequence[CaseRecord]
    cards: Sequence[str]
    pools: Pools
    workload: Workload
    """With the plan's estimates."""
    plan: Plan
    timeline: Timeline
    stages: Sequence[StageRecord]
    """One for each span."""
    circumstances: Circumstances
    bundles: Mapping[str, int] | None
    """In a very large run, the cases that stand for several, with how many."""

    def size(self, case: int) -> int:
        return self.bundles.get(self.workload.ids[case], 1) if self.bundles else 1

    def label(self, case: int) -> str:
        name, others = self.workload.ids[case], self.size(case) - 1
        return f"{name} and {others:,} more" if others else name

    def names(self, cases: Iterable[int]) -> list[str]:
        return [self.workload.ids[case] for case in cases]


def observe(record: Record) -> Observation:
    start = record.start
    if len(record.cases) > MOST_APART:
        cases, bundles = bundled(record)
    else:
        dispatched, bundles = set(start.order), None
        cases = [case for id, case in record.cases.items() if case.stages or id in dispatched]
    number = {case.case.id: index for index, case in enumerate(cases)}

    # A resumed run can have other cards and wider pools than those that it began with.
    on_cards = [stage for case in cases for stage in case.stages if stage.card is not None]
    cards = list(dict.fromkeys([*start.cards, *(card for s in on_cards for card in s.cards)]))
    least_slots = 1 if start.pools.slots_adapt else start.pools.slots
    slots = max([least_slots, *(stage.slot + 1 for stage in on_cards)])
    first_slot = {card: index * slots for index, card in enumerate(cards)}

    def slots_of(case: CaseRecord, stage: StageRecord) -> list[int]:
        own = range(slots) if case.case.needs_whole_cards else [stage.slot]
        return sorted(first_slot[card] + slot for card in stage.cards for slot in own)

    pairs = sorted(
        (
            (_span(index, stage, slots_of(case, stage)), stage)
            for index, case in enumerate(cases)
            for stage in case.stages
        ),
        key=lambda pair: (pair[0].start_s, pair[0].end_s),
    )
    spans = [span for span, _ in pairs]
    makespan_s = max([record.now_s if record.stop and spans else 0.0, *(s.end_s for s in spans)])
    spills = [
        Spill(number[spill.case], spill.start_s, spill.at_s, spill.asked_bytes, spill.in_use_bytes)
        for spill in record.spills
        if spill.case in number  # A placeholder is not.
    ]
    timeline = Timeline(spans, makespan_s, spills)
    return Observation(
        cases=cases,
        cards=cards,
        pools=_widened(replace(start.pools, cards=len(cards), slots=slots), timeline),
        workload=workload_of([case.case for case in cases]),
        plan=_plan(record, number),
        timeline=timeline,
        stages=[stage for _, stage in pairs],
        circumstances=Circumstances(
            outages=[*_outages(record, first_slot, slots), *_waits_for_workers(pairs)],
            losses={
                span: loss for span, stage in pairs if (loss := _loss(cases[span.case], stage))
            },
            ended_s={
                index: case.ended.at_s if case.ended else makespan_s
                for index, case in enumerate(cases)
            },
            peak_bytes={span: stage.peak_bytes for span, stage in pairs},
        ),
        bundles=bundles,
    )


def _span(case: int, stage: StageRecord, slots: Sequence[int]) -> Span:
    slot, *others = slots or [NO_SLOT]
    return Span(case, STAGES.index(stage.stage), slot, *command_times(stage), tuple(others))


def _loss(case: CaseRecord, stage: StageRecord) -> Loss | None:
    if stage.ending is Ending.TIMED_OUT and not stage.inconclusive:
        return Loss.TIMEOUT
    if stage.ending is Ending.INTERRUPTED:
        return Loss.INTERRUPTED
    return Loss.RETRY if stage.attempt != case.stages[-1].attempt else None


def _widened(pools: Pools, timeline: Timeline) -> Pools:
    widths = dict.fromkeys(PoolKind, 0)
    for span, lane in zip(timeline.spans, assign_lanes(timeline), strict=True):
        pool = pool_of(span)
        widths[pool] = max(widths[pool], lane + 1)
    return replace(
        pools,
        jobs=max(pools.jobs, widths[PoolKind.BUILD], widths[PoolKind.VERIFY]),
        cpu_slots=max(pools.cpu_slots, widths[PoolKind.CPU]),
    )


def _plan(record: Record, number: Mapping[str, int]) -> Plan:
    def whole(order: Sequence[str]) -> tuple[int, ...]:
        return numbered([*filter(number.__contains__, order), *number], number)

    start = record.start
    return Plan(
        order=whole(start.order),
        run_order=None if start.run_order is None else whole(start.run_order),
        verify_order=None if start.verify_order is None else whole(start.verify_order),
        batches=[
            Batch(numbered(batch.cases, number), batch.by_stage, batch.mode)
            for batch in start.batches
            if len(record.cases) <= MOST_APART
        ],
    )


def slot_states(record: Record) -> Iterator[tuple[SlotChanged, float]]:
    """Each change, with the time until which its state lasted."""
    next_change_s: dict[tuple[str, int], float] = {}
    for change in reversed(record.slot_changes):
        until_s = next_change_s.get((change.card, change.slot), record.now_s)
        next_change_s[change.card, change.slot] = change.at_s
        yield change, min(until_s, _lapses_s(record, change.at_s))


def _lapses_s(record: Record, at_s: float) -> float:
    """No state of a slot outlives the runner."""
    return next((resume.at_s for resume in record.resumes if resume.at_s >= at_s), record.now_s)


def _outages(record: Record, first_slot: Mapping[str, int], slots: int) -> Iterator[Stretch]:
    for change, end_s in slot_states(record):
        cause = _OUTAGES.get(change.state)
        if cause and change.card in first_slot and change.slot < slots:
            yield Stretch(first_slot[change.card] + change.slot, cause, change.at_s, end_s)
    for card, first in first_slot.items():
        if quarantined := record.quarantined.get(card):
            end_s = _lapses_s(record, quarantined.at_s)
            for slot in range(first, first + slots):
                yield Stretch(slot, Cause.QUARANTINED, quarantined.at_s, end_s)


def _waits_for_workers(pairs: Iterable[tuple[Span, StageRecord]]) -> Iterator[Stretch]:
    """The times before a stage's first command, and after a failure or the check of one."""
    checked_s: dict[int, float] = {}
    for span, stage in pairs:
        for slot in span.slots:
            if slot in checked_s:  # The fresh process had to end.
                yield Stretch(slot, Cause.CHECKING, checked_s.pop(slot), stage.start_s)
            if stage.worker_start_s:
                cause = Cause.WORKER_START if stage.attempt == 1 else Cause.CHECKING
                start_s = max(stage.start_s, span.start_s - stage.worker_start_s)
                yield Stretch(slot, cause, start_s, span.start_s)
                if stage.attempt > 1:
                    checked_s[slot] = span.end_s
            if stage.failed:
                yield Stretch(slot, Cause.CHECKING, span.end_s, stage.end_s)
