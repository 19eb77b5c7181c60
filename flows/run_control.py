"""A flow run's end of the channel to its runner. It works before Prefect has been imported.

It takes and holds the cards' limits, and passes on what someone does to the run in Prefect.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from uuid import UUID

import httpx

from npuflow.flows.run_names import FLOW_NAME, NAME_LABEL
from npuflow.flows.run_page import RunPage
from npuflow.processes.channel import Channel
from npuflow.runner.flow.messages import (
    CANCELLED_EXIT_CODE,
    Acquire,
    Begin,
    End,
    Follow,
    Release,
    Say,
    Signal,
    ToFlow,
    ToRunner,
)
from npuflow.server.api import FINAL_STATES, Api, current_state, end_flow_run, naming_results
from npuflow.server.limit_keeper import LimitKeeper
from npuflow.suites.errors import InputError
from npuflow.suites.text import one_line, printable

if TYPE_CHECKING:
    from npuflow.records.record import Record

RunnerChannel = Channel[ToRunner, ToFlow]

COMMAND_LINE = "command line"
KILLED = End(128 + 9, "Its runner was killed.")

_LOOK_UP_EVERY_S = 1.0


class RunnerStatus(NamedTuple):
    """What a flow needs to know of its runner, beside the journal."""

    journal: Follow | None
    files: Path | None
    """Where the journal, the logs and the reports can be read."""
    end: End | None
    notices: tuple[str, ...] = ()
    """What it said before it had a journal."""
    cancelled: bool = False
    """Whether the flow has asked it to stop."""

    def record(self) -> "Record | None":
        """That of a large suite takes much memory. None if the run has left no journal."""
        from npuflow.records.journal import read_record

        with suppress(InputError):
            return read_record(self.journal.results) if self.journal else None
        return None

    def verdict(self) -> tuple[str, str]:
        """The type and the message of the flow run's final state. Completed only for exit 0."""
        assert self.end
        exit_code, message = self.end.exit_code, self.end.message
        if self.journal:
            message = naming_results(message, str(self.journal.results))
        kind = "FAILED"
        if exit_code == 0:
            kind = "COMPLETED"
        elif exit_code == KILLED.exit_code:
            kind = "CRASHED"
        elif self.end.was_cancelled or (self.cancelled and exit_code == CANCELLED_EXIT_CODE):
            kind = "CANCELLED"
        return kind, printable(message)


def create_flow_run(api: Api, begin: Begin) -> httpx.Response:
    """The Running flow run of an `npuflow run`. The status is 200 if it was there already."""
    suite = one_line(begin.suite, 100)
    flow_run = {
        "flow_id": api.post("/flows/", json={"name": FLOW_NAME}).json()["id"],
        "name": f"{suite} {COMMAND_LINE}",
        "labels": {NAME_LABEL: f"{suite} {COMMAND_LINE}"},
        "tags": [suite, COMMAND_LINE],
        "parameters": {"path": one_line(begin.path, 4096)},
        "state": {"type": "RUNNING"},
        "idempotency_key": begin.key,
    }
    return api.post("/flow_runs/", json=flow_run)


def conclude(page: RunPage, status: RunnerStatus) -> None:
    """End the flow run of an `npuflow run`, whether or not its tasks are stored yet."""
    if status.journal and status.files:
        page.introduce(status.journal)
        if status.end and status.end.summary:
            page.show_summary(status.journal, status.files)
    kind, message = status.verdict()
    end_flow_run(page.api, page.flow_run, message, kind)


def wanted_state(api: Api, flow_run: UUID) -> dict[str, Any] | None:
    """The flow run's state, or None once someone has cancelled, ended or deleted it."""
    state = current_state(api, flow_run)
    return state if state and state["type"] not in ("CANCELLING", *FINAL_STATES) else None


def stay_in_this_process(api: Api, flow_run: UUID, state: dict[str, Any]) -> None:
    """The UI's Pause fails a run after five minutes, and Resume would have a worker start it anew.

    Ours waits for as long as it is paused, and then goes on.
    """
    details = state["state_details"]
    if state["type"] == "PAUSED" and any(map(details.get, ("pause_reschedule", "pause_timeout"))):
        ours = {"type": "PAUSED"}
    elif state["type"] == "SCHEDULED":
        ours = {"type": "RUNNING"}
    else:
        return
    api.post(f"/flow_runs/{flow_run}/set_state", json={"state": ours, "force": True})


class RunnerControl:
    """It works in threads of its own, until the runner ends."""

    def __init__(
        self,
        channel: RunnerChannel,
        api: Api,
        flow_run: UUID,
        interrupt: Callable[[], object],
        files: Path | None = None,
    ) -> None:
        """`interrupt` stops a runner that does not listen yet: it fetches, waits or prepares.

        `files` is where to read the results, if not in the runner's own folder.
        """
        self.status = RunnerStatus(None, files, None)
        self.under_way = threading.Event()
        """Set once the runner has a journal, or has ended without one."""
        self.over = threading.Event()
        self._channel = channel
        self._api = api
        self._flow_run = flow_run
        self._interrupt = interrupt
        self._limits = LimitKeeper(api, flow_run, self.send)
        self._lock = threading.Lock()
        for work in (self._listen, self._watch):
            threading.Thread(target=work, daemon=True).start()

    def close(self) -> None:
        """Wait for the runner's end, and for the server to take its limits back."""
        self.over.wait()
        self._limits.await_returned()

    def send(self, message: ToRunner) -> None:
        with self._lock:
            self._channel.send(message)

    def cancel(self) -> None:
        if not self.status.cancelled and not self.over.is_set():
            self._update(cancelled=True)
            self.send(Signal.CANCEL)
            if not self.status.journal:
                self._interrupt()

    def _update(self, **changes: Any) -> None:
        with self._lock:
            self.status = self.status._replace(**changes)

    def _listen(self) -> None:
        message = None
        try:
            while (message := self._channel.wait()) and not isinstance(message, End):
                if isinstance(message, Acquire | Release):
                    self._limits.handle(message)
                elif isinstance(message, Follow):
                    self._update(journal=message, files=self.status.files or message.results)
                    self.under_way.set()
                elif isinstance(message, Say):
                    self._update(notices=(*self.status.notices, message.message))
        finally:
            self._limits.close()
            self._update(end=message if isinstance(message, End) else KILLED)
            self.over.set()
            self.under_way.set()

    def _watch(self) -> None:
        is_paused = False
        while not self.over.wait(_LOOK_UP_EVERY_S):
            with suppress(httpx.HTTPError):
                if not (state := wanted_state(self._api, self._flow_run)):
                    self.cancel()
                    continue
                if is_paused != (state["type"] == "PAUSED"):
                    is_paused = not is_paused
                    self.send(Signal.PAUSE if is_paused else Signal.RESUME)
                stay_in_this_process(self._api, self._flow_run, state)
