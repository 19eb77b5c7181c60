"""The cases of a journal, in the scheduler's terms."""

from collections.abc import Sequence

from npuflow.records.events import PlannedCase
from npuflow.scheduling.workload import Estimate, Workload, numbered
from npuflow.suites.case import Stage


def workload_of(cases: Sequence[PlannedCase]) -> Workload:
    """With the plan's estimates. Edges to cases outside `cases` are dropped."""
    number = {case.id: index for index, case in enumerate(cases)}
    estimates = [case.estimate or Estimate() for case in cases]
    has_stage = [
        (Stage.BUILD in case.stages, Stage.RUN in case.stages, Stage.VERIFY in case.stages)
        for case in cases
    ]
    return Workload(
        ids=list(number),
        seconds=[e.of_stages(has) for e, has in zip(estimates, has_stage, strict=True)],
        has_stage=has_stage,
        needs=[numbered(case.needs, number) for case in cases],
        after=[numbered(case.after, number) for case in cases],
        groups=[case.group for case in cases],
        uses_card=[case.uses_card for case in cases],
        memory_bytes=[estimate.memory_bytes for estimate in estimates],
    )
