"""Start the tasks of a flow run in order, and no faster than the server records them."""

import threading
import time
from contextlib import suppress
from contextvars import copy_context
from queue import SimpleQueue
from uuid import UUID

import httpx

from npuflow.server.api import Api, recorded_tasks
from npuflow.server.private_api import run_task
from npuflow.tasks.stages import TASKS, StageGroup
from npuflow.tasks.threads import start_thread

_CHECK_EVERY = 500
_MOST_UNRECORDED = 1500  # a server drops the states that overflow its queue of 10,000 events
_STALLED_S = 20.0


class TaskSubmitter:
    """Only a task whose command still runs gets a thread, so a backlog costs little."""

    def __init__(self, api: Api, flow_run: UUID) -> None:
        self.started = 0
        self.recorded = 0
        self._api = api
        self._flow_run = flow_run
        self._queue: SimpleQueue[StageGroup | None] = SimpleQueue()
        self._thread = start_thread(self._serve)

    def submit(self, group: StageGroup) -> None:
        self._queue.put(group)

    def finish(self) -> None:
        """Wait for every task. Their stages must be over."""
        self._queue.put(None)
        self._thread.join()

    def await_recorded(self, count: int) -> bool:
        """Wait until the server has stored so many, unless it stops making progress."""
        give_up_at = time.monotonic() + _STALLED_S
        while self.recorded < count and time.monotonic() < give_up_at:
            before = self.recorded
            with suppress(httpx.HTTPError):
                self.recorded = recorded_tasks(self._api, self._flow_run)
            if self.recorded > before:
                give_up_at = time.monotonic() + _STALLED_S
            if self.recorded < count:
                time.sleep(0.1)
        return self.recorded >= count

    def _serve(self) -> None:
        threads: list[threading.Thread] = []
        while group := self._queue.get():
            if group.over.is_set():
                copy_context().run(_run, group)
            else:
                threads = [thread for thread in threads if thread.is_alive()]
                threads.append(start_thread(_run, group))
                group.running.wait()
            self.started += 1
            if self.started % _CHECK_EVERY == 0:
                self.await_recorded(self.started - len(threads) - _MOST_UNRECORDED)
        for thread in threads:
            thread.join()


def _run(group: StageGroup) -> None:
    try:
        run_task(TASKS[group.task], group)
    finally:
        group.running.set()
