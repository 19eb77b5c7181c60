"""Join the records of shards into the events of one run, on one clock and all the hosts' cards."""

import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields, replace
from datetime import datetime
from itertools import chain, zip_longest
from pathlib import PurePosixPath

from npuflow.records.events import (
    Event,
    Notice,
    RunEnded,
    RunStarted,
    SlotChanged,
    SlotState,
    StageEnded,
    StageStarted,
    Stop,
)
from npuflow.records.planned import PlannedCase, Repeat
from npuflow.records.record import CaseRecord, Record, StageRecord
from npuflow.records.shard_checks import shard_of
from npuflow.scheduling.workload import Pools
from npuflow.suites.case import Variant
from npuflow.suites.frozen import frozen

_PRESMOKE_ID = re.compile(r"(.+) \[(\S+) (\S+)\]")
_OF_A_STAGES_END = {f.name for f in fields(StageEnded)} & {f.name for f in fields(StageRecord)}


@frozen()
class _Placed:
    """A shard's place in the merged run."""

    record: Record
    number: int
    host: str
    offset_s: float

    def card(self, card: str) -> str:
        return ",".join(f"{self.host}/{one}" for one in card.split(","))

    def log(self, log: str) -> str:
        """Only the name is kept, so that no path in a journal leads out of the merged folder."""
        name = PurePosixPath(log.replace("\0", "")).name.lstrip(".")
        return f"{logs_of_shard(self.number)}/{name or 'unnamed.log'}"


def logs_of_shard(number: int) -> str:
    """Relative to the merged folder."""
    return f"logs/shard-{number}"


def whole_run(records: Sequence[Record]) -> RunStarted:
    """The run that these are shards of, as far as they tell. Of its cases they know the ids."""
    start = records[0].start

    has_variants = any(case.variant for record in records for case in record.start.cases)

    def named(case_id: str) -> PlannedCase:
        if has_variants and (parts := _PRESMOKE_ID.fullmatch(case_id)):
            return PlannedCase(parts[1], (), Variant(parts[2], parts[3]))
        return PlannedCase(case_id, ())

    return replace(start, cases=tuple(map(named, shard_of(records[0]).suite_cases)))


def merged_events(
    whole: RunStarted, records: Sequence[Record], stop: Stop | None, notices: Sequence[str] = ()
) -> list[Event]:
    """`whole` has every selected case. Those that no record has were not run."""
    started_at = min((record.start.started_at for record in records), default=whole.started_at)
    shards = _placed(records, started_at)
    # A later shard may have found what an earlier one wrote.
    found = (record.edits[0] for record in records if record.edits)
    edits = sorted(found, key=lambda edits: edits.since_epoch_s)[:1]
    events = sorted(chain.from_iterable(map(_events, shards)), key=lambda timed: timed[0])
    end = RunEnded(
        at_s=max((shard.offset_s + shard.record.now_s for shard in shards), default=0.0),
        finished_at=max((record.finished_at for record in records), default=started_at),
        stop=stop,
    )
    return [
        replace(_merged_start(whole, shards), started_at=started_at),
        *(Notice(at_s=0.0, message=message) for message in notices),
        *(replace(first, at_s=0.0) for first in edits),
        *(event for _, event in events),
        end,
    ]


def _placed(records: Sequence[Record], started_at: datetime) -> list[_Placed]:
    """Shards share a host if they took turns on it. Containers often have one name, and do not."""
    free_at_s: dict[str, float] = {}
    shards = []
    for record in sorted(records, key=lambda record: record.start.started_at):
        number, host = shard_of(record).number, record.start.host
        offset_s = (record.start.started_at - started_at).total_seconds()
        if free_at_s.get(host, 0.0) > offset_s:
            host = f"{host}#{number}"
        free_at_s[host] = offset_s + record.now_s
        shards.append(_Placed(record, number, host, offset_s))
    return sorted(shards, key=lambda shard: shard.number)


