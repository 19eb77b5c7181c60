"""What each case needs of a card that it shares, as earlier runs have measured it."""

from collections.abc import Mapping
from dataclasses import replace

from npuflow.history.estimates import PartialEstimate
from npuflow.history.store import History
from npuflow.records.outcomes import Doubt
from npuflow.records.record import CaseRecord, Record, ran_out_of_time
from npuflow.scheduling.workload import Estimate

_MEMORY = "device_memory_bytes"
_LIMIT = "crowded_out_after_ms"
"""The time limit that a case's neighbours made it miss."""


def with_device_needs(
    timings: Mapping[str, Estimate], history: History, slots: int
) -> dict[str, Estimate]:
    """A case that timed out beside others runs alone, until it is so fast that it cannot again."""
    known, unknown = dict(timings), PartialEstimate()
    for case, size in history.facts(_MEMORY).items():
        known[case] = replace(known.get(case, unknown), device_memory_bytes=size)
    for case, limit_ms in history.facts(_LIMIT).items():
        if case in known and known[case].run_s * max(2, slots) * 1000 >= limit_ms:
            known[case] = replace(known[case], runs_alone=True)
    return known


def remember_device_needs(history: History, record: Record) -> None:
    sizes, limits = {}, {}
    for case in record.cases.values():
        if case.status != "PASS":  # a failure may have come before the peak
            continue
        if size := max((stage.device_memory_bytes for stage in case.stages), default=0):
            sizes[case.case.original_id] = size
        if len(case.stages) > 1 and (limit_ms := _limit_ms(case, size)):
            limits[case.case.original_id] = limit_ms
    history.remember(_MEMORY, sizes)
    history.remember(_LIMIT, limits)


def _limit_ms(case: CaseRecord, measured_bytes: int) -> int:
    crowded = [stage for stage in case.stages if stage.doubt is Doubt.SHARED_CARD]
    if not measured_bytes and any(stage.out_of_memory for stage in crowded):
        return 1  # with no figure to pack it by, it is safe only alone
    return max((round(s.duration_s * 1000) for s in crowded if ran_out_of_time(s)), default=0)
