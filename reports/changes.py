"""What is different in this run from the earlier ones that history knows."""

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from npuflow.history.trends import DRIFT_SHARE, SLOWER_BY_S, SLOWER_SHARE
from npuflow.records.outcomes import Ending
from npuflow.records.record import CaseRecord, Record
from npuflow.reports import results
from npuflow.reports.text import rounded
from npuflow.suites.case import STAGES, Stage


class Slowdown(NamedTuple):
    case: str
    stage: Stage
    usual_s: float
    took_s: float


class Drift(NamedTuple):
    case: str
    metric: str
    usual: float
    value: float

    @property
    def share(self) -> float:
        """Of the usual value, and negative for a fall."""
        return (self.value - self.usual) / abs(self.usual) if self.usual else self.value and inf


class Changes(NamedTuple):
    newly_failing: list[str]
    fixed: list[str]
    slower: list[Slowdown]
    """The largest loss first."""
    drifts: list[Drift]
    """The largest first."""


def changes_against_history(record: Record) -> Changes:
    cases = list(filter(_may_have_changed, record.cases.values()))
    slower = (slowdown for case in cases for slowdown in _slowdowns(case))
    drifts = (drift for case in cases for drift in _drifts(case))
    return Changes(
        newly_failing=[case.case.id for case in cases if results.is_new(case)],
        fixed=[c.case.id for c in cases if (c.case.last_status, c.status) == ("FAIL", "PASS")],
        slower=sorted(slower, key=lambda item: item.usual_s - item.took_s),
        drifts=sorted(drifts, key=lambda item: -abs(item.share)),
    )


def _may_have_changed(case: CaseRecord) -> bool:
    """A quick look, which spares the many short passes a longer one."""
    planned = case.case
    if not case.ended or case.ended.outcome != "passed":
        return bool(planned.last_status or planned.usual)
    if planned.last_status == "FAIL" or planned.usual_metrics:
        return True
    return bool(planned.usual) and results.wall_s(case.stages) >= SLOWER_BY_S


def _slowdowns(case: CaseRecord) -> Iterator[Slowdown]:
    if not (usual := case.case.usual):
        return
    for stage in case.last_attempt:
        usual_s = (usual.build_s, usual.run_s, usual.verify_s)[STAGES.index(stage.stage)]
        start_s, end_s = results.command_times(stage)
        limit_s = max(usual_s * (1 + SLOWER_SHARE), usual_s + SLOWER_BY_S)
        if stage.ending is Ending.PASSED and usual_s and end_s - start_s >= limit_s:
            yield Slowdown(case.case.id, stage.stage, rounded(usual_s), rounded(end_s - start_s))


def _drifts(case: CaseRecord) -> Iterator[Drift]:
    """A case that failed has said enough, and its numbers may mean nothing."""
    for name, usual in case.case.usual_metrics.items() if case.status == "PASS" else ():
        drift = Drift(case.case.id, name, usual, case.metrics.get(name, usual))
        if abs(drift.share) > DRIFT_SHARE:
            yield drift
