"""The process of a local Prefect server. It serves until its parent's channel closes."""

import asyncio
import fcntl
import gc
import os
import signal
import socket
import sys
import threading
from pathlib import Path

from npuflow.processes.channel import Channel
from npuflow.processes.descendants import descendant
from npuflow.processes.signals import send_signal
from npuflow.server.local import DATABASE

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


def _end_with_parent(channel: Channel[None, int]) -> None:
    """Once uvicorn serves, it takes this signal, closes the database, and raises it again."""
    channel.wait()
    send_signal(descendant(os.getpid()), signal.SIGTERM)


async def _serve(listener: socket.socket) -> None:
    import uvicorn
    from prefect.server.api.server import create_app

    from npuflow.server.busy_retry import RetryWhenBusy
    from npuflow.server.newer_ui import preferring_v2
    from npuflow.server.origins import OwnOriginOnly
    from npuflow.server.results import WithResults

    await _migrate()
    password = os.environ["PREFECT_SERVER_API_AUTH_STRING"]
    app = OwnOriginOnly(WithResults(preferring_v2(RetryWhenBusy(create_app())), password))
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_GRACE_S)
    gc.freeze()
    gc.enable()
    await uvicorn.Server(config).serve([listener])


def main() -> None:
    """It is sent the descriptor of the socket to serve on."""
    channel: Channel[None, int] = Channel(int(sys.argv[1]))
    if listener := channel.wait():
        # Prefect reads settings from files in the working directory, which must not be the user's.
        os.chdir(os.environ["PREFECT_HOME"])
        gc.disable()  # importing the server makes no garbage worth a fifth of its time
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # our parent may ignore it
        threading.Thread(target=_end_with_parent, args=(channel,), daemon=True).start()
        asyncio.run(_serve(socket.socket(fileno=listener)))


if __name__ == "__main__":
    main()
