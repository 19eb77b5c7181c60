"""The process of a local Prefect server. It serves until its parent's channel closes."""

import asyncio
import fcntl
import gc
import os
import socket
import sys
from pathlib import Path

from npuflow.processes.channel import Channel

_GRACE_S = 3


async def _serve(listener: socket.socket, channel: Channel) -> None:
    import uvicorn
    from prefect.server.api.server import create_app
    from prefect.server.database import provide_database_interface

    from npuflow.server.origins import OwnOriginOnly

    # Several servers may share the database, but only one at a time may create or migrate it.
    with Path("migration.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        await provide_database_interface().create_db()
    app = OwnOriginOnly(create_app(), any_host="PREFECT_SERVER_API_AUTH_STRING" in os.environ)
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_GRACE_S)
    server = uvicorn.Server(config)
    gc.freeze()
    gc.enable()

    def parent_gone() -> None:
        server.should_exit = True
        asyncio.get_running_loop().remove_reader(channel.fd)

    asyncio.get_running_loop().add_reader(channel.fd, parent_gone)
    serving = asyncio.create_task(server.serve([listener]))
    while not server.started and not serving.done():
        await asyncio.sleep(0.01)
    if server.started:
        channel.send({"up": True})
    await serving
    os._exit(0)  # the database is closed, and tearing down Prefect's modules takes a second


def main() -> None:
    channel = Channel(int(sys.argv[1]))
    if setup := channel.wait():
        # Prefect reads settings from files in the working directory, which must not be the user's.
        os.chdir(os.environ["PREFECT_HOME"])
        gc.disable()  # importing the server makes no garbage worth a fifth of its time
        asyncio.run(_serve(socket.socket(fileno=setup["listener"]), channel))


if __name__ == "__main__":
    main()
