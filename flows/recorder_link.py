"""The runner's link to the embedded server, for which nothing ever waits.

One recorder serves all the runs of an NPUFLOW_HOME. It reads a run from `pending_runs`, so the
channel to it carries only the limits, Pause and Cancel, and the run loses nothing if it breaks.
"""

import fcntl
import os
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from npuflow.flows.pending_runs import PendingRun
from npuflow.processes.channel import Channel
from npuflow.processes.children import start_child
from npuflow.processes.commands import without_prefect
from npuflow.records.home import home
from npuflow.records.record import Record
from npuflow.runner.flow.link import ChannelFlowLink, FlowLink
from npuflow.runner.flow.messages import End
from npuflow.runner.flow.process import ended_on_error
from npuflow.server.folder import made_server_folder, moved_folder_notice, server_folder
from npuflow.server.local import NO_TELEMETRY, open_log, yield_the_cpu
from npuflow.suites.errors import MachineError
from npuflow.suites.messages import Notify

SOCKET = "recorder.sock"
FAILED = "recorder.failed"
"""This file is there from a recording that failed until one that works."""

_FIRST_BUILDS_S = 0.05  # they start before the recorder does
_RECONNECT_S = 0.5
_MOST_STARTS = 2  # for one run, in case each recorder fails


class Handover(NamedTuple):
    """The one message from whoever starts a recorder."""

    lock: int
    listener: int
    in_background: bool


def start_recorder(in_background: bool = True) -> bool:
    """Start one, unless one is there: then return False. It stores every pending run."""
    folder = made_server_folder()
    with (folder / "recorder.lock").open("a") as lock, socket.socket(socket.AF_UNIX) as listener:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        (folder / SOCKET).unlink(missing_ok=True)
        with _socket_path(folder) as path:
            listener.bind(path)
        (folder / SOCKET).chmod(0o600)
        listener.listen(128)
        handover = Handover(lock.fileno(), listener.fileno(), in_background)
        ours = {"NPUFLOW_HOME": str(home()), "PREFECT_HOME": str(folder)}
        # It uses only plain HTTP on loopback, and a missing certificate fails Prefect's import.
        ours |= {"no_proxy": "*", "SSL_CERT_FILE": ""}
        with open_log("recorder.log") as log:
            channel: Channel[Handover, None]
            process, channel = start_child(
                "npuflow.flows.recorder",
                environ=without_prefect(os.environ) | NO_TELEMETRY | ours,
                fds=(handover.lock, handover.listener),
                output=log,
            )
        if in_background:
            yield_the_cpu(process.pid)
        channel.send(handover)
        os.close(channel.fd)
    return True


def record_pending_runs() -> None:
    """Complete, in the background, what a recorder that was killed has left."""
    if PendingRun.all_in(server_folder()):
        start_recorder()


@contextmanager
def _socket_path(folder: Path) -> Iterator[str]:
    """A socket's path may be only 107 bytes long."""
    fd = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{fd}/{SOCKET}"
    finally:
        os.close(fd)


class _RecorderLink(ChannelFlowLink):
    waits = False

    def __init__(self, notify: Notify, awaited: bool) -> None:
        super().__init__(None)
        self._notify_user = notify
        self._awaited_by_user = awaited
        self._folder = server_folder()
        self._pending: PendingRun | None = None
        self._starts = 0

    def begin(self, about: Mapping[str, Any]) -> None:
        super().begin(about)
        assert self.begun
        try:
            if not self._folder.exists() and (notice := moved_folder_notice()):
                self._notify_user(notice)
            if (self._folder / FAILED).exists():
                self._notify_user(f"Prefect could not store an earlier run. {self._see_logs()}")
            self._pending = PendingRun.create(made_server_folder(), self.begun)
        except OSError as error:
            raise MachineError(
                f"The Prefect server cannot use {self._folder}: {error.strerror}. "
                "Set NPUFLOW_HOME, or pass --no-prefect."
            ) from None

    def follow(self, results: Path, offset: int) -> None:
        with self._unless_unwritable() as pending:
            pending.follow(results, offset)

    def end(self, exit_code: int, message: str = "", record: Record | None = None) -> None:
        if self._pending:
            with self._unless_unwritable() as pending:
                pending.end(End(exit_code, message), record)
                self._start_recorder()
        self._hang_up()

    def await_recorded(self) -> None:
        while self._pending and self._pending.folder.exists():
            self._start_recorder()
            has_given_up = self._starts >= _MOST_STARTS and not _is_recording(self._folder)
            if has_given_up and self._pending.folder.exists():
                self._notify_user(f"Prefect could not store this run. {self._see_logs()}")
                return
            time.sleep(0.1)

    def _listen(self) -> None:
        self._loop.call_later(_FIRST_BUILDS_S, self._connect)

    def _connect(self) -> None:
        assert self.begun
        with socket.socket(socket.AF_UNIX) as connection:
            try:
                self._start_recorder()
                connection.setblocking(False)
                with _socket_path(self._folder) as path:
                    connection.connect(path)
            except OSError:
                self._loop.call_later(_RECONNECT_S, self._connect)
                return
            self._channel = Channel(connection.detach())
        self._send(self.begun)
        super()._listen()

    def _lost(self) -> None:
        self._hang_up()
        self._loop.call_later(_RECONNECT_S, self._connect)

    def _hang_up(self) -> None:
        if self._channel:
            os.close(self._channel.fd)
        self._channel = None

    def _start_recorder(self) -> None:
        if self._starts < _MOST_STARTS:
            self._starts += start_recorder(in_background=not self._awaited_by_user)

    @contextmanager
    def _unless_unwritable(self) -> Iterator[PendingRun]:
        assert self._pending
        try:
            yield self._pending
        except OSError as error:
            self._notify_user(
                f"Prefect may not show this run: {self._folder} cannot be used: {error.strerror}."
            )

    def _see_logs(self) -> str:
        return f"See recorder.log and server.log in {self._folder}."


def _is_recording(folder: Path) -> bool:
    with suppress(FileNotFoundError), (folder / "recorder.lock").open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@contextmanager
def recorded_flow(notify: Notify, awaited: bool) -> Iterator[FlowLink]:
    """With `awaited`, the block ends only when the embedded server has the whole run."""
    flow = _RecorderLink(notify, awaited)
    with ended_on_error(flow):
        yield flow
    if awaited:
        flow.await_recorded()
