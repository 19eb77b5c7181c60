"""The body of every suite flow: follow a runner's journal with tasks, then post its results."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import httpx
from prefect import State, get_run_logger
from prefect.client.schemas.objects import StateType
from prefect.events import emit_event

from npuflow.flows.progress import FlowProgress
from npuflow.flows.run_control import RunnerStatus
from npuflow.flows.run_page import RunPage
from npuflow.records.events import CardQuarantined, Event, Notice, RunResumed, RunStarted
from npuflow.records.journal import JOURNAL_NAME, JournalTail
from npuflow.records.layout import LOGS, PREPARE_LOG
from npuflow.records.logs import log_excerpt
from npuflow.records.record import Record
from npuflow.scheduling.batching.task_costs import MOST_CASES
from npuflow.server.api import api_problem
from npuflow.server.private_api import QuietState, ignore_suspension
from npuflow.tasks.grouper import StageGrouper
from npuflow.tasks.submitter import TaskSubmitter
from npuflow.tasks.threads import until_done
from npuflow.tasks.windows import WindowGrouper

_READ_EVERY_S = 0.05
_READ_BYTES = 2**20


class JournalFollower:
    """Make it in a flow."""

    def __init__(
        self, page: RunPage, status: Callable[[], RunnerStatus], outage_s: float = 0.0
    ) -> None:
        """`outage_s` is how long to wait for a server that is down when the run ends."""
        self.tasks = TaskSubmitter(page.api, page.flow_run)
        self._page = page
        self._status = status
        self._outage_s = outage_s
        self._told_to_stop = threading.Event()
        self._logger = get_run_logger()
        self._tail: JournalTail | None = None
        self._grouper: WindowGrouper
        self._progress: FlowProgress
        self._read_to = 0
        self._said_early: list[str] = []
        self._is_past_our_run = False
        ignore_suspension()

    def follow(
        self, suite: str, cancel: Callable[[], None] = lambda: None, announced: bool = True
    ) -> RunnerStatus:
        """Return once the runner has ended. A signal to the flow has it cancelled first.

        `suite` is the name to go by if the runner never gets to read the suite's own.
        """

        def stop() -> None:
            self._told_to_stop.set()
            cancel()

        return until_done(lambda: self._follow(suite, announced), stop)

    def _follow(self, suite: str, announced: bool) -> RunnerStatus:
        try:
            while True:
                status = self._status()  # first, so that whatever came before its end is read
                if not self._catch_up(status):
                    if status.end:
                        break
                    time.sleep(_READ_EVERY_S)
        finally:
            if self._tail:
                self._grouper.close()
                self._submit()
            self.tasks.finish()
        self._await_server()
        if announced:
            announce(suite, status)
        if self._tail:
            self._progress.show(is_last=True)
        if status.files and status.end.prepare_failed:
            excerpt = log_excerpt(status.files / LOGS / PREPARE_LOG)
            self._logger.error("%s\n%s", status.end.message, excerpt)
        show_reports(self._page, status)
        return status

    def _await_server(self) -> None:
        """Prefect gives up on a final state within a minute, and the run then stays Running."""
        give_up_at = time.monotonic() + self._outage_s
        while time.monotonic() < give_up_at and api_problem(self._page.api):
            if self._told_to_stop.wait(1):
                return

    def _catch_up(self, status: RunnerStatus) -> bool:
        """Return whether the journal had anything new."""
        for message in status.notices[len(self._said_early) :]:
            self._said_early.append(message)
            self._logger.info("%s", message)
        events: Sequence[Event] = ()
        if status.journal and not self._is_past_our_run:
            with suppress(FileNotFoundError):  # the runner notices that too, and says so
                self._tail = self._tail or self._begin(status)
                events = self._read(self._tail)
        for event in events:
            # A later --resume appends to the same journal, and is a flow run of its own.
            self._is_past_our_run |= isinstance(event, RunResumed)
            if not self._is_past_our_run:
                self._hear(event)
        if self._tail:
            if not events:
                self._grouper.settle()
            self._submit()
            self._progress.show()
        return bool(events)

    def _read(self, tail: JournalTail) -> list[Event]:
        """A part at a time, since a flow that starts late has a whole journal to catch up on."""
        size = (tail.folder / JOURNAL_NAME).stat().st_size
        while self._read_to < size:
            self._read_to = min(size, self._read_to + _READ_BYTES)
            if events := tail.read(until=self._read_to):
                return events
        return []

    def _begin(self, status: RunnerStatus) -> JournalTail:
        run, files = status.journal, status.files
        assert run and files
        is_large = run.cases > MOST_CASES
        tail, self._read_to = JournalTail(files, keeps_cases=not is_large), run.offset
        events = tail.read(until=run.offset)
        if not events or not isinstance(events[0], RunStarted):
            raise FileNotFoundError  # the disk was full, or a case has emptied the journal
        self._grouper = WindowGrouper(run, files)
        if not is_large:
            self._grouper = StageGrouper(run, files, Record(run.results, events[0], events[1:]))
        self._progress = FlowProgress(self._page, run.suite, run.cases, run.ended, run.failed)
        with suppress(httpx.HTTPError):
            self._page.introduce(run)
        self._logger.info("Results go to %s on %s", run.results, run.host)
        if self._page.url:
            self._logger.info("The report, once the run has ended: %s/report.html", self._page.url)
        for message in run.notices:
            self._say(message)
        return tail

    def _hear(self, event: Event) -> None:
        self._grouper.hear(event)
        self._progress.hear(event)
        if isinstance(event, Notice):
            self._say(event.message)
        elif isinstance(event, CardQuarantined):
            self._logger.warning("Card %s is quarantined: %s", event.card, event.reason)

    def _say(self, message: str) -> None:
        if message not in self._said_early:
            self._logger.info("%s", message)

    def _submit(self) -> None:
        for group in self._grouper.take_new():
            group.results_url = self._page.url
            self.tasks.submit(group)


def show_reports(page: RunPage, status: RunnerStatus) -> None:
    """Post the summary and the timeline, if the runner wrote them."""
    if status.journal and status.files and status.end and status.end.summary:
        with suppress(httpx.HTTPError):
            page.show_summary(status.journal, status.files)
            page.show_timeline(status.journal, status.files)
        if page.url:
            get_run_logger().info("The report: %s/report.html", page.url)


def final_state(status: RunnerStatus) -> State[Any]:
    kind, message = status.verdict()
    return QuietState(type=StateType(kind), message=message)


def announce(suite: str, status: RunnerStatus) -> None:
    """Emit npuflow.suite.finished, and npuflow.suite.failed too unless the suite passed."""
    run, end = status.journal, status.end
    assert end
    suite, message = run.suite if run else suite, status.verdict()[1]
    resource = {"prefect.resource.id": f"npuflow.suite.{suite}", "prefect.resource.name": suite}
    payload: dict[str, Any] = {"suite": suite, "exit_code": end.exit_code, "message": message}
    if run:
        payload |= {
            "summary": end.summary,
            "failed": list(end.failed),
            "commit": run.commit,
            "host": run.host,
            "results": str(run.results),
        }
    for event in ("finished", "failed") if end.exit_code else ("finished",):
        emit_event(f"npuflow.suite.{event}", resource, payload=payload)
