"""Turn a timing file into samples for the history."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from npuflow.history.samples import Sample, passes_s, samples_of, usual_s
from npuflow.history.timing_files import read_rows, timing_files
from npuflow.records.journal import JOURNAL_NAME, read_record
from npuflow.suites.case import STAGES, Case


@dataclass(frozen=True, slots=True)
class Imported:
    samples: Mapping[str, Sample]
    """By case id. The same run always has the same run id."""
    card_kind: str | None = None
    """Known only for our own runs."""


def read_import(path: Path, cases: Sequence[Case]) -> Imported:
    rows = read_rows(path, cases)
    file = timing_files(path)[0]
    # The journal of one of our runs says more, and lets the history see that it has this run.
    if (file.parent / JOURNAL_NAME).is_file():
        record = read_record(file.parent)
        timed = {case_id: sample for case_id, sample in samples_of(record) if case_id in rows}
        return Imported(timed, record.start.card_kind)
    run_id = f"import-{hashlib.sha256(repr(rows).encode()).hexdigest()[:12]}"
    at_epoch_s = file.stat().st_mtime
    samples = {}
    for case in cases:
        if tries := [Sample(run_id, 0, r.outcome, r.seconds) for r in rows.get(case.id, ())]:
            seconds = [usual_s(passes_s(tries, stage)) for stage in range(len(STAGES))]
            samples[case.id] = Sample(run_id, at_epoch_s, tries[-1].outcome, seconds)
    return Imported(samples)
