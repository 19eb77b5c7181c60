"""An estimate for every case, from those of some."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median, median_low

from npuflow.scheduling.workload import Estimate
from npuflow.suites.case import Case
from npuflow.suites.frozen import frozen


@frozen()
class PartialEstimate(Estimate):
    """Of a case that has never passed: a zero stands for a stage whose time is not known."""


def fill_estimates(cases: Sequence[Case], known: Mapping[str, Estimate]) -> dict[str, Estimate]:
    """What is not known is the median of the case's matrix siblings, or else of all known."""
    if not known:
        return {}
    families: dict[str, list[Estimate]] = {}
    for case in cases:
        if case.family is not None and case.id in known:
            families.setdefault(case.family, []).append(known[case.id])
    overall = typical(list(known.values()))
    by_family: dict[str | None, Estimate] = {
        family: _completed(typical(siblings), overall) for family, siblings in families.items()
    }
    filled = {}
    for case in cases:
        borrowed = by_family.get(case.family, overall)
        own = known.get(case.id, borrowed)
        filled[case.id] = _completed(own, borrowed) if isinstance(own, PartialEstimate) else own
    if any(estimate.device_memory_bytes for estimate in known.values()):
        filled |= _with_siblings_memory(cases, filled)
    return filled


def _with_siblings_memory(
    cases: Sequence[Case], estimates: Mapping[str, Estimate]
) -> dict[str, Estimate]:
    """Device memory differs so much between functions that only a case's own has a say."""
    sizes: dict[str, list[int]] = {}
    for case in cases:
        if size := estimates[case.id].device_memory_bytes:
            sizes.setdefault(case.function, []).append(size)
    usual = {function: median_low(own) for function, own in sizes.items()}
    return {
        case.id: replace(estimates[case.id], device_memory_bytes=usual[case.function])
        for case in cases
        if not estimates[case.id].device_memory_bytes and case.function in usual
    }


def typical(estimates: Sequence[Estimate]) -> Estimate:
    """The median of each figure. A zero is a stage that is left out or unknown, and has no say."""

    def middle(field: str) -> float:
        values = [value for estimate in estimates if (value := getattr(estimate, field))]
        return float(median(values or [0]))

    return Estimate(
        middle("build_s"), middle("run_s"), middle("verify_s"), int(middle("memory_bytes"))
    )


def _completed(own: Estimate, borrowed: Estimate) -> Estimate:
    return Estimate(
        own.build_s or borrowed.build_s,
        own.run_s or borrowed.run_s,
        own.verify_s or borrowed.verify_s,
        own.memory_bytes or borrowed.memory_bytes,
        own.device_memory_bytes,
        own.runs_alone,
    )
