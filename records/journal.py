"""The journal: a run's events as JSON lines, appended as they happen."""

import json
import os
from contextlib import suppress
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from npuflow.records.events import JOURNAL_VERSION, Event, PlannedCase, RunStarted
from npuflow.records.migration import upgraded_start, with_causes
from npuflow.records.record import Record
from npuflow.suites.errors import InputError

JOURNAL_NAME = "journal.jsonl"

_CASE_KEYS = {field.name for field in fields(PlannedCase)}


@cache
def _adapter() -> TypeAdapter[Event]:
    return TypeAdapter(Annotated[Event, Field(discriminator="event")])


@cache
def _case_adapter() -> TypeAdapter[PlannedCase]:
    return TypeAdapter(PlannedCase)


class Journal:
    """Appends to the journal in `folder`, after dropping a torn last line."""

    def __init__(self, folder: Path) -> None:
        self._dump = _adapter().dump_json
        self._path = folder / JOURNAL_NAME
        self._file = self._path.open("a+b", buffering=0)
        self._inode = os.fstat(self._file.fileno()).st_ino
        self._file.seek(0)
        self._size = self._file.truncate(self._file.read().rfind(b"\n") + 1)

    def append(self, *events: Event) -> None:
        lines = b"".join(self._dump(event) + b"\n" for event in events)
        while lines:  # a short write means a full disk, which the next one reports
            written = self._file.write(lines)
            self._size, lines = self._size + written, lines[written:]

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

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._offset = 0

    def read(self, until: int | None = None) -> list[Event]:
        """The events that have been completed since the last call, up to byte `until`."""
        with (self.folder / JOURNAL_NAME).open("rb") as file:
            file.seek(self._offset)
            data = file.read(-1 if until is None else until - self._offset)
        *lines, unfinished = data.split(b"\n")
        is_first = not self._offset
        self._offset += len(data) - len(unfinished)
        return [
            _start(line) if is_first and not number else _adapter().validate_json(line)
            for number, line in enumerate(lines)
            if line.strip()
        ]


def read_record(folder: Path) -> Record:
    """The record of the run in `folder`, finished or not."""
    path = folder / JOURNAL_NAME
    try:
        *lines, _torn = path.read_bytes().split(b"\n")
    except OSError as error:
        raise InputError(
            f"{path}: {error.strerror}. Name the results folder of an npuflow run."
        ) from None
    events = [_parse(path, number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if not events or not isinstance(events[0], RunStarted):
        raise InputError(f"{path}: the journal has no start, so nothing ran. Start a new run.")
    try:
        start, rest = events[0], events[1:]
        return Record(folder, start, with_causes(start, rest) if start.version == 1 else rest)
    except KeyError as error:
        raise InputError(f"{path}: the events of case {error} are incomplete.") from None


def _parse(path: Path, number: int, line: bytes) -> Event:
    try:
        return _start(line) if number == 1 else _adapter().validate_json(line)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (ValidationError, ValueError, KeyError, TypeError):
        raise InputError(f"{path}:{number}: this line is not an event of a run.") from None


def _as_case(decoded: dict[str, Any]) -> PlannedCase | dict[str, Any]:
    """Convert each case as soon as it is decoded. As dicts, they take three times the memory."""
    if decoded.keys() == _CASE_KEYS:
        with suppress(ValidationError):  # it may be of a later version, which is reported as such
            return _case_adapter().validate_python(decoded)
    return decoded


def _start(line: bytes) -> Event:
    start = json.loads(line, object_hook=_as_case)
    if (version := start["version"]) > JOURNAL_VERSION:
        raise InputError(
            f"this journal has version {version}, and this npuflow reads up to "
            f"{JOURNAL_VERSION}. Upgrade npuflow."
        )
    return _adapter().validate_python(upgraded_start(start) if version == 1 else start)
