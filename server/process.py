"""The process of a local Prefect server. It serves until its parent's channel closes."""

import asyncio
import fcntl
import gc
import os
import socket
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from npuflow.processes.channel import Channel
from npuflow.server.local import DATABASE, Serve, Up

if TYPE_CHECKING:
    import uvicorn

_GRACE_S = 3


async def _migrate() -> None:
    """Several servers may share the database, but only one at a time may create or migrate it."""
    from npuflow.server.private_api import migrate_database

    unfinished = Path(f"{DATABASE}.unfinished")
    with Path("migration.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if unfinished.exists():  # its first migration was cut short, so it holds no data yet
            for suffix in ("", "-wal", "-shm"):
                Path(f"{DATABASE}{suffix}").unlink(missing_ok=True)
        if not Path(DATABASE).exists():
            unfinished.touch()
        await migrate_database()
        unfinished.unlink(missing_ok=True)


class _Server:
    def __init__(self, channel: Channel[Up, Serve]) -> None:
        self._channel = channel
        self._uvicorn: uvicorn.Server | None = None

    def end_with_parent(self) -> None:
        self._channel.wait()
        if not self._uvicorn or not self._uvicorn.started:
            os._exit(0)
        self._uvicorn.should_exit = True

    async def serve(self, listener: socket.socket) -> None:
        import uvicorn
        from prefect.server.api.server import create_app

        from npuflow.server.busy_retry import RetryWhenBusy
        from npuflow.server.origins import OwnOriginOnly

        await _migrate()
        has_password = "PREFECT_SERVER_API_AUTH_STRING" in os.environ
        app = OwnOriginOnly(RetryWhenBusy(create_app()), any_host=has_password)
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_GRACE_S)
        server = self._uvicorn = uvicorn.Server(config)
        gc.freeze()
        gc.enable()
        serving = asyncio.create_task(server.serve([listener]))
        while not server.started and not serving.done():
            await asyncio.sleep(0.01)
        if server.started:
            self._channel.send(Up())
        await serving
        os._exit(0)  # the database is closed, and tearing down Prefect's modules takes a second


def main() -> None:
    channel: Channel[Up, Serve] = Channel(int(sys.argv[1]))
    if order := channel.wait():
        # Prefect reads settings from files in the working directory, which must not be the user's.
        os.chdir(os.environ["PREFECT_HOME"])
        gc.disable()  # importing the server makes no garbage worth a fifth of its time
        server = _Server(channel)
        threading.Thread(target=server.end_with_parent, daemon=True).start()
        asyncio.run(server.serve(socket.socket(fileno=order.listener)))


if __name__ == "__main__":
    main()
