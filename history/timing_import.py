"""Turn a timing file into a run for the history."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from npuflow.history.runs import Run, merged, run_of, samples_of
from npuflow.history.samples import Sample
from npuflow.history.timing_files import read_rows, timing_files
from npuflow.records.journal import JOURNAL_NAME, read_record
from npuflow.suites.suite import Suite


@dataclass(frozen=True, slots=True)
class Imported:
    run: Run
    """The same file always has the same run id."""
    samples: Mapping[str, Sample]
    """By case id."""
    card_kind: str | None = None
    """Known only for our own runs."""


def read_import(path: Path, suite: Suite) -> Imported:
    prefixes = tuple(entry.prefix for entry in suite.entries)
    rows = read_rows(path, suite.cases, prefixes)
    file = timing_files(path)[0]
    # The journal of one of our runs says more, and lets the history see that it has this run.
    if (file.parent / JOURNAL_NAME).is_file():
        record = read_record(file.parent)
        results = {} if record.start.dry_run else dict(samples_of(record))
        return Imported(run_of(record.start, [record]), results, record.start.card_kind)
    run = Run(
        f"import-{hashlib.sha256(repr(rows).encode()).hexdigest()[:12]}", file.stat().st_mtime
    )
    known = {case.id for case in suite.cases}
    samples = {
        case_id: merged([Sample(run.run_id, run.at_epoch_s, r.outcome, r.seconds) for r in own])
        for case_id, own in rows.items()
        if case_id in known or case_id.startswith(prefixes)
    }
    return Imported(run, samples)
