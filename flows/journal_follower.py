"""The body of every suite flow: follow a runner's journal with tasks, then post its results."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple
from uuid import UUID

import httpx
from prefect import State, get_run_logger
from prefect.runtime import flow_run

from npuflow.flows.artifacts import ProgressArtifact, announce, final_state, publish_reports
from npuflow.flows.run_control import RunnerStatus
from npuflow.records.events import CardQuarantined, Event, Notice, RunEnded, RunResumed, RunStarted
from npuflow.records.journal import JournalTail
from npuflow.records.layout import LOGS, PREPARE_LOG
from npuflow.records.logs import log_excerpt
from npuflow.records.record import Record
from npuflow.server.api import Api, api_problem
from npuflow.server.private_api import ignore_suspension
from npuflow.suites.text import one_line
from npuflow.tasks.batches_first import BatchesFirst
from npuflow.tasks.grouper import StageGrouper
from npuflow.tasks.submitter import TaskSubmitter
from npuflow.tasks.threads import until_done

_READ_EVERY_S = 0.05
_PROGRESS_EVERY_S = 2.0


class Followed(NamedTuple):
    state: State[Any]
    """For the flow to return. Completed only if the suite passed."""
    exit_code: int
    record: Record | None
    """None if the run never began: a failed fetch, a bad suite file, no card."""


class JournalFollower:
    """Make it in a flow."""

    def __init__(self, api: Api, status: Callable[[], RunnerStatus], outage_s: float = 0.0) -> None:
        """`outage_s` is how long to wait for a server that is down when the run ends."""
        self._api = api
        self._outage_s = outage_s
        self._told_to_stop = threading.Event()
        self.tasks = TaskSubmitter(api, UUID(flow_run.id))
        self._progress = ProgressArtifact(api, UUID(flow_run.id))
        self._status = status
        self._logger = get_run_logger()
        self._record: Record | None = None
        self._tail: JournalTail | None = None
        self._batches_first = BatchesFirst()
        self._grouper: StageGrouper | None = None
        self._said_early: list[str] = []
        self._is_past_our_run = False
        self._has_begun = False
        ignore_suspension()

    def follow(
        self, suite: str, cancel: Callable[[], None] = lambda: None, announced: bool = True
    ) -> Followed:
        """Return once the runner has ended. A signal to the flow has it cancelled first.

        `suite` is the name to go by if the runner never gets to read the suite's own.
        """

        def stop() -> None:
            self._told_to_stop.set()
            cancel()

        return until_done(lambda: self._follow(suite, announced), stop)

    def _follow(self, suite: str, announced: bool) -> Followed:
        shown_at_s = time.monotonic()
        try:
            while not (status := self._catch_up()).end:
                time.sleep(_READ_EVERY_S)
                if time.monotonic() - shown_at_s > _PROGRESS_EVERY_S:
                    self._show_progress()
                    shown_at_s = time.monotonic()
        finally:
            if self._grouper:
                self._grouper.close()
            self.tasks.finish()
        self._await_server()
        record, (exit_code, message) = self._record, status.end
        state = final_state(record, exit_code, message, status.cancelled)
        if announced:
            announce(
                one_line(record.start.suite, 100) if record else suite, record, exit_code, state
            )
        if record and status.files:
            if record.stop and exit_code == 1 and not any(c.stages for c in record.cases.values()):
                excerpt = log_excerpt(status.files / LOGS / PREPARE_LOG)
                self._logger.error("%s\n%s", record.stop.reason, excerpt)
            self._show_progress()
            with suppress(httpx.HTTPError):
                publish_reports(record, status.files)
        return Followed(state, exit_code, record)

    def _await_server(self) -> None:
        """Prefect gives up on a final state within a minute, and the run then stays Running."""
        give_up_at = time.monotonic() + self._outage_s
        while time.monotonic() < give_up_at and api_problem(self._api):
            if self._told_to_stop.wait(1):
                return

    def _catch_up(self) -> RunnerStatus:
        status = self._status()  # first, so that whatever came before its end is read below
        for message in status.notices[len(self._said_early) :]:
            self._said_early.append(message)
            self._logger.info("%s", message)
        events: list[Event] = []
        if status.journal and status.files and not self._is_past_our_run:
            with suppress(FileNotFoundError):  # the runner notices that too, and says so
                if not self._tail:
                    self._tail = JournalTail(status.files)
                    if earlier := self._tail.read(until=status.journal.offset):
                        self._begin(earlier, status)
                events = self._tail.read()
        for event in self._batches_first.sort(events, are_last=bool(status.end)):
            self._hear(event, status)
        if self._grouper:
            if not events:
                self._grouper.settle()
            for group in self._grouper.take_new():
                self.tasks.submit(group)
        return status

    def _begin(self, events: list[Event], status: RunnerStatus) -> None:
        assert status.journal and status.files and isinstance(events[0], RunStarted)
        self._record = Record(status.journal.results, events[0], events[1:])
        self._grouper = StageGrouper(self._record, status.files)
        self._logger.info("Results go to %s on %s", self._record.folder, self._record.start.host)

    def _hear(self, event: Event, status: RunnerStatus) -> None:
        # A later --resume appends to the same journal, and is a flow run of its own.
        self._is_past_our_run |= self._has_begun and isinstance(event, RunResumed)
        self._has_begun = True
        if self._is_past_our_run:
            return
        if not self._record or not self._grouper:
            self._begin([event], status)
            return
        self._record.apply(event)
        self._grouper.hear(event)
        if isinstance(event, Notice) and event.message not in self._said_early:
            self._logger.info("%s", event.message)
        elif isinstance(event, CardQuarantined):
            self._logger.warning("Card %s is quarantined: %s", event.card, event.reason)
        elif isinstance(event, RunEnded):
            self._grouper.close()

    def _show_progress(self) -> None:
        if self._record:
            with suppress(httpx.HTTPError):
                self._progress.show(self._record)
