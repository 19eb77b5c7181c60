"""A suite's history on one branch, as `npuflow history` shows it."""

from collections.abc import Collection, Sequence
from functools import cache
from typing import Any, NamedTuple

from npuflow.history.comparison import Counts
from npuflow.history.past import Pasts
from npuflow.history.runs import Run, Viewpoint
from npuflow.history.samples import Past
from npuflow.history.table import Table
from npuflow.suites.frozen import frozen


class CaseHistory(NamedTuple):
    name: str
    past: Past
    counts: Counts


@frozen()
class Overview:
    branch: str | None
    runs: Sequence[Run]
    """On every branch, newest first."""
    cases: Sequence[CaseHistory]
    """Those that ran on the branch, or else on the default branch."""

    @property
    def branches(self) -> list[str]:
        return list(dict.fromkeys(run.branch for run in self.runs if run.branch))

    def document(self) -> dict[str, Any]:
        return {"branch": self.branch, "cases": list(map(_document, self.cases))}


def overview_of(table: Table, viewpoint: Viewpoint) -> Overview:
    pasts = Pasts(table, viewpoint)
    counts = cache(pasts.comparison.counts)
    cases = [
        CaseHistory(column.case_id, past, counts(column.marks))
        for column, past in pasts
        if past.last_status or past.usual
    ]
    branch = viewpoint.branch or pasts.comparison.default_branch
    return Overview(branch, [row.run for row in pasts.rows], cases)


def ids_named(name: str, ids: Collection[str]) -> list[str]:
    """A bare name stands for all of its variants, all cases of its matrix, or an entry's tests."""
    starts = (f"{name} [", f"{name}[", f"{name}/")
    return [name] if name in ids else [known for known in ids if known.startswith(starts)]


def _document(case: CaseHistory) -> dict[str, Any]:
    past, usual = case.past, case.past.estimate
    return {
        "name": case.name,
        **case.counts._asdict(),
        "failing_since": past.failing_since,
        "last_good": past.last_good,
        "last_status": past.last_status,
        "flaky_rate": past.flaky_rate,
        "build_s": usual and (usual.build_s or None),
        "run_s": usual and (usual.run_s or None),
        "verify_s": usual and (usual.verify_s or None),
        "metrics": past.usual_metrics,
    }
