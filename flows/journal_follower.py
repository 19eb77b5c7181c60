"""The body of every suite flow: follow a runner's journal with tasks, and grant it the cards."""

import select
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from uuid import UUID

import httpx
from prefect import get_run_logger
from prefect.client.orchestration import SyncPrefectClient

from npuflow.flows.artifacts import ProgressArtifact
from npuflow.flows.limit_keeper import LimitKeeper
from npuflow.processes.channel import Channel, Message
from npuflow.records.events import CardQuarantined, Event, Notice, RunStarted
from npuflow.records.journal import JournalTail
from npuflow.records.record import Record
from npuflow.tasks.grouping import Grouping
from npuflow.tasks.submission import Submission
from npuflow.tasks.threads import start_thread

_TAIL_EVERY_S = 0.05
_LOOK_UP_EVERY_S = 2.0


class JournalFollower:
    def __init__(
        self,
        channel: Channel,
        client: SyncPrefectClient,
        flow_run: UUID,
        interrupt: Callable[[], None] | None = None,
    ) -> None:
        """`interrupt` stops a runner that does not listen yet: it fetches, waits or prepares."""
        self.record: Record | None = None
        self.cancelled = False
        self.end: Message | None = None
        """The runner's last word, if it lived to say one."""
        self.tasks = Submission(client, flow_run)
        self.progress = ProgressArtifact(client, flow_run)
        self.grants = LimitKeeper(client, flow_run, self.send)
        self._channel = channel
        self._interrupt = interrupt
        self._said_early: set[str] = set()
        self._client = client
        self._flow_run = flow_run
        self._sending = threading.Lock()
        self._logger = get_run_logger()
        self._tail: JournalTail | None = None
        self._grouping: Grouping | None = None
        self._over = threading.Event()

    def send(self, message: Message) -> None:
        with self._sending:
            self._channel.send(message)

    def follow(self) -> None:
        """Return once the runner has ended. A signal to the flow stops the runner first."""
        self.send({"type": "running"})
        start_thread(self._look_up)
        start_thread(self._read)
        try:
            self._over.wait()
        finally:
            if not self._over.is_set():
                self._cancel()
                self._over.wait()

    def _cancel(self) -> None:
        self.send({"type": "cancel"})
        if self._interrupt and not self.record and not self.cancelled:
            self._interrupt()
        self.cancelled = True

    def _read(self) -> None:
        """In a thread, since Prefect raises signals as exceptions in the main one, at any point."""
        try:
            while not self.end and not self._channel.closed:
                if (
                    self._channel.has_early
                    or select.select([self._channel.fd], [], [], _TAIL_EVERY_S)[0]
                ):
                    for message in self._channel.receive():
                        self._obey(message)
                for event in self._tail.read() if self._tail else ():
                    self._hear(event)
        finally:
            if self._grouping:
                self._grouping.close()
            self.grants.close()
            self._over.set()

    def _obey(self, message: Message) -> None:
        if message["type"] == "end":
            self.end = message
        elif message["type"] == "notice":
            self._said_early.add(message["message"])
            self._logger.info("%s", message["message"])
        elif message["type"] == "follow":
            self._tail = JournalTail(Path(message["results"]))
            if earlier := self._tail.read(until=message["offset"]):
                self._begin(earlier)
        elif message["type"] in ("acquire", "release"):
            self.grants.handle(message)

    def _begin(self, events: list[Event]) -> None:
        assert self._tail and isinstance(events[0], RunStarted)
        self.record = Record(self._tail.folder, events[0], events[1:])
        self._grouping = Grouping(self.record, self.tasks.submit)
        self._logger.info("Results go to %s on %s", self.record.folder, self.record.start.host)

    def _hear(self, event: Event) -> None:
        if not self.record or not self._grouping:
            self._begin([event])
            return
        self.record.apply(event)
        self._grouping.hear(event)
        if isinstance(event, Notice) and event.message not in self._said_early:
            self._logger.info("%s", event.message)
        elif isinstance(event, CardQuarantined):
            self._logger.warning("Card %s is quarantined: %s", event.card, event.reason)

    def _look_up(self) -> None:
        """Show our progress, and see whether someone has pressed Cancel."""
        while not self._over.wait(_LOOK_UP_EVERY_S):
            with suppress(httpx.HTTPError):
                if self.record:
                    self.progress.show(self.record)
                run = self._client.request(
                    "GET", "/flow_runs/{id}", path_params={"id": self._flow_run}
                )
                if run.json()["state_type"] in ("CANCELLING", "CANCELLED"):
                    self._cancel()
