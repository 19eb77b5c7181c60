"""An estimate for every case, from those of some."""

from collections.abc import Mapping, Sequence
from statistics import median

from npuflow.scheduling.workload import Estimate
from npuflow.suites.case import Case


def fill_estimates(cases: Sequence[Case], known: Mapping[str, Estimate]) -> dict[str, Estimate]:
    """A case that is not known takes the median of its matrix siblings, or else of all known."""
    if not known:
        return {}
    families: dict[str, list[Estimate]] = {}
    for case in cases:
        if case.family is not None and case.id in known:
            families.setdefault(case.family, []).append(known[case.id])
    overall = _typical(list(known.values()), Estimate())
    by_family: dict[str | None, Estimate] = {
        family: _typical(siblings, overall) for family, siblings in families.items()
    }
    return {case.id: known.get(case.id) or by_family.get(case.family, overall) for case in cases}


def _typical(estimates: Sequence[Estimate], fallback: Estimate) -> Estimate:
    """A zero is a stage that was left out or never passed, so it has no say."""

    def middle(field: str) -> float:
        values = [value for estimate in estimates if (value := getattr(estimate, field))]
        return float(median(values) if values else getattr(fallback, field))

    return Estimate(
        middle("build_s"), middle("run_s"), middle("verify_s"), int(middle("memory_bytes"))
    )
