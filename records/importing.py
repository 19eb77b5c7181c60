"""Turn a timing file into samples for the history."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from npuflow.records.journal import JOURNAL_NAME, read_record
from npuflow.records.samples import Sample, passes_s, usual_s
from npuflow.records.timing_files import read_rows, timing_files
from npuflow.suites.case import STAGES, Case


def samples_from(path: Path, cases: Sequence[Case]) -> dict[str, Sample]:
    """By case id, for those of `cases` that the file times. The same run has the same run id."""
    rows = read_rows(path, cases)
    run_id, at_epoch_s = _which_run(timing_files(path)[0], repr(rows))
    found = {}
    for case in cases:
        if tries := [Sample(run_id, 0, r.outcome, r.seconds) for r in rows.get(case.id, ())]:
            seconds = [usual_s(passes_s(tries, stage)) for stage in range(len(STAGES))]
            found[case.id] = Sample(run_id, at_epoch_s, tries[-1].outcome, seconds)
    return found


def _which_run(file: Path, content: str) -> tuple[str, float]:
    if (file.parent / JOURNAL_NAME).is_file():  # one of ours, which the history may have already
        start = read_record(file.parent).start
        return start.run_id, start.started_at.timestamp()
    return f"import-{hashlib.sha256(content.encode()).hexdigest()[:12]}", file.stat().st_mtime
