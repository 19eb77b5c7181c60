"""The server of the runs that have none configured. All the flows of an NPUFLOW_HOME share one.

The first flow starts it as its child, and ends it once the last flow has left.
"""

import fcntl
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from npuflow.server.local import local_server, yield_the_cpu

_LINGER_S = 3.0  # the next run of a series then finds the server up
_SETTINGS = {
    "PREFECT__SERVER_EPHEMERAL": "1",
    "PREFECT_SERVER_UI_ENABLED": "false",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
}


@contextmanager
def embedded_server(folder: Path, in_background: bool) -> Iterator[dict[str, str]]:
    """Prefect's settings for it."""
    with ExitStack() as stack:
        users = stack.enter_context((folder / "embedded.users").open("a"))
        (folder / "embedded.json").touch(0o600)
        watched = os.open(folder / "embedded.json", os.O_PATH)
        threading.Thread(target=_exit_if_removed, args=(watched,), daemon=True).start()
        with (folder / "embedded.gate").open("a") as gate:
            fcntl.flock(gate, fcntl.LOCK_EX)
            fcntl.flock(users, fcntl.LOCK_SH)  # this waits for a server that is being ended
            address = stack.enter_context((folder / "embedded.json").open())
            if is_first := try_lock(address):
                started = stack.enter_context(_started(in_background))
                (folder / "embedded.json").write_text(json.dumps(started))
            settings = json.load(address)
        yield settings
        if is_first:
            time.sleep(_LINGER_S)
            fcntl.flock(users, fcntl.LOCK_EX)


def try_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def _started(in_background: bool) -> Iterator[dict[str, str]]:
    """Its password keeps the host's other users out of the database."""
    password = f"npuflow:{secrets.token_hex(16)}"
    with local_server(socket.create_server(("127.0.0.1", 0)), password, _SETTINGS) as server:
        if in_background:
            time.sleep(0.1)  # Linux refuses two changes of a session's niceness within this time
            yield_the_cpu(server.pid)
        yield server.settings


def _exit_if_removed(file: int) -> None:
    """Whoever deletes NPUFLOW_HOME wants no record in it. The server ends with us."""
    while os.fstat(file).st_nlink:
        time.sleep(0.2)
    os._exit(0)