def _merged_start(whole: RunStarted, shards: Sequence[_Placed]) -> RunStarted:
    if not shards:
        return replace(whole, shard=None, merged_from=())
    starts = [shard.record.start for shard in shards]
    hosts = {shard.host: shard.record.start for shard in shards}
    cards = _once(shard.card(card) for shard in shards for card in shard.record.start.cards)
    with_cards = [start for start in starts if start.cards] or starts
    repeats = [Repeat(_on_any_card(start.repeat_command), start.repeat_env) for start in starts]
    planned = {
        case.id: case if repeat == repeats[0] else replace(case, repeat=repeat)
        for start, repeat in zip(starts, repeats, strict=True)
        for case in start.cases
    }
    discovered = {
        placeholder: [planned[name] for name in names if name in planned]
        for shard in shards
        for placeholder, names in shard.record.placeholders.items()
    }
    budget = next((start.budget for start in starts if start.budget), None)
    cases = (
        each
        for case in whole.cases
        for each in discovered.get(case.id, [planned.get(case.id, case)])
    )
    if budget:
        budget = replace(budget, left_out=sum(shard.record.left_out for shard in shards))
    # If a shard is missing, nothing tells its cases from those that the others left out.
    is_complete = len(shards) == shard_of(shards[0].record).count
    known = [start.known_failures for start in starts if start.known_failures]
    run_ids = tuple(start.run_id for start in starts)
    order = _abreast(start.order for start in starts)
    run_order = _abreast(start.run_order or start.order for start in starts)
    verify_order = _abreast(start.verify_order or start.order for start in starts)
    predictions = [start.predicted_s for start in starts if start.order]
    return replace(
        whole,
        run_id=str(uuid.uuid5(uuid.NAMESPACE_OID, " ".join(run_ids))),
        shard=None,
        dirty=any(start.dirty for start in starts),
        merged_from=run_ids,
        is_draft=False,
        awaits_batches=False,
        host=", ".join(_once(start.host for start in starts)),
        host_memory_bytes=sum(start.host_memory_bytes for start in hosts.values()),
        device=", ".join(_once(start.device for start in with_cards)),
        card_kind=", ".join(_once(start.card_kind for start in with_cards)),
        cards=cards,
        pools=_summed([start.pools for start in hosts.values()], len(cards)),
        cases=tuple(c for c in cases if c.id in planned or not (budget and is_complete)),
        budget=budget,
        known_failures=max(known, key=lambda own: own.count, default=None),
        order=order,
        run_order=None if run_order == order else run_order,
        verify_order=None if verify_order == order else verify_order,
        batches=tuple(batch for start in starts for batch in start.batches),
        predicted_s=None if None in predictions else max(filter(None, predictions), default=None),
        repeat_command=repeats[0].command,
        repeat_env=repeats[0].env,
        repeat_end=starts[0].repeat_end,
        schedule=starts[0].schedule,
        settings=starts[0].settings,
    )


def _once(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


def _abreast(orders: Iterable[Sequence[str]]) -> tuple[str, ...]:
    return tuple(case for rank in zip_longest(*orders) for case in rank if case is not None)


def _summed(hosts: Sequence[Pools], cards: int) -> Pools:
    budgets = [host.memory_bytes or 0 for host in hosts]
    return Pools(
        jobs=sum(host.jobs for host in hosts),
        cards=cards,
        slots=max(host.slots for host in hosts),
        cpu_slots=sum(host.cpu_slots for host in hosts),
        memory_bytes=sum(budgets) if all(budgets) else None,
    )


def _on_any_card(command: tuple[str, ...]) -> tuple[str, ...]:
    if "--cards" not in command:
        return command
    at = command.index("--cards")
    return command[:at] + command[at + 2 :]


def _events(shard: _Placed) -> Iterator[tuple[float, Event]]:
    """A shard's kill or resume concerns it alone, so what it cut short gets an explicit end."""
    record = shard.record
    own: list[Event] = [event for case in record.cases.values() for event in _of_case(shard, case)]
    own += (replace(change, card=shard.card(change.card)) for change in _slot_changes(record))
    for card, quarantined in record.quarantined.items():
        victims = tuple(name for name, case in record.cases.items() if card in case.blamed_cards)
        own.append(replace(quarantined, card=shard.card(card), victims=victims))
    for use in record.card_uses:
        own.append(replace(use, card=shard.card(use.card), start_s=use.start_s + shard.offset_s))
    own += (replace(spill, start_s=spill.start_s + shard.offset_s) for spill in record.spills)
    who = f"Shard {shard.number} on {record.start.host}"
    own += (replace(notice, message=f"{who}: {notice.message}") for notice in record.notices)
    own += (Notice(at_s=resume.at_s, message=f"{who} was resumed.") for resume in record.resumes)
    for event in own:
        assert not isinstance(event, RunStarted)
        at_s = event.at_s + shard.offset_s
        yield at_s, replace(event, at_s=at_s)


def _of_case(shard: _Placed, case: CaseRecord) -> Iterator[Event]:
    """Time never runs backwards here, so sorting by it keeps a case's events in order."""
    name, at_s = case.case.id, 0.0
    for stage in case.stages:
        at_s = max(at_s, stage.start_s)
        yield StageStarted(
            at_s=at_s,
            case=name,
            stage=stage.stage,
            attempt=stage.attempt,
            log=shard.log(stage.log),
            card=stage.card and shard.card(stage.card),
            slot=stage.slot,
        )
        at_s = max(at_s, stage.end_s)
        ended = {field: getattr(stage, field) for field in _OF_A_STAGES_END}
        ended["steps"] = tuple(replace(s, start_s=s.start_s + shard.offset_s) for s in stage.steps)
        yield StageEnded(at_s=at_s, case=name, **ended)
    if case.ended:
        yield replace(case.ended, at_s=max(at_s, case.ended.at_s))


def _slot_changes(record: Record) -> Iterator[SlotChanged]:
    """No state of a slot outlives its runner."""
    lapses_s = [*(resume.at_s for resume in record.resumes), record.now_s]
    by_slot: dict[tuple[str, int], list[SlotChanged]] = {}
    for change in record.slot_changes:
        by_slot.setdefault((change.card, change.slot), []).append(change)
    for changes in by_slot.values():
        for change, following in zip_longest(changes, changes[1:]):
            yield change
            lapse_s = next(at_s for at_s in lapses_s if at_s >= change.at_s)
            if change.state is not SlotState.FREE and (not following or following.at_s > lapse_s):
                yield replace(change, at_s=lapse_s, state=SlotState.FREE)
