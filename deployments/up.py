"""What `npuflow up` runs: a Prefect server with its UI, and a worker. Both end when we do."""

import errno
import ipaddress
import os
import secrets
import select
import socket
from collections.abc import Iterator
from contextlib import chdir, closing, contextmanager
from pathlib import Path
from typing import NoReturn

from npuflow.deployments.worker_flows import WORKER_TOKEN, stop_flows
from npuflow.devices.locks import FolderLock
from npuflow.processes.channel import Channel
from npuflow.processes.children import end_child, start_child
from npuflow.processes.commands import without_prefect
from npuflow.records.home import home
from npuflow.server.api import Api, api_problem
from npuflow.server.folder import server_folder
from npuflow.server.local import NO_TELEMETRY, START_S, LocalServer, local_server, open_log
from npuflow.server.settings import API_URL, bypassing_proxy
from npuflow.suites.errors import InputError, MachineError
from npuflow.suites.frozen import frozen

_WORKER_STOP_S = 60.0
_WORKER_SETTINGS = {
    **NO_TELEMETRY,
    "PREFECT_WORKER_QUERY_SECONDS": "1",
    "PREFECT_WORKER_PREFETCH_SECONDS": "1",
}


@frozen()
class RunningServer:
    ui_url: str
    server: LocalServer
    worker: Channel[str, bool]

    def start_worker(self, pool: str) -> None:
        self.worker.send(pool)
        if not self.worker.wait():
            raise _ended("worker")

    def watch(self) -> NoReturn:
        """Until a signal comes, or one of the two ends."""
        ended = select.select([self.server.channel_fd, self.worker.fd], [], [])[0]
        raise _ended("server" if self.server.channel_fd in ended else "worker")


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError):
        raise InputError(f'--host: "{host}" is not an address of this host.') from None
    try:
        return socket.create_server(address, family=family)
    except OSError as error:
        fix = "Choose another --host or --port."
        if error.errno == errno.EADDRINUSE:
            fix = "Choose another --port, or add the suite to that server with `npuflow deploy`."
        why = os.strerror(error.errno or 0)
        raise InputError(f"Cannot listen on {host} port {port}: {why}. {fix}") from None


@contextmanager
def hosted(listener: socket.socket, password: str) -> Iterator[RunningServer]:
    """The server is up in the block. The worker waits to be given its pool."""
    ui_url = _ui_url(listener)
    with (
        _alone(ui_url),
        local_server(listener, password, _server_settings(ui_url)) as server,
        _worker(server, ui_url) as worker,
    ):
        with Api(server.settings, START_S) as api:
            if api_problem(api):
                raise _ended("server")
        yield RunningServer(ui_url, server, worker)


def _ui_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = socket.gethostname()
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


@contextmanager
def _alone(ui_url: str) -> Iterator[None]:
    """Two would share one database, so either's worker and password would serve for both."""
    with closing(FolderLock(server_folder(), ui_url)) as lock:
        if not lock.try_acquire():
            raise InputError(
                f"`npuflow up` is already running at {lock.holder()}. Add the suite to it with "
                "`npuflow deploy --name NAME`, or set another NPUFLOW_HOME."
            )
        yield


def _server_settings(ui_url: str) -> dict[str, str]:
    """The user's own settings for a server, such as its database, count too."""
    theirs = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(("PREFECT_SERVER_", "PREFECT_API_DATABASE_")) and value
    }
    return {
        "PREFECT_UI_URL": ui_url,
        "PREFECT_SERVER_UI_API_URL": "/api",  # right under any name, and through a tunnel
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(server_folder() / "ui"),
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": ui_url,
    } | theirs


@contextmanager
def _worker(server: LocalServer, ui_url: str) -> Iterator[Channel[str, bool]]:
    environ = bypassing_proxy(without_prefect(os.environ), server.settings[API_URL])
    environ |= {
        **_WORKER_SETTINGS,
        **server.settings,
        WORKER_TOKEN: secrets.token_hex(16),
        "NPUFLOW_HOME": str(home()),
        "PREFECT_HOME": str(server_folder()),
        "PREFECT_UI_URL": ui_url,
    }
    if lock_folder := environ.get("NPUFLOW_LOCK_DIR"):
        environ["NPUFLOW_LOCK_DIR"] = str(Path(lock_folder).absolute())
    # Prefect reads settings from files in its current folder, which must not be the user's.
    with open_log("worker.log") as log, chdir(server_folder()):
        # It holds the server's channel open, so that even if we are killed the server outlives
        # it, and hears how its flows ended.
        process, channel = start_child(
            "npuflow.deployments.worker", environ=environ, fds=[server.channel_fd], output=log
        )
    try:
        yield channel
    finally:
        end_child(process, channel, _WORKER_STOP_S)
        stop_flows(environ[WORKER_TOKEN])  # a killed worker has left them behind


def _ended(part: str) -> MachineError:
    return MachineError(f"The Prefect {part} has stopped. See {server_folder() / part}.log.")
