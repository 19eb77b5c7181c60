"""JSON objects, one a line, over a socket between two of our own processes."""

import json
import os
from contextlib import suppress
from typing import Any

Message = dict[str, Any]


class Channel:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.closed = False
        """Whether the other end has gone."""
        self.unsent = b""
        """What a descriptor that does not block had no room for, until `flush`."""
        self._unfinished = b""
        self._early: list[Message] = []

    @property
    def has_early(self) -> bool:
        """Whether `wait` read more than it returned, so that `receive` will not block."""
        return bool(self._early)

    def send(self, message: Message) -> None:
        """That the other end has gone is left for `receive` to find out."""
        self.flush(json.dumps(message).encode() + b"\n")

    def flush(self, more: bytes = b"") -> None:
        data, self.unsent = self.unsent + more, b""
        try:
            while data:
                data = data[os.write(self.fd, data) :]
        except BlockingIOError:
            self.unsent = data
        except ConnectionError:
            pass

    def receive(self) -> list[Message]:
        """The messages that one read completes. Blocks unless there is something to read."""
        if self._early:
            messages, self._early = self._early, []
            return messages
        data = b""
        with suppress(ConnectionError):
            data = os.read(self.fd, 2**16)
        self.closed = not data
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        return list(map(json.loads, lines))

    def wait(self) -> Message | None:
        """The next message, or None once the other end has gone."""
        while not self._early and not self.closed:
            self._early = self.receive()
        return self._early.pop(0) if self._early else None
