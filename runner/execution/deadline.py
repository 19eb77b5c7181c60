"""The end of a run's `--budget`. What is under way then goes on, and the rest is left out."""

import math
from collections.abc import Sequence

from npuflow.records.events import BudgetSpent, Stop
from npuflow.records.outcomes import Ending
from npuflow.records.record import CaseRecord
from npuflow.runner.results.recorder import Recorder
from npuflow.suites.case import Case, Stage
from npuflow.suites.errors import InputError
from npuflow.suites.selection import with_all_they_need


class Deadline:
    def __init__(self, recorder: Recorder, cases: Sequence[Case]) -> None:
        """`cases` may grow. A resumed run has the whole time again."""
        record = recorder.record
        self._recorder = recorder
        self._cases = cases
        began_s = record.now_s if record.resumes else -record.start.setup_s
        self._at_s = began_s + record.start.budget.limit_s if record.start.budget else math.inf
        self._to_finish: set[str] | None = None

    def check(self) -> None:
        """Call it before anything is started."""
        if self._to_finish is not None:
            self._recorder.flush()
        elif self._recorder.now_s() >= self._at_s:
            self._recorder.flush()
            self._to_finish = self._unfinished()

    def leaves_out(self, case: Case) -> bool:
        if self._to_finish is None or case.id in self._to_finish:
            return False
        return not _has_begun(self._recorder.record.cases[case.id])

    def is_over(self) -> bool:
        """Whether it has passed, and every case that was under way has its result."""
        if self._to_finish is None:
            return False
        self._to_finish = set(filter(self._is_open, self._to_finish)) or self._unfinished()
        # With nothing left out, the run is a whole one, and so waits for the rest of a build.
        record = self._recorder.record
        return not self._to_finish and bool(record.left_out or self._has_open_cases())

    def conclude(self) -> Stop | None:
        """Leave out what has not started. Return the error, if that is all there was."""
        record = self._recorder.record
        if not (self.is_over() and self._has_open_cases()):
            return None
        self._recorder.add(BudgetSpent(at_s=self._recorder.now_s()))
        if record.start.shard or any(case.ended and case.stages for case in record.cases.values()):
            return None
        return Stop("the budget was spent before any case had run", InputError.exit_code)

    def _unfinished(self) -> set[str]:
        """With the companions of all that began, such as the clean-up of a fixture."""
        records, by_id = self._recorder.record.cases, {case.id: case for case in self._cases}
        begun = (name for name in by_id if name in records and _has_begun(records[name]))
        return set(filter(self._is_open, with_all_they_need(begun, by_id)))

    def _has_open_cases(self) -> bool:
        return not all(case.ended for case in self._recorder.record.cases.values())

    def _is_open(self, name: str) -> bool:
        """A placeholder has no record once its tests have taken its place."""
        case = self._recorder.record.cases.get(name)
        return case is not None and not case.ended


def _has_begun(case: CaseRecord) -> bool:
    """Builds can be hours ahead of the cards. So a case that only waits for one does not count."""
    if [(stage.stage, stage.ending) for stage in case.stages] == [(Stage.BUILD, Ending.PASSED)]:
        return bool(case.ended) or Stage.RUN not in case.case.stages
    return bool(case.stages)
