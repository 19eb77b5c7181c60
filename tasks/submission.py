"""Start the tasks of a flow run in order, and no faster than the server records them."""

import threading
import time
from contextlib import suppress
from contextvars import copy_context
from queue import SimpleQueue
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient

from npuflow.server.api import recorded_tasks
from npuflow.tasks.engine import run_task
from npuflow.tasks.stages import Work
from npuflow.tasks.threads import start_thread

_CHECK_EVERY = 500
_MOST_UNRECORDED = 1500  # a server drops the states that overflow its queue of 10,000 events
_STALLED_S = 20.0


class Submission:
    """Only a task whose command still runs gets a thread, so a backlog costs little."""

    def __init__(self, client: SyncPrefectClient, flow_run: UUID) -> None:
        self.started = 0
        self.recorded = 0
        self._client = client
        self._flow_run = flow_run
        self._queue: SimpleQueue[Work | None] = SimpleQueue()
        self._thread = start_thread(self._serve)

    def submit(self, work: Work) -> None:
        self._queue.put(work)

    def finish(self) -> None:
        """Wait for every task. Their work must be over."""
        self._queue.put(None)
        self._thread.join()

    def await_recorded(self, count: int) -> bool:
        """Wait until the server has stored so many, unless it stops making progress."""
        give_up_at = time.monotonic() + _STALLED_S
        while self.recorded < count and time.monotonic() < give_up_at:
            before = self.recorded
            with suppress(httpx.HTTPError):
                self.recorded = recorded_tasks(self._client, self._flow_run)
            if self.recorded > before:
                give_up_at = time.monotonic() + _STALLED_S
            if self.recorded < count:
                time.sleep(0.1)
        return self.recorded >= count

    def _serve(self) -> None:
        threads: list[threading.Thread] = []
        while work := self._queue.get():
            if work.over.is_set():
                copy_context().run(run_task, work)
            else:
                threads = [thread for thread in threads if thread.is_alive()]
                threads.append(start_thread(run_task, work))
                work.running.wait()
            self.started += 1
            if self.started % _CHECK_EVERY == 0:
                self.await_recorded(self.started - len(threads) - _MOST_UNRECORDED)
        for thread in threads:
            thread.join()
