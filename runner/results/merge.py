"""Join the results folders of shards into one: its journal, its logs and its reports."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from npuflow.records.events import RunStarted, Stop
from npuflow.records.journal import JOURNAL_NAME, Journal, read_record
from npuflow.records.layout import LOGS
from npuflow.records.merge import logs_of_shard, merged_events, whole_run
from npuflow.records.record import Record
from npuflow.records.shard_checks import check_shards, shard_of, shortfall
from npuflow.reports.writer import write_reports
from npuflow.runner.results.folder import PREVIOUS, results_folder, set_aside
from npuflow.runner.run import RunResult
from npuflow.suites.errors import InputError, MachineError
from npuflow.suites.messages import Notify


def merge_folders(paths: Sequence[Path], results: Path | None, notify: Notify) -> RunResult:
    """A folder that cannot be read stands for a missing shard, if one is missing."""
    records, unread = [], []
    for folder in _folders(paths):
        try:
            record = read_record(folder)
        except InputError as error:
            unread.append(str(error))
            continue
        is_target = results is not None and results.resolve() == folder.resolve()
        if is_target and record.start.merged_from is not None:
            continue  # a pattern such as shards/* also finds the last merge
        if results and _would_move(results, folder):
            raise InputError(f"{folder}: the merge would overwrite it. Name another --results.")
        records.append(record)
    if not records:
        raise InputError(next(iter(unread), "Name the results folder of each shard."))
    check_shards(records)
    count = shard_of(records[0]).count
    if unread and len(records) == count:
        raise InputError(unread[0])
    for message in unread:
        notify(message)
    return write_merged(whole_run(records), records, shortfall(records, count), unread, results)


def _folders(paths: Sequence[Path]) -> Iterator[Path]:
    """A CI system downloads each job's folder into one parent, which stands for them all."""
    for path in paths:
        folder = path.absolute().parent if path.name == JOURNAL_NAME else path.absolute()
        inside = sorted(journal.parent for journal in folder.glob(f"*/{JOURNAL_NAME}"))
        # An earlier run that was set aside must not stand in for one that left no journal.
        inside = [shard for shard in inside if shard.name != PREVIOUS]
        yield from inside if inside and not any(folder.glob(JOURNAL_NAME)) else [folder]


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
    try:
        folder = results_folder(results)
        set_aside(folder)
        with closing(Journal(folder)) as journal:
            for event in (start, *events):
                journal.append(event)
        for shard in records:
            _copy_logs(shard.folder / LOGS, folder / logs_of_shard(shard_of(shard).number))
        record = Record(folder, start, events)
        explanation = write_reports(record)
    except OSError as error:
        raise MachineError(
            f"{error.filename or 'The merged results'}: {error.strerror}. "
            "Once that is fixed, merge again."
        ) from error
    return RunResult(record, explanation)


def _copy_logs(source: Path, target: Path) -> None:
    """No link is followed, since a shard's folder comes from another machine."""
    target.mkdir(parents=True, exist_ok=True)
    for log in () if source.is_symlink() else source.glob("*"):
        if log.is_file() and not log.is_symlink():
            shutil.copyfile(log, target / log.name)
