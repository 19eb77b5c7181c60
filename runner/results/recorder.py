"""Pass each event of a run to its journal, its record and whoever is looking on."""

import time
from contextlib import suppress

from npuflow.records.events import Event, Notice, Stop
from npuflow.records.journal import JOURNAL_NAME, Journal
from npuflow.records.layout import LOGS
from npuflow.records.record import Record
from npuflow.suites.errors import MachineError


class Listener:
    """Someone who looks on. No method may block."""

    def begin(self, record: Record) -> None:
        """The record so far, which is not empty if the run is being resumed."""

    def hear(self, event: Event) -> None:
        pass

    def show(self, text: str) -> None:
        """As `RunControl.show` describes."""


class Recorder:
    """Events wait for `flush`, so that the next run is started before the last is written down."""

    def __init__(self, record: Record, listener: Listener) -> None:
        self.record = record
        self.origin = time.monotonic() - record.now_s
        self.fault: Stop | None = None
        """Set once the journal cannot be written. The record in memory stays whole."""
        self._journal = Journal(record.folder, record.planned_ids)
        self.listener = listener
        self._unwritten: list[tuple[Event, bool]] = []
        listener.begin(record)

    def now_s(self) -> float:
        return time.monotonic() - self.origin

    def add(self, event: Event, is_news: bool = True) -> None:
        """The listener is spared what the user has already been told."""
        self._unwritten.append((event, is_news))

    def notify(self, message: str) -> None:
        self.add(Notice(at_s=self.now_s(), message=message))

    def flush(self) -> None:
        events, self._unwritten = self._unwritten, []
        if events and not self.fault:
            try:
                self._journal.append(*(event for event, _ in events))
            except OSError as error:
                reason = f"cannot write to {self.record.folder / JOURNAL_NAME}: {error.strerror}"
                self.fault = Stop(reason, MachineError.exit_code)
            if not self._journal.is_in_place():
                self.fault = Stop("its results folder was emptied", MachineError.exit_code)
        for event, is_news in events:
            self.record.apply(event)
            if is_news:
                self.listener.hear(event)

    def close(self) -> None:
        self.flush()
        with suppress(OSError):
            self._journal.close()

    def check_folder(self) -> None:
        """A verdict whose journal and logs are gone can be neither checked nor resumed."""
        if not (self._journal.is_in_place() and (self.record.folder / LOGS).is_dir()):
            raise MachineError(
                f"{self.record.folder}: something removed the journal or the logs during the run, "
                "so its results are lost. If a case or a clean-up job empties that folder, name "
                "another with --results DIR. Then start a new run."
            )
