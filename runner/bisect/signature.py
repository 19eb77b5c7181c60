"""How a case failed, in a form that stays the same from one commit to the next."""

import re

from npuflow.records.logs import first_error, last_output
from npuflow.records.record import CaseRecord, Record
from npuflow.reports.results import failed_tests, last_stage, log_path, stage_rc

# Numbers, times, addresses and paths differ between two sightings of one failure.
_INCIDENTAL = re.compile(r"\S*[\d/]\S*")
_MOST_CHARS = 200


def signature(record: Record, case: CaseRecord) -> str:
    stage = last_stage(case)
    if not stage or not stage.failed:
        return str(case.outcome)
    how = f"{stage.stage} {stage.ending} {stage_rc(stage)}"
    if stage.steps and stage.steps[-1].timed_out:  # what it had printed by then is chance
        return how
    log = log_path(record, stage)
    if stage.error:
        said = f"{stage.error.type} {stage.error.message}"
    elif tests := failed_tests(case):
        said = tests[0].message
    else:
        said = first_error(log, stage) or last_output(log, stage, lines=1)
    words = _INCIDENTAL.sub("", said.partition("\n")[0][: 10 * _MOST_CHARS]).split()
    return f"{how}: {' '.join(words)[:_MOST_CHARS]}"
