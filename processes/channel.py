"""Typed messages over a socket between two of our own processes.

They are pickled. That is safe because the socket is one end of a pair that only our child has.
`multiprocessing.connection` would not do: it blocks on half a message, so a stopped runner could
hold up a supervisor's timeouts. Its import also slows the supervisor's start by a fifth.
"""

import os
import pickle
import socket
import struct
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Generic, TypeVar

_Sent = TypeVar("_Sent")
_Received = TypeVar("_Received")
_LENGTH = struct.Struct("!I")
_MOST_FDS = 253  # that Linux passes at once


class Channel(Generic[_Sent, _Received]):
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.closed = False
        """Whether the other end has gone."""
        self.unsent = b""
        """What a descriptor that does not block had no room for, until `flush`."""
        self._unfinished = bytearray()
        self._early: list[_Received] = []
        self._fds: list[int] = []

    @property
    def has_early(self) -> bool:
        """Whether `wait` read more than it returned, so that `receive` will not block."""
        return bool(self._early)

    def send(self, message: _Sent, fds: Sequence[int] = ()) -> None:
        """That the other end has gone is left for `receive` to find out.

        It gets copies of `fds` from `take_fds`. Only an end that blocks may send any.
        """
        data = pickle.dumps(message)
        data = _LENGTH.pack(len(data)) + data
        for first in range(0, len(fds), _MOST_FDS):
            # The last descriptors take the whole message along, so the other end wakes only once.
            part = data[:1] if first + _MOST_FDS < len(fds) else data
            with self._socket() as end, suppress(ConnectionError):
                data = data[socket.send_fds(end, [part], fds[first : first + _MOST_FDS]) :]
        self.flush(data)

    def take_fds(self, count: int) -> list[int]:
        """Those of the message just received. There are fewer if we may open no more files."""
        fds, self._fds = self._fds[:count], self._fds[count:]
        return fds

    def hang_up(self) -> None:
        """Let the other end find `closed`, while we can still hear from it."""
        with self._socket() as end:
            end.shutdown(socket.SHUT_WR)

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
        with self._socket() as end, suppress(ConnectionError):
            room = socket.CMSG_SPACE(4 * _MOST_FDS)
            data, extras, _, _ = end.recvmsg(2**16, room, socket.MSG_CMSG_CLOEXEC)
            self._fds += [fd for _, _, fds in extras for fd in array("i", fds)]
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

    @contextmanager
    def _socket(self) -> Iterator[socket.socket]:
        end = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, self.fd)
        try:
            yield end
        finally:
            end.detach()
