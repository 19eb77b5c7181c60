"""The runs that the embedded server has not stored yet. Each has a folder in the server's own.

pending/KEY/run.json    what the runner has said so far
pending/KEY/running     locked for as long as its runner lives or a flow follows it
pending/KEY/results     a link to the results folder, and at the run's end to `copy`
pending/KEY/copy/       what Prefect needs of the results, which the user is now free to delete
"""

import fcntl
import json
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from npuflow.records.journal import JOURNAL_NAME
from npuflow.records.layout import LOGS, PREPARE_LOG
from npuflow.records.record import Record
from npuflow.runner.flow.messages import Begin, End, Follow

FAILED = "recorder.failed"
"""This file is in the server's folder from a recording that failed until one that works."""

_VERSION = 1
_MOST_LOGS = 1000
_HEAD_BYTES = 200  # of the journal, which hold the run's id


class PendingRun:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = folder / "results"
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

    def follow(self, results: Path, offset: int) -> None:
        self.files.symlink_to(results.absolute())
        self._write(journal=(str(results), offset), head=self._head())

    def end(self, end: End, record: Record | None) -> None:
        """Only the first end counts."""
        if self.lock is None:
            return
        try:
            if self.files.is_symlink():
                self._copy_results(record)
            self._write(end=end, ended_at=time.time())
        finally:
            os.close(self.lock)
            self.lock = None

    def read(self) -> tuple[Begin, Follow | None, End | None]:
        said = self._said = json.loads((self.folder / "run.json").read_bytes())
        journal = None
        # If the runner was killed, another run may have the results folder by now.
        if "journal" in said and said["head"] == self._head():
            journal = Follow(Path(said["journal"][0]), said["journal"][1])
        return Begin(*said["begin"]), journal, End(*said["end"]) if "end" in said else None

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

    def _head(self) -> str:
        try:
            with (self.files / JOURNAL_NAME).open("rb") as journal:
                return journal.read(_HEAD_BYTES).hex()
        except OSError:
            return ""

    def _copy_results(self, record: Record | None) -> None:
        copy = self.folder / "copy"
        (copy / LOGS).mkdir(parents=True)
        cases = record.cases.values() if record else ()
        logs = [stage.log for case in cases for stage in case.stages if stage.failed]
        reports = (JOURNAL_NAME, "summary.md", "timeline.svg", f"{LOGS}/{PREPARE_LOG}")
        for name in {*reports, *logs[:_MOST_LOGS]}:
            with suppress(FileNotFoundError):
                try:  # they can be large, and a later run only replaces them or appends to them
                    os.link(self.files / name, copy / name)
                except OSError:
                    shutil.copyfile(self.files / name, copy / name)
        link = self.folder / "results.new"
        link.symlink_to(copy.name)
        link.replace(self.files)

    def _write(self, **more: Any) -> None:
        self._said |= more
        new = self.folder / "run.json.new"
        new.write_text(json.dumps(self._said))
        new.replace(self.folder / "run.json")
