"""Join the results folders of shards into one: its journal, its logs and its reports."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from npuflow.records.events import RunStarted, Stop
from npuflow.records.journal import JOURNAL_NAME, Journal, read_record
from npuflow.records.layout import LOGS
from npuflow.records.merge import logs_of_shard, merged_events, whole_run
from npuflow.records.record import Record
from npuflow.records.shard_checks import (
    check_shards,
    other_edits,
    shard_of,
    shortfall,
    unknown_edits,
)
from npuflow.reports.writer import write_reports
from npuflow.runner.results.folder import PREVIOUS, claim, results_folder
from npuflow.runner.results.note import unfixed_after, writing_in
from npuflow.runner.results.ownership import locked
from npuflow.runner.run import RunResult
from npuflow.suites.errors import InputError, MachineError
from npuflow.suites.messages import Notify


def merge_folders(paths: Sequence[Path], results: Path | None, notify: Notify) -> RunResult:
    """A folder that cannot be read stands for a missing shard, if one is missing."""
    folders = [folder for folder in _folders(paths) if not _is_the_last_merge(folder, results)]
    for folder in folders:
        if results and _would_move(results, folder):
            raise InputError(f"{folder}: the merge would overwrite it. Name another --results.")
    with ExitStack() as held:
        if results:
            held.enter_context(locked(results, "a merge", notify))
            with _explaining_errors():
                if results.is_dir():  # an earlier merge must not outlast a refusal
                    claim(results, notify)
        return _merge(folders, results, notify)


def _merge(folders: Sequence[Path], results: Path | None, notify: Notify) -> RunResult:
    records, unread = [], []
    for folder in folders:
        try:
            records.append(read_record(folder))
        except InputError as error:
            unread.append(str(error))
    if not records:
        raise InputError(next(iter(unread), "Name the results folder of each shard."))
    check_shards(records)
    count = shard_of(records[0]).count
    if unread and len(records) == count:
        raise InputError(unread[0])
    if differs := other_edits(records):
        raise InputError(f"The shards cannot be merged: {differs}.")
    notices = [*unread, *unknown_edits(records)]
    for message in notices:
        notify(message)
    return write_merged(whole_run(records), records, shortfall(records, count), notices, results)


def _folders(paths: Sequence[Path]) -> Iterator[Path]:
    """A CI system downloads each job's folder into one parent, which stands for them all."""
    for path in paths:
        folder = path.absolute().parent if path.name == JOURNAL_NAME else path.absolute()
        inside = sorted(journal.parent for journal in folder.glob(f"*/{JOURNAL_NAME}"))
        # An earlier run that was set aside must not stand in for one that left no journal.
        inside = [shard for shard in inside if shard.name != PREVIOUS]
        yield from inside if inside and not any(folder.glob(JOURNAL_NAME)) else [folder]


def _is_the_last_merge(folder: Path, results: Path | None) -> bool:
    """A pattern such as shards/* also finds the folder that the merge is to be written to."""
    if results is None or results.resolve() != folder.resolve():
        return False
    with suppress(InputError):
        return read_record(folder).start.merged_from is not None
    return not (folder / JOURNAL_NAME).exists()


def _would_move(results: Path, shard: Path) -> bool:
    results, shard = results.resolve(), shard.resolve()
    return shard == results or any(shard.is_relative_to(results / n) for n in (PREVIOUS, LOGS))


def write_merged(
    whole: RunStarted,
    records: Sequence[Record],
    stop: Stop | None,
    notices: Sequence[str],
    results: Path | None,
) -> RunResult:
    start, *events = merged_events(whole, records, stop, notices)
    assert isinstance(start, RunStarted)
    with _explaining_errors():
        folder = results_folder(results)
        note = claim(folder, lambda _: None)
        with writing_in(folder, note):
            with closing(Journal(folder)) as journal:
                journal.append(start, *events)
            for shard in records:
                _copy_logs(shard.folder / LOGS, folder / logs_of_shard(shard_of(shard).number))
            record = Record(folder, start, events)
            note.suite, note.unfixed = start.suite_path, unfixed_after(record, note.unfixed or ())
            return RunResult(record, write_reports(record))


@contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MachineError(
            f"{error.filename or 'The merged results'}: {error.strerror}. "
            "Once that is fixed, merge again."
        ) from error


def _copy_logs(source: Path, target: Path) -> None:
    """No link is followed, since a shard's folder comes from another machine."""
    target.mkdir(parents=True, exist_ok=True)
    for log in () if source.is_symlink() else source.glob("*"):
        if log.is_file() and not log.is_symlink():
            shutil.copyfile(log, target / log.name)
