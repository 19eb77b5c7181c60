"""Our end of the Python process that forks the supervisors which start together."""

import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from npuflow.processes.channel import Channel
from npuflow.processes.children import end_child, start_child
from npuflow.processes.messages import Fork, Reply, Request
from npuflow.processes.shortages import shortage
from npuflow.suites.errors import MachineError


class ForkServer:
    """It forks once, and ends with the last of its supervisors.

    It can start before their number is known, so that nobody waits for its imports.
    """

    def __init__(self, environ: Mapping[str, str]) -> None:
        with _as_machine_error():
            self._process, self._channel = start_child(
                "npuflow.processes.supervisor", environ=environ
            )
        self._has_forked = False
        self._supervisors = 0

    def fork(self, count: int) -> list[Channel[Request, Reply]]:
        """Return a channel to each new supervisor, without waiting for any."""
        with _as_machine_error(), ExitStack() as ends:
            pairs = [[ends.enter_context(end) for end in socket.socketpair()] for _ in range(count)]
            self._channel.send(Fork(count), [theirs.fileno() for _, theirs in pairs])
            os.close(self._channel.fd)
            self._has_forked, self._supervisors = True, count
            return [Channel(ours.detach()) for ours, _ in pairs]

    def supervisor_ended(self) -> None:
        self._supervisors -= 1
        if not self._supervisors:
            self._process.wait()

    def end_if_unused(self) -> None:
        if not self._has_forked:
            end_child(self._process, self._channel, 0)


@contextmanager
def _as_machine_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MachineError(f"A supervisor could not start: {shortage(error) or error}.") from None
