"""A run takes its results folder before it does anything else, and holds it to its end."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from npuflow.devices.locks import FolderLock
from npuflow.records.journal import JOURNAL_NAME, read_record
from npuflow.records.record import Record
from npuflow.runner.options import RunOptions
from npuflow.runner.results.folder import (
    DEFAULT_ROOT,
    PREVIOUS,
    claim,
    latest_runs,
    remove_run,
    results_folder,
    withdraw_reports,
)
from npuflow.runner.results.note import (
    FolderNote,
    read_note,
    settled_note,
    unfixed_after,
    writing_in,
)
from npuflow.sources.registry import locate_suite
from npuflow.suites.case import Case
from npuflow.suites.errors import InputError, NpuflowError
from npuflow.suites.messages import Notify
from npuflow.suites.suite import Suite


class OwnedFolder:
    """From here on, no green file of an earlier run can outlive a refusal or a kill."""

    def __init__(
        self, target: Path | Suite, options: RunOptions, locks: ExitStack, notify: Notify
    ) -> None:
        self._options = options
        self.resumed: Record | None = None
        self.is_used = bool(options.results or options.resume)
        """Whether the folder stays although the run is refused."""
        suite_path = None
        if not options.results:
            suite_path = target.path if isinstance(target, Suite) else locate_suite(target)
        if not options.resume:
            self.path = results_folder(options.results)
        elif folder := options.results or next(latest_runs(suite_path or Path()), None):
            self.path = folder.absolute()
        else:
            raise no_earlier_run(options)
        self.lock_fds = locks.enter_context(locked(self.path, "a run", notify))
        if options.resume and (reopened := _reopened(self.path)):
            self.resumed, self._note = reopened
        else:
            if options.resume:
                notify(f"The run in {self.path} stopped before its first case, so it starts anew.")
            self._note = claim(self.path, notify)
        self._note.suite = str(suite_path) if suite_path else self._note.suite
        self._note.dry_run = options.dry_run

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            with writing_in(self.path, self._note):
                yield
        finally:
            if not self.is_used:
                with suppress(OSError):
                    remove_run(self.path)
                    self.path.rmdir()

    @property
    def unfixed(self) -> list[str]:
        return self._note.unfixed or []

    def inherit(self, suite: Suite) -> Path | None:
        """Take over the failures of the run before, whose folder is returned.

        Call it under the suite's lock, since that run may have been going on until then.
        """
        note, options, earlier = self._note, self._options, None
        note.suite = str(suite.path)
        if note.unfixed is not None:
            earlier = self.path / PREVIOUS
        elif not self.resumed and (options.rerun_failed or not options.results):
            for folder in latest_runs(suite.path):
                if (known := settled_note(folder)) and known.unfixed is not None:
                    earlier, note.unfixed = folder, known.unfixed
                    break
        note.save(self.path)
        return earlier

    def listed(self, cases: Sequence[Case]) -> None:
        """A file that could not be collected was one case, and its tests now take its place.

        So it is with an entry, if the run stopped before it was listed.
        """
        if unfixed := set(self.unfixed):
            tests = [case for case in cases if case.family in unfixed or case.entry in unfixed]
            unfixed -= {name for case in tests for name in (case.family, case.entry)}
            self._note.unfixed = sorted(unfixed.union(case.id for case in tests))

    def stopped_before_listing(self) -> None:
        """Its journal has each entry as one case, so it cannot be continued."""
        self._note.is_unlisted = not self.resumed

    def ended(self, record: Record) -> None:
        self._note.unfixed = unfixed_after(record, self.unfixed)

    def moved(self, path: Path) -> Path:
        """Where a file of the earlier run in this folder is now. Any other path stays."""
        if not self.resumed and path.resolve().is_relative_to(self.path.resolve()):
            twin = self.path / PREVIOUS / path.resolve().relative_to(self.path.resolve())
            return twin if twin.exists() else path
        return path


def _reopened(folder: Path) -> tuple[Record, FolderNote] | None:
    """None if the run there stopped before it knew its cases."""
    stored = read_note(folder)
    if stored and (stored.is_unlisted or not (folder / JOURNAL_NAME).exists()):
        return None
    record, note = read_record(folder), settled_note(folder) or FolderNote()
    if record.exit_code == 0:
        withdraw_reports(folder, note)
    return record, note


def no_earlier_run(options: RunOptions) -> InputError:
    return InputError(
        f"{options.results or DEFAULT_ROOT}: no earlier run of this suite is there. "
        "Name its folder with --results DIR."
    )


@contextmanager
def locked(folder: Path, who: str, notify: Notify) -> Iterator[tuple[int, ...]]:
    """Two runs in one folder would overwrite each other's builds, or results."""
    with closing(FolderLock(folder, f"{who}, process {os.getpid()}")) as lock:
        lock.acquire(folder, notify)
        yield lock.fds


def vacate(folder: Path, *, is_resume: bool, since_epoch_s: float) -> None:
    """For a command that was refused before it took its folder. A run that is going is left be."""
    with suppress(OSError, NpuflowError), closing(FolderLock(folder, "a refused run")) as lock:
        if (folder / JOURNAL_NAME).stat().st_mtime < since_epoch_s and lock.try_acquire():
            # A mistyped --resume must not cost the user the run that is to be resumed.
            if is_resume or read_record(folder).stop:
                _reopened(folder)
            else:
                claim(folder, lambda _: None)
