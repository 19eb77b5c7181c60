"""What is different in this run from the earlier ones that history knows."""

from dataclasses import dataclass

from npuflow.records.events import Ending
from npuflow.records.record import Record
from npuflow.reports.observation import command_times
from npuflow.suites.case import STAGES, Stage

SLOWER_FACTOR = 1.5
SLOWER_BY_S = 1.0


@dataclass(frozen=True, slots=True)
class Slowdown:
    case: str
    stage: Stage
    usual_s: float
    took_s: float


@dataclass(frozen=True, slots=True)
class Changes:
    newly_failing: list[str]
    fixed: list[str]
    slower: list[Slowdown]
    """The largest loss first."""


def changes_against_history(record: Record) -> Changes:
    slower = []
    for id, case in record.cases.items():
        if usual := case.case.usual:
            by_stage = dict(zip(STAGES, (usual.build_s, usual.run_s, usual.verify_s), strict=True))
            for stage in case.last_attempt:
                start_s, end_s = command_times(stage)
                usual_s, took_s = by_stage[stage.stage], end_s - start_s
                limit_s = max(usual_s * SLOWER_FACTOR, usual_s + SLOWER_BY_S)
                if stage.ending is Ending.PASSED and usual_s and took_s >= limit_s:
                    slower.append(Slowdown(id, stage.stage, usual_s, took_s))

    def went(before: str, now: str) -> list[str]:
        return [
            id
            for id, case in record.cases.items()
            if (case.case.last_status, case.status) == (before, now)
        ]

    return Changes(
        newly_failing=went("PASS", "FAIL"),
        fixed=went("FAIL", "PASS"),
        slower=sorted(slower, key=lambda item: item.usual_s - item.took_s),
    )
