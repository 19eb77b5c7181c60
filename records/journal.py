"""The journal: a run's events as JSON lines, appended as they happen."""

import os
from collections.abc import Iterable, Iterator, Sequence
from mmap import ACCESS_READ, mmap
from pathlib import Path

from npuflow.records.encoding import EventDecoder, EventEncoder
from npuflow.records.events import Event, RunStarted
from npuflow.records.migration import with_causes
from npuflow.records.record import Record
from npuflow.suites.collector import collector_paused
from npuflow.suites.errors import InputError

JOURNAL_NAME = "journal.jsonl"

_WRITE_BYTES = 2**20


class Journal:
    """Appends to the journal in `folder`, after dropping a torn last line."""

    def __init__(self, folder: Path, planned_ids: Sequence[str] = ()) -> None:
        self._encoder = EventEncoder(planned_ids)
        self._path = folder / JOURNAL_NAME
        self._file = self._path.open("a+b", buffering=0)
        found = os.fstat(self._file.fileno())
        self._inode, self._size = found.st_ino, found.st_size
        if self._size:
            with mmap(self._file.fileno(), 0, access=ACCESS_READ) as content:
                self._size = content.rfind(b"\n") + 1
            self._file.truncate(self._size)

    def append(self, *events: Event) -> None:
        lines = bytearray()
        for event in events:
            for line in self._encoder.lines(event):
                lines += line
                if len(lines) >= _WRITE_BYTES:
                    self._write(lines)
        self._write(lines)

    def _write(self, lines: bytearray) -> None:
        while lines:  # a short write means a full disk, which the next one reports
            written = self._file.write(lines)
            self._size += written
            del lines[:written]

    def is_in_place(self) -> bool:
        """Whether its path still leads to it, and to all that was written."""
        try:
            found = self._path.stat()
        except OSError:
            return False
        return found.st_ino == self._inode and found.st_size >= self._size

    def close(self) -> None:
        with self._file:
            os.fsync(self._file.fileno())


class JournalTail:
    """Reads a journal that another process is still writing."""

    def __init__(self, folder: Path, keeps_cases: bool = True) -> None:
        self.folder = folder
        self._offset = 0
        self._decoder = EventDecoder(keeps_cases)

    def read(self, until: int | None = None) -> list[Event]:
        """The events that have been completed since the last call, up to byte `until`."""
        events = []
        with (self.folder / JOURNAL_NAME).open("rb") as file:
            file.seek(self._offset)
            for line in file:
                is_beyond = until is not None and self._offset + len(line) > until
                if is_beyond or not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                if line.strip() and (event := self._decoder.event(line)):
                    events.append(event)
        return events


def read_record(folder: Path) -> Record:
    """The record of the run in `folder`, finished or not."""
    path = folder / JOURNAL_NAME
    try:
        with path.open("rb") as file, collector_paused():
            events = _events(path, file)
            if not isinstance(start := next(events, None), RunStarted):
                raise InputError(
                    f"{path}: the journal has no start, so nothing ran. Start a new run."
                )
            return Record(
                folder, start, with_causes(start, events) if start.version == 1 else events
            )
    except OSError as error:
        raise InputError(
            f"{path}: {error.strerror}. Name the results folder of an npuflow run."
        ) from None
    except KeyError as error:
        raise InputError(f"{path}: the events of case {error} are incomplete.") from None


def _events(path: Path, lines: Iterable[bytes]) -> Iterator[Event]:
    decoder = EventDecoder()
    for number, line in enumerate(lines, 1):
        try:
            if line.endswith(b"\n") and line.strip() and (event := decoder.event(line)):
                yield event
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path}:{number}: this line is not an event of a run.") from None
