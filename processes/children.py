"""Start one of our own modules as a child process, joined to us by a channel."""

import os
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, Any

from npuflow.processes.channel import Channel
from npuflow.processes.encoding import python_command
from npuflow.processes.signals import send_signal


def start_child(
    module: str,
    *,
    environ: Mapping[str, str] | None = None,
    fds: Sequence[int] = (),
    output: IO[bytes] | None = None,
) -> tuple[subprocess.Popen[bytes], Channel[Any, Any]]:
    """The child's first argument is its end of the channel, whose closing tells it that we died.

    It has a session of its own, so that Ctrl-C reaches us alone and we decide what ends when.
    """
    ours, theirs = socket.socketpair()
    with ours, theirs:
        process = subprocess.Popen(
            # -P keeps the user's folder, with its own modules, off the child's import path.
            [*python_command(), "-P", "-m", module, str(theirs.fileno())],
            env=environ,
            pass_fds=(theirs.fileno(), *fds),
            stdin=subprocess.DEVNULL,
            stdout=output or subprocess.DEVNULL,
            stderr=output,
            start_new_session=True,
        )
        return process, Channel(ours.detach())


def end_child(
    process: subprocess.Popen[bytes], channel: Channel[Any, Any], patience_s: float
) -> int:
    """Hang up on it, and kill it if it is still there after `patience_s`. Return its exit code."""
    os.close(channel.fd)
    with suppress(subprocess.TimeoutExpired):
        process.wait(patience_s)
    send_signal(process, signal.SIGKILL)
    return process.wait()
