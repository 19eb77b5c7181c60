"""What a run's verdict does not speak for: the cases left out, and the known failures."""

from collections.abc import Sequence
from dataclasses import asdict, astuple, replace
from functools import lru_cache
from typing import Any

from npuflow.records.outcomes import Outcome
from npuflow.records.planned import Budget
from npuflow.records.record import Record
from npuflow.reports.text import percent
from npuflow.suites.blocking import with_skips_spread
from npuflow.suites.case import Case
from npuflow.suites.coverage import Coverage, coverage_of, functions_of
from npuflow.suites.text import counted, duration

_NOT_TESTED = (Outcome.SKIPPED, Outcome.BLOCKED, Outcome.NOT_RUN)


def scope_lines(record: Record) -> list[str]:
    lines = []
    if budget := record.start.budget:
        lines.append(budget_text(replace(budget, left_out=record.left_out), _covered(record)))
    if known := record.start.known_failures:
        since = f", the oldest since {known.since}" if known.since else ""
        lines.append(f"The baseline pins {counted(known.count, 'known failure')}{since}.")
    return lines


def scope_fields(record: Record) -> dict[str, Any]:
    budget, known = record.start.budget, record.start.known_failures
    return {
        "left_out": record.left_out,
        "budget_s": budget and budget.limit_s,
        "coverage": budget and coverage_fields(_covered(record), budget.whole),
        "known_failures": known and asdict(known),
    }


def coverage_fields(covered: Coverage, whole: Coverage) -> dict[str, Any]:
    return {
        name: {"covered": part, "total": total, "share": round(_share(part, total), 6)}
        for (name, part), total in zip(asdict(covered).items(), astuple(whole), strict=True)
    }


def budget_text(budget: Budget, covered: Coverage) -> str:
    limit = duration(budget.limit_s)
    if not budget.left_out:
        return f"The budget of {limit} left no case out."
    nouns = ("test functions", "parameter values", "pairs of values")
    *others, last = (
        f"{percent(_share(part, total))} of the {noun}"
        for part, total, noun in zip(astuple(covered), astuple(budget.whole), nouns, strict=True)
        if total or noun == nouns[0]
    )
    shares = f"{', '.join(others)} and {last}" if others else last
    cases = counted(budget.left_out, "case")
    return f"Partial run: the budget of {limit} left out {cases}. It covers {shares}."


def covered_by_plan(cases: Sequence[Case]) -> Coverage:
    return coverage_of(functions_of([case for case in with_skips_spread(cases) if not case.skip]))


def _share(part: int, total: int) -> float:
    return min(1.0, part / total) if total else 1.0


@lru_cache(maxsize=1)
def _covered(record: Record) -> Coverage:
    """Each report of the ended run asks, and a large run takes seconds."""
    cases = record.cases.values()
    tested = [c.case for c in cases if record.start.dry_run or c.outcome not in _NOT_TESTED]
    return coverage_of(functions_of(tested))
