"""A command's output, streamed to a log of capped size."""

import os

HEAD_BYTES = 8 * 2**20
TAIL_BYTES = 2 * 2**20


class Log:
    """Keeps the first `head_bytes` and the last TAIL_BYTES. A failed write is kept in `error`."""

    def __init__(
        self, path: str | os.PathLike[str], append: bool, head_bytes: int = HEAD_BYTES
    ) -> None:
        self.error = ""
        self._path = path
        self._room = head_bytes
        self._tail = bytearray()
        self.left_out = 0
        self._fd = -1
        # A case may have left a link or a named pipe there. Opening the pipe would wait for ever.
        flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        flags |= os.O_APPEND if append else os.O_TRUNC
        try:
            self._fd = os.open(path, flags, 0o666)
        except OSError as error:
            self.error = f"{path}: {error.strerror}"

    def write(self, data: bytes) -> None:
        head, rest = data[: self._room], data[self._room :]
        self._room -= len(head)
        self._store(head)
        self._tail += rest
        if (excess := len(self._tail) - TAIL_BYTES) > 0:
            del self._tail[:excess]
            self.left_out += excess

    def close(self) -> None:
        if self.left_out:
            self._store(f"\n[npuflow left out {self.left_out:,} bytes here]\n".encode())
        self._store(bytes(self._tail))
        if self._fd >= 0:
            os.close(self._fd)

    def _store(self, data: bytes) -> None:
        try:
            while data and not self.error:
                data = data[os.write(self._fd, data) :]
        except OSError as error:
            self.error = f"{self._path}: {error.strerror}"
