"""A Prefect server of our own, as a child that ends when we do. Its data is under NPUFLOW_HOME."""

import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from npuflow.processes.children import end_child, start_child
from npuflow.processes.commands import without_prefect
from npuflow.server.folder import made_server_folder, server_folder
from npuflow.server.settings import API_URL, PASSWORD
from npuflow.suites.errors import MachineError

DATABASE = "prefect.db"
START_S = 600.0  # room for migrating a large database, or for a host that builds keep busy

_STOP_S = 15.0
_LOG_BYTES = 10 * 2**20

_RECORDER = "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_"
NO_TELEMETRY = {
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "DO_NOT_TRACK": "1",
}
_SETTINGS = {
    **NO_TELEMETRY,
    "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",  # `server.process` does it, under a lock
    "PREFECT_SERVER_DATABASE_TIMEOUT": "60",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_BATCH_SIZE": "200",
    # One at a time, a task costs the server several times as much, and a burst overflows it.
    f"{_RECORDER}BATCH_SIZE": "200",
    f"{_RECORDER}READ_BATCH_SIZE": "200",
    f"{_RECORDER}FLUSH_INTERVAL": "1",
    # Leases that outlive a restart still expire, so they strand no slot.
    "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": (
        "prefect.server.concurrency.lease_storage.filesystem"
    ),
}


def yield_the_cpu(child: int) -> None:
    """From now on the child, which leads a session, gets only the CPU time that builds leave."""
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, child, 19)
        # Where Linux shares the CPU between sessions, niceness counts only within each of them.
        Path(f"/proc/{child}/autogroup").write_text("19")


def open_log(name: str) -> BinaryIO:
    """A log in the server's folder, begun anew once it is large."""
    log = (made_server_folder() / name).open("ab")
    if log.tell() > _LOG_BYTES:
        log.truncate(0)
    return log


class LocalServer(NamedTuple):
    settings: dict[str, str]
    """Prefect's, for a client. A request that comes before the server is up waits for it."""
    pid: int
    channel_fd: int
    """The server ends when all copies of this are closed."""


@contextmanager
def local_server(
    listener: socket.socket, password: str, settings: Mapping[str, str]
) -> Iterator[LocalServer]:
    """Serve on a socket that is already bound. `settings` are Prefect's, on top of ours."""
    folder = server_folder()
    environ = without_prefect(os.environ) | _SETTINGS | {"PREFECT_HOME": str(folder), **settings}
    environ["PREFECT_SERVER_API_AUTH_STRING"] = password
    try:
        with open_log("server.log") as log:
            process, channel = start_child(
                "npuflow.server.process", environ=environ, fds=[listener.fileno()], output=log
            )
    except OSError as error:
        raise MachineError(
            f"The Prefect server cannot use {folder}: {error.strerror}. Set NPUFLOW_HOME."
        ) from None
    channel.send(listener.fileno())
    host, port = listener.getsockname()[:2]
    listener.close()
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}/api"
    try:
        yield LocalServer({API_URL: url, PASSWORD: password}, process.pid, channel.fd)
    finally:
        end_child(process, channel, _STOP_S)
