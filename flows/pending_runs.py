"""The runs that the embedded server has not stored yet. Each has a folder in the server's own.

pending/KEY/run.json    what the runner has said so far
pending/KEY/running     locked for as long as its runner lives or a flow follows it
pending/KEY/results     and pending/KEY/copy/ are those of its `ResultsCopy`
"""

import fcntl
import json
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from npuflow.flows.results_copy import ResultsCopy
from npuflow.records.journal import JOURNAL_NAME, read_record
from npuflow.records.record import Record
from npuflow.runner.flow.messages import Begin, End, Follow
from npuflow.runner.flow.outline import end_message, follow_message

FAILED = "recorder.failed"
"""This file is in the server's folder from a recording that failed until one that works."""

_VERSION = 2
_HEAD_BYTES = 200  # of the journal, which hold the run's id


class PendingRun(ResultsCopy):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.server_folder = folder.parents[1]
        self.lock: int | None = None
        self._said: dict[str, Any] = {"version": _VERSION}

    @classmethod
    def all_in(cls, server_folder: Path) -> list[Self]:
        """The oldest first."""
        return [cls(path.parent) for path in sorted(server_folder.glob("pending/*/run.json"))]

    @classmethod
    def create(cls, server_folder: Path, begin: Begin) -> Self:
        run = cls(server_folder / "pending" / f"{begin.at:017.6f}-{begin.key}")
        run.folder.mkdir(parents=True)
        run.lock = os.open(run.folder / "running", os.O_CREAT | os.O_RDWR, 0o600)
        fcntl.flock(run.lock, fcntl.LOCK_EX)
        run._write(begin=begin)
        return run

    def follow(self, run: Follow) -> None:
        self.link_to(run.results)
        self._write(journal=(str(run.results), *run[1:]), head=self._head())

    def end(self, end: End, record: Record | None) -> None:
        """Only the first end counts."""
        if self.lock is None:
            return
        try:
            self.make(record)
            self._write(end=end, ended_at=time.time())
        finally:
            os.close(self.lock)
            self.lock = None

    def read(self) -> tuple[Begin, Follow | None, End | None]:
        said = self._said = json.loads((self.folder / "run.json").read_bytes())
        journal, end = None, End(*said["end"]) if "end" in said else None
        # If the runner was killed, another run may have the results folder by now.
        if "journal" in said and said["head"] == self._head():
            if said["version"] == 1:
                return Begin(*said["begin"]), *self._from_version_1(end)
            journal = Follow(Path(said["journal"][0]), *said["journal"][1:])
        return Begin(*said["begin"]), journal, end

    @property
    def ended_at(self) -> float:
        """Call it after `read`. A runner that was killed ended with its last event."""
        with suppress(KeyError):
            return float(self._said["ended_at"])
        written = self.files / JOURNAL_NAME
        is_ours = self._said.get("head") == self._head()
        return (written if is_ours else self.folder / "run.json").stat().st_mtime

    def is_left(self) -> bool:
        """Whether it has neither a runner nor a flow."""
        with suppress(BlockingIOError, FileNotFoundError), (self.folder / "running").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return (self.folder / "run.json").exists()
        return False

    def count_failure(self) -> int:
        """How often the recording has failed now."""
        with (self.folder / "failures").open("ab") as failures:
            failures.write(b".")
            return failures.tell()

    def remove(self) -> None:
        (self.folder / "run.json").unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _from_version_1(self, end: End | None) -> tuple[Follow, End | None]:
        """It said only where the run's first event is, and how the run had ended."""
        record, (results, offset) = read_record(self.files), self._said["journal"]
        with (self.files / JOURNAL_NAME).open("rb") as journal:
            offset = journal.seek(offset) + len(journal.readline())
        run = follow_message(record)._replace(
            results=Path(results), offset=offset, ended=0, failed=0, notices=()
        )
        return run, end and end_message(end.exit_code, end.message, record)

    def _head(self) -> str:
        try:
            with (self.files / JOURNAL_NAME).open("rb") as journal:
                return journal.read(_HEAD_BYTES).hex()
        except OSError:
            return ""

    def _write(self, **more: Any) -> None:
        self._said |= more
        new = self.folder / "run.json.new"
        new.write_text(json.dumps(self._said))
        new.replace(self.folder / "run.json")
