"""Call a vendor's tool, within a time limit that holds even if the tool cannot be killed."""

import asyncio
import os
import shlex
import shutil
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import TypeVar

from npuflow.devices.settings import seconds_from
from npuflow.processes.clock import TICK_S, Clock
from npuflow.processes.signals import send_signal
from npuflow.suites.errors import MachineError
from npuflow.suites.frozen import frozen

LIMIT_VARIABLE = "NPUFLOW_SMI_TIMEOUT_S"
DEFAULT_LIMIT_S = 7.0

_T = TypeVar("_T")
_NEVER = threading.Event()
_unwanted = ContextVar("unwanted", default=_NEVER)


@frozen()
class ToolAnswer:
    command: str
    rc: int
    text: str

    @property
    def complaint(self) -> str:
        said = " ".join(self.text.split())[:200]
        return f"`{self.command}` exited {self.rc} and printed " + (
            f'"{said}"' if said else "nothing"
        )


def locate(tool: str, environ: Mapping[str, str]) -> str | None:
    return shutil.which(tool, path=environ.get("PATH", os.defpath))


def ask(tool: str, *arguments: str, environ: Mapping[str, str]) -> ToolAnswer:
    """Raises MachineError if the tool is missing, cannot start or hangs."""
    command = shlex.join((tool, *arguments))
    limit_s = seconds_from(environ, LIMIT_VARIABLE, DEFAULT_LIMIT_S)
    path = locate(tool, environ)
    if path is None:
        raise MachineError(f"{tool} is not on PATH. Add the folder that the driver put it in.")
    try:
        process = subprocess.Popen(
            (path, *arguments),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environ,
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        raise MachineError(
            f"{path} could not start: {error.strerror}. Check the driver's installation."
        ) from None
    clock = Clock()
    try:
        while (left_s := limit_s - clock.now()) > 0 and not _unwanted.get().is_set():
            with suppress(subprocess.TimeoutExpired):
                text, _ = process.communicate(timeout=min(left_s, TICK_S))
                return ToolAnswer(command, process.returncode, text)
    finally:
        if process.returncode is None:
            _abandon(process)
    raise MachineError(
        f"`{command}` gave no answer within {limit_s:g} s, so the driver may be hung. "
        f"Look at `dmesg`, or raise {LIMIT_VARIABLE} if this machine is only slow."
    )


async def off_the_loop(query: Callable[..., _T], *arguments: object) -> _T:
    """Make a query in a thread. Cancelling this ends its tool, so no run waits for a slow one."""
    _unwanted.set(unwanted := threading.Event())
    try:
        return await asyncio.to_thread(query, *arguments)
    except asyncio.CancelledError:
        unwanted.set()
        raise


def _abandon(process: subprocess.Popen[str]) -> None:
    """A process that is stuck in the driver outlives KILL, so only a thread waits for it."""
    send_signal(process, signal.SIGKILL, group=True)
    if process.stdout:
        process.stdout.close()
    threading.Thread(target=process.wait, daemon=True).start()
