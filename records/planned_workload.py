"""The cases of a journal, in the scheduler's terms."""

from collections.abc import Sequence

from npuflow.records.planned import PlannedCase
from npuflow.scheduling.workload import Estimate, Workload
from npuflow.suites.case import Stage


def workload_of(cases: Sequence[PlannedCase]) -> Workload:
    """With the plan's estimates. Edges to cases outside `cases` are dropped."""
    has_stage = [
        (Stage.BUILD in case.stages, Stage.RUN in case.stages, Stage.VERIFY in case.stages)
        for case in cases
    ]
    return Workload().plus(cases, has_stage, [case.estimate or Estimate() for case in cases])
