"""Group the failures of a run by their cause, so that one broken header reads as one problem."""

import re
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from npuflow.records.events import Outcome
from npuflow.records.layout import file_name
from npuflow.records.logs import first_error, last_output
from npuflow.records.record import CaseRecord, Record
from npuflow.reports import results
from npuflow.suites.text import counted, one_line

# Addresses, times and process ids differ between two sightings of one error.
_INCIDENTAL = re.compile(r"0x[\da-f]{6,}|\d+:\d\d:\d\d[.,\d]*|==\d+==|(?<=[A-Z])\(\d+,[^)]*\)")
_NUMBER = re.compile(r"(?<![\w:])-?\d+(\.\d+)?(e[-+]?\d+)?")


class Problem(NamedTuple):
    cases: list[CaseRecord]
    """Those that passed last time come first."""
    error: str
    """The line that the first case failed with; empty if it printed nothing."""
    blocked: list[CaseRecord]
    """The cases that could not run because of these."""

    @property
    def title(self) -> str:
        """Of a problem with several cases."""
        error = f": {self.error}" if self.error else "."
        return f"{counted(len(self.cases), 'case')} failed in the same way{error}"

    def by_history(self, record: Record) -> dict[str, list[str]]:
        """The ids of the cases, under what history says of them."""
        ids = defaultdict(list)
        for case in self.cases:
            ids[results.history_text(record.start, case.case)].append(case.case.id)
        return ids


def problems_of(record: Record) -> list[Problem]:
    """New ones first, and then the larger ones."""
    by_cause: dict[Hashable, Problem] = {}
    by_case: dict[str, Problem] = {}
    for case in sorted(record.failures, key=lambda case: not results.is_new(case)):
        evidence = _evidence(record, case)
        causes = _causes(case, evidence)
        known = next((by_cause[cause] for cause in causes if cause in by_cause), None)
        problem = known or Problem([], one_line(evidence.rpartition("\n")[2]), [])
        by_cause |= {cause: problem for cause in causes if cause not in by_cause}
        by_case[case.case.id] = problem
        problem.cases.append(case)
    for case in record.cases.values():
        if case.ended and case.ended.outcome is Outcome.BLOCKED:
            cause = by_case.get(record.cause_of(case).case.id)
            if cause:
                cause.blocked.append(case)
    problems = {id(problem): problem for problem in by_case.values()}.values()
    return sorted(problems, key=lambda own: (not results.is_new(own.cases[0]), -len(own.cases)))


def _evidence(record: Record, case: CaseRecord) -> str:
    stage = results.last_stage(case)
    if not stage or not stage.failed:
        return ""
    if (tests := results.failed_tests(case)) and tests[0].message:
        return one_line(tests[0].message)
    log = results.log_path(record, stage)
    return first_error(log, stage) or last_output(log, stage, lines=3)


def _causes(case: CaseRecord, evidence: str) -> list[Hashable]:
    """With no evidence, nothing says that two cases share a cause, unless they are copies."""
    stage, planned = results.last_stage(case), case.case
    ending = stage and (stage.stage, stage.reason, results.stage_rc(stage))
    if not evidence:
        return [(ending, planned.repeat_of or planned.name, planned.variant)]
    for own in (file_name(planned.id), planned.name):
        if own in evidence:
            evidence = re.sub(rf"(?<!\w){re.escape(own)}(?!\w)", "", evidence)
    evidence = _INCIDENTAL.sub("", evidence)
    # One wrong kernel gives each shape of its matrix the same complaint, with other numbers.
    matrix, is_member, _ = planned.name.partition("[")
    if is_member:
        return [(ending, evidence), (matrix, ending, _NUMBER.sub("", evidence))]
    return [(ending, evidence)]
