"""trace.json, in the Trace Event Format that Perfetto and chrome://tracing open."""

import json
from collections.abc import Iterator
from typing import Any

from npuflow.records.record import Record
from npuflow.reports.explanation import CAUSE_WORDS, POOL_WORDS, Explanation
from npuflow.scheduling.analysis.timeline_index import PoolKind

_PROCESSES = {pool: number for number, pool in enumerate(PoolKind, 1)}


def trace_json(record: Record, explanation: Explanation) -> Iterator[str]:
    """In pieces, an event to a line. A pool is a process, and a track is one of its threads."""
    about = {"suite": record.start.suite, "run_id": record.start.run_id}
    yield f'{{"displayTimeUnit": "ms", "otherData": {json.dumps(about)}, "traceEvents": ['
    for index, event in enumerate(_events(record, explanation)):
        yield f"{',' if index else ''}\n{json.dumps(event)}"
    yield "\n]}\n"


def _events(record: Record, explanation: Explanation) -> Iterator[dict[str, Any]]:
    run = explanation.run
    for pool in dict.fromkeys(lane.pool for lane in explanation.lanes):
        yield from _named("process", {"pid": _PROCESSES[pool]}, POOL_WORDS[pool], _PROCESSES[pool])
    tracks = ((lane, *own) for lane in explanation.lanes for own in enumerate(lane.tracks))
    for number, (lane, share, bars) in enumerate(tracks, 100):
        track = {"pid": _PROCESSES[lane.pool], "tid": number}
        label = f"{lane.label} share {share}" if share else lane.label
        yield from _named("thread", track, label, number)
        for bar in bars:
            stage = run.stages[bar.span]
            facts: dict[str, Any] = {
                "attempt": stage.attempt,
                "ending": stage.ending,
                "detail": stage.detail,
                "critical": bar.critical,
                "peak_bytes": stage.peak_bytes,
                "log": stage.log if stage.logged else None,
            }
            if stage.card:
                facts |= {"card": stage.card, "cards": bar.cards}
            name = run.label(bar.case)
            yield _slice(name, stage.stage, bar.start_s, bar.end_s) | track | {"args": facts}
        for _, cause, start_s, end_s in () if share else lane.idle:
            yield _slice(f"idle: {CAUSE_WORDS[cause]}", "idle", start_s, end_s) | track
    for card in explanation.device.cards:
        for sample in card.samples:
            counter = {"ph": "C", "ts": round(sample.start_s * 1e6), "pid": 1}
            yield counter | {
                "name": f"card {card.card} memory",
                "args": {"bytes": sample.used_bytes},
            }
    moments = [
        *((notice.at_s, notice.message) for notice in record.notices),
        *(
            (item.at_s, f"card {card} quarantined: {item.reason}")
            for card, item in record.quarantined.items()
        ),
        *((resume.at_s, "resumed") for resume in record.resumes),
    ]
    for at_s, words in moments:
        yield {"ph": "i", "s": "g", "name": words, "ts": round(at_s * 1e6), "pid": 1}


def _named(kind: str, track: dict[str, int], name: str, rank: int) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": f"{kind}_name", **track, "args": {"name": name}}
    yield {"ph": "M", "name": f"{kind}_sort_index", **track, "args": {"sort_index": rank}}


def _slice(name: str, category: str, start_s: float, end_s: float) -> dict[str, Any]:
    # Both ends are rounded, not the length: Perfetto drops slices that overlap by a microsecond.
    start_us, end_us = round(start_s * 1e6), round(end_s * 1e6)
    return {"ph": "X", "name": name, "cat": category, "ts": start_us, "dur": end_us - start_us}
