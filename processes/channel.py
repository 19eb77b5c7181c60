"""Typed messages over a socket between two of our own processes.

They are pickled. That is safe because the socket is one end of a pair that only our child has.
"""

import os
import pickle
import struct
from contextlib import suppress
from typing import Any, Generic, TypeVar

Message = dict[str, Any]

_Sent = TypeVar("_Sent")
_Received = TypeVar("_Received")
_LENGTH = struct.Struct("!I")


class Channel(Generic[_Sent, _Received]):
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.closed = False
        """Whether the other end has gone."""
        self.unsent = b""
        """What a descriptor that does not block had no room for, until `flush`."""
        self._unfinished = bytearray()
        self._early: list[_Received] = []

    @property
    def has_early(self) -> bool:
        """Whether `wait` read more than it returned, so that `receive` will not block."""
        return bool(self._early)

    def send(self, message: _Sent) -> None:
        """That the other end has gone is left for `receive` to find out."""
        data = pickle.dumps(message)
        self.flush(_LENGTH.pack(len(data)) + data)

    def flush(self, more: bytes = b"") -> None:
        data, self.unsent = self.unsent + more, b""
        try:
            while data:
                data = data[os.write(self.fd, data) :]
        except BlockingIOError:
            self.unsent = data
        except ConnectionError:
            pass

    def receive(self) -> list[_Received]:
        """The messages that one read completes. Blocks unless there is something to read."""
        if self._early:
            messages, self._early = self._early, []
            return messages
        data = b""
        with suppress(ConnectionError):
            data = os.read(self.fd, 2**16)
        self.closed = not data
        self._unfinished += data
        messages = []
        while len(self._unfinished) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._unfinished)[0]
            if len(self._unfinished) < end:
                break
            messages.append(pickle.loads(self._unfinished[_LENGTH.size : end]))
            del self._unfinished[:end]
        return messages

    def wait(self) -> _Received | None:
        """The next message, or None once the other end has gone."""
        while not self._early and not self.closed:
            self._early = self.receive()
        return self._early.pop(0) if self._early else None
