"""The runner's link to a flow on the embedded server, for which nothing ever waits."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from npuflow.flows.pending_runs import FAILED, PendingRun
from npuflow.processes.children import start_child
from npuflow.processes.commands import without_prefect
from npuflow.records.home import home
from npuflow.records.record import Record
from npuflow.runner.flow.link import FlowChannel, FlowLink
from npuflow.runner.flow.messages import Introduce
from npuflow.runner.flow.outline import end_message, follow_message
from npuflow.server.folder import made_server_folder, moved_folder_notice, server_folder
from npuflow.server.local import NO_TELEMETRY, open_log, yield_the_cpu
from npuflow.suites.errors import MachineError
from npuflow.suites.messages import Notify


def record_pending_runs() -> None:
    """Complete, in the background, what a flow that was killed has left."""
    if PendingRun.all_in(server_folder()):
        os.close(_start_embedded(Introduce(None, in_background=True)).fd)


def _start_embedded(introduce: Introduce) -> FlowChannel:
    """The process holds none of the command's pipes, so it may outlive the command."""
    ours = {"NPUFLOW_HOME": str(home()), "PREFECT_HOME": str(made_server_folder())}
    # It uses only plain HTTP on loopback, and a missing certificate fails Prefect's import.
    ours |= {"no_proxy": "*", "SSL_CERT_FILE": ""}
    with open_log("flow.log") as log:
        process, channel = start_child(
            "npuflow.flows.local_flow",
            environ=without_prefect(os.environ) | NO_TELEMETRY | ours,
            fds=[] if introduce.lock is None else [introduce.lock],
            output=log,
        )
    if introduce.in_background:
        yield_the_cpu(process.pid)
    channel.send(introduce)
    return channel


class EmbeddedLink(FlowLink):
    """The run is pending on disk until it is stored."""

    def __init__(self, notify: Notify, awaited: bool) -> None:
        super().__init__()
        self._notify_user = notify
        self._in_background = not awaited
        self._folder = server_folder()
        self.pending: PendingRun | None = None

    def begin(self, about: Mapping[str, Any]) -> None:
        super().begin(about)
        assert self.begun
        try:
            if not self._folder.exists() and (notice := moved_folder_notice()):
                self._notify_user(notice)
            if (self._folder / FAILED).exists():
                self._notify_user(
                    f"Prefect could not store an earlier run. See the logs in {self._folder}."
                )
            self.pending = PendingRun.create(made_server_folder(), self.begun)
        except OSError as error:
            raise MachineError(
                f"The Prefect server cannot use {self._folder}: {error.strerror}. "
                "Set NPUFLOW_HOME, or pass --no-prefect."
            ) from None
        self._start()
        self._send(self.begun)

    def follow(self, record: Record) -> None:
        run = follow_message(record)
        with self._unless_unwritable() as pending:
            pending.follow(run)
        self._send(run)

    def end(self, exit_code: int, message: str = "", record: Record | None = None) -> None:
        if self.pending:
            end = end_message(exit_code, message, record)
            with self._unless_unwritable() as pending:
                pending.end(end, record)
            if not self.channel or self.channel.closed:
                self._start()
            self._send(end)

    def _start(self) -> None:
        with self._unless_unwritable() as pending:
            introduce = Introduce(None, pending.folder, pending.lock, self._in_background)
            self.channel = _start_embedded(introduce)

    def _lost(self) -> None:
        """The run is still pending, and `end` starts another process for it."""

    @contextmanager
    def _unless_unwritable(self) -> Iterator[PendingRun]:
        assert self.pending
        try:
            yield self.pending
        except OSError as error:
            self._notify_user(
                f"Prefect may not show this run: {self._folder} cannot be used: {error.strerror}."
            )
