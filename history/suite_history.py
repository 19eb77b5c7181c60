"""One suite's history, as a person asks for it: find it, add timing files to it, and read it."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from npuflow.history.overview import Overview, ids_named, overview_of
from npuflow.history.runs import Run, Viewpoint, merged, run_of, samples_of
from npuflow.history.samples import Sample
from npuflow.history.store import History
from npuflow.history.timing_files import read_rows, timing_files
from npuflow.records.journal import JOURNAL_NAME, read_record
from npuflow.suites.errors import InputError, MachineError
from npuflow.suites.messages import Notify, did_you_mean, quoted_list
from npuflow.suites.suite import Suite


def import_timings(
    suite: Suite,
    files: Sequence[Path],
    card_kind: str | None,
    kind_of_this_machine: Callable[[], str],
    warn: Notify,
) -> Iterator[tuple[Path, int, str]]:
    """Yields each file once it is stored, with its number of cases and its kind of card."""
    store = History.of(suite, None, warn)
    last_kind = next(iter(store.kinds()), None)
    # All are read first, so that one bad file imports nothing.
    for file, (run, samples, own_kind) in [(file, _imported(file, suite)) for file in files]:
        kind = card_kind or own_kind or last_kind or kind_of_this_machine()
        if samples and not store.add_run(run, samples, kind):
            raise MachineError(f"{file} was not imported.")
        yield file, len(samples), kind


def _imported(path: Path, suite: Suite) -> tuple[Run, dict[str, Sample], str | None]:
    """The file as a run, whose id is always the same, with its samples and its kind of card."""
    prefixes = tuple(entry.prefix for entry in suite.entries)
    rows = read_rows(path, suite.cases, prefixes)
    file = timing_files(path)[0]
    # The journal of one of our runs says more, and lets the history see that it has this run.
    if (file.parent / JOURNAL_NAME).is_file():
        record = read_record(file.parent)
        results = {} if record.start.dry_run else dict(samples_of(record))
        return run_of(record.start, [record]), results, record.start.card_kind
    digest = hashlib.sha256(repr(rows).encode()).hexdigest()[:12]
    run = Run(f"import-{digest}", file.stat().st_mtime)
    known = {case.id for case in suite.cases}
    samples = {
        case_id: merged([Sample(run.run_id, run.at_epoch_s, r.outcome, r.seconds) for r in own])
        for case_id, own in rows.items()
        if case_id in known or case_id.startswith(prefixes)
    }
    return run, samples, None


class SuiteHistory:
    """On one kind of card, by default the latest, and as seen from one branch."""

    def __init__(self, suite: Suite, kind: str | None, viewpoint: Viewpoint, warn: Notify) -> None:
        kinds = History.of(suite, None, warn).kinds()
        if kind and kinds and kind not in kinds:
            raise InputError(f'The suite has no history on "{kind}", only on {quoted_list(kinds)}.')
        self.name, self.card_kind = suite.name, kind or next(iter(kinds), None)
        self.store = History.of(suite, self.card_kind, warn)
        self.viewpoint = viewpoint
        overview = self.store.read(lambda table: overview_of(table, viewpoint))
        self.overview = overview or Overview(viewpoint.branch, (), ())

    @property
    def scope(self) -> str:
        """Such as "on host, branch main"."""
        branch = self.overview.branch
        return f"on {self.card_kind}" + (f", branch {branch}" if branch else "")

    def check_branch(self, branch: str) -> None:
        known = self.overview.branches
        if self.overview.runs and branch not in (*known, self.viewpoint.default_branch):
            others = f"It has run on {quoted_list(known)}." if known else "Leave --branch out."
            raise InputError(f'The suite has not run on the branch "{branch}". {others}')

    def of_case(self, name: str) -> Overview:
        """The name of a matrix or an entry stands for all of its cases."""
        by_name = {case.name: case for case in self.overview.cases}
        named = [by_name[case_id] for case_id in ids_named(name, by_name)]
        if self.overview.runs and not named:
            fix = did_you_mean(name, by_name) or "Leave it out to see the cases that it has."
            raise InputError(f'The history has no case "{name}". {fix}')
        return replace(self.overview, cases=named)

    def recent_runs(self, case_id: str) -> list[tuple[Run, Sample]]:
        """On any branch, oldest first."""
        runs = {run.run_id: run for run in self.overview.runs}
        return [(runs[s.run_id], s) for s in self.store.samples(case_id) if s.run_id in runs]
