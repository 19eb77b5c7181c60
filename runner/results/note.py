"""The note that marks a folder as a run's, from before that run has a journal.

It says which files the run wrote, and which failures are still to be rerun.
"""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from npuflow.files.atomic import write_atomically
from npuflow.records.journal import JOURNAL_NAME, read_record
from npuflow.records.layout import LOGS, PREPARE_LOG, WORK, file_name
from npuflow.records.outcomes import Ending, Outcome
from npuflow.records.record import Record
from npuflow.reports.writer import REPORT_FILES
from npuflow.suites.errors import InputError

NOTE_NAME = ".npuflow-run.json"


@dataclass(slots=True)
class FolderNote:
    suite: str | None = None
    """The suite's path, once it is known."""
    dry_run: bool = False
    is_unlisted: bool = False
    keep: int | None = None
    """The `keep` of the deployed run that made the folder."""
    unfixed: list[str] | None = None
    """What has failed, in this run or an earlier one, and not passed since. None is not known."""
    spans_ns: list[tuple[int, int]] = field(default_factory=list)
    """When npuflow was writing in the folder, by the clock of its disk."""
    open_since_ns: int | None = None
    """Set while npuflow writes there, and so also after a kill."""
    cut_short: list[str] = field(default_factory=list)
    """The paths that a killed run was writing after its last event."""

    def wrote(self, place: str, file: os.stat_result) -> bool:
        """Unpacking an archive gives a file an old mtime, and copying a run gives a new ctime."""
        times_ns = (file.st_mtime_ns, file.st_ctime_ns)
        if any(first <= at <= last for first, last in self.spans_ns for at in times_ns):
            return True
        return any(place == path or place.startswith(f"{path}/") for path in self.cut_short)

    def save(self, folder: Path) -> None:
        fields = {name: getattr(self, name) for name in self.__slots__}
        write_atomically(folder / NOTE_NAME, json.dumps(fields))


def read_note(folder: Path) -> FolderNote | None:
    """As it is stored."""
    try:
        fields = json.loads((folder / NOTE_NAME).read_bytes())
        return FolderNote(**{name: fields[name] for name in FolderNote.__slots__ if name in fields})
    except (OSError, ValueError, TypeError):
        return None


def settled_note(folder: Path) -> FolderNote | None:
    """None if no run has used the folder. What a kill left open is settled from the journal."""
    note = read_note(folder)
    if note and note.open_since_ns is None:
        return note
    try:
        record = read_record(folder)
    except InputError:
        record = None
    if note is None and record is None:
        return None
    note = note or FolderNote()  # the run is of an earlier release, or came without hidden files
    note.cut_short.append(f"{LOGS}/{PREPARE_LOG}")
    written = [folder / JOURNAL_NAME, folder / NOTE_NAME]
    last_ns = max(path.stat().st_mtime_ns for path in written if path.exists())
    note.spans_ns.append((note.open_since_ns or 0, last_ns))
    note.open_since_ns = None
    if record:
        note.suite, note.dry_run = record.start.suite_path, record.start.dry_run
        note.unfixed = unfixed_after(record, note.unfixed or ())
        note.cut_short += (*REPORT_FILES, *_interrupted(record))
    return note


@contextmanager
def writing_in(folder: Path, note: FolderNote) -> Iterator[None]:
    """What is written in the folder during the block is the run's."""
    note.open_since_ns = since_ns = _now_ns(folder)
    note.save(folder)
    try:
        yield
    finally:
        with suppress(OSError):  # the next run then settles it, as after a kill
            note.spans_ns.append((since_ns, _now_ns(folder)))
            note.open_since_ns = None
            note.save(folder)


def _now_ns(folder: Path) -> int:
    """A file server's clock may differ from ours."""
    (folder / NOTE_NAME).touch()
    return (folder / NOTE_NAME).stat().st_mtime_ns


def _interrupted(record: Record) -> Iterator[str]:
    for name, case in record.cases.items():
        if case.stages and case.stages[-1].ending is Ending.INTERRUPTED:
            yield from (case.stages[-1].log, f"{WORK}/{file_name(name)}")


def unfixed_after(record: Record, before: Iterable[str]) -> list[str]:
    """`before` without what has now passed, and with what failed, was blocked or was not run."""
    start = record.start
    if start.dry_run:
        return sorted(before)
    unfixed = set(before) - record.placeholders.keys()
    if start.kind == "full" and not start.shard and not record.stop:
        unfixed &= record.cases.keys()  # the others have left the suite
    if unfixed and start.options.get("stages") != "build":
        # The build that repeats share has the id of their case, and is only a part of it.
        builds = {case.original_id for case in start.cases if case.repeat_of}
        for name, case in record.cases.items():
            if name not in builds and (case.status == "PASS" or case.outcome is Outcome.XFAILED):
                unfixed.discard(case.case.original_id)
    for case in record.cases.values():
        if case.ended is None or record.cause_of(case).status == "FAIL":
            unfixed.add(case.case.original_id)
    return sorted(unfixed)
