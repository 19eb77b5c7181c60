"""A session's end of its link with the runner: a JSON line for each message, and its output."""

from __future__ import annotations

import io
import json
import os
import socket
import sys
from array import array
from os import _exit, getpid
from typing import Any, Dict

from .channels import TO_BOTH, TO_LOG, TO_TERMINAL

Message = Dict[str, Any]


class RunnerLink:
    def __init__(self, socket_path: str, output_path: str) -> None:
        # A file, so that all that a test wrote is there once the runner has the test's result.
        self._output = io.FileIO(output_path, "a")
        for fd, stream in ((1, sys.stdout), (2, sys.stderr)):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(line_buffering=True)
            os.dup2(self._output.fileno(), fd)
        self._streams = (sys.stdout, sys.stderr)
        self.terminal = _TerminalFile(self._output)

        folder, name = os.path.split(socket_path)
        folder_fd = os.open(folder, os.O_PATH)
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(f"/proc/self/fd/{folder_fd}/{name}")  # its own path may be too long
        os.close(folder_fd)
        self._requests = io.BufferedReader(io.FileIO(self._socket.fileno(), closefd=False))
        # Not the socket's own method, which a suite may replace to keep its tests off the network.
        self._replies = io.BufferedWriter(io.FileIO(self._socket.fileno(), "w", closefd=False))
        self.encode, self.decode = json.JSONEncoder().encode, json.JSONDecoder().decode
        self._pid = getpid()

    @property
    def output_fd(self) -> int:
        return self._output.fileno()

    def log(self, text: str) -> None:
        """Add lines to the log of the current test, past pytest's capture."""
        lines = text.rstrip("\n").encode(errors="backslashreplace") + b"\n"
        self._output.write(TO_LOG + lines + TO_BOTH)

    def logged_bytes(self) -> int:
        """It grows with all output but that of pytest's terminal."""
        self._flush()
        return self._output.seek(0, 2) - self.terminal.written_bytes

    def _flush(self) -> None:
        for stream in self._streams:
            if not stream.closed:
                stream.flush()

    def end_if_forked(self, status: int) -> None:
        """A test forked, and its child has come back into pytest. The parent waits for `status`."""
        if getpid() != self._pid:
            _exit(status)

    def send(self, message: Message) -> None:
        self.end_if_forked(1)
        self._flush()
        self._replies.write(self.encode(message).encode() + b"\n")
        self._replies.flush()

    def receive(self) -> Message:
        """If the runner is gone, or has no use for this session, the process ends here."""
        line = self._requests.readline()
        if not line:
            _exit(1)
        request: Message = self.decode(line.decode())
        return request

    def share_capture(self) -> None:
        """Hand over the nameless files in which pytest captures output, which a crash would lose.

        Call this while pytest is capturing.
        """
        if not os.path.sameopenfile(1, self.output_fd):
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", (1, 2)))
            self._socket.sendmsg([b" "], [rights])


class _TerminalFile(io.TextIOBase):
    """What pytest's terminal writes to."""

    encoding = "utf-8"

    def __init__(self, output: io.FileIO) -> None:
        self._output = output
        self.is_muted = False
        self.written_bytes = 0

    def write(self, text: str) -> int:
        if not self.is_muted:
            data = TO_TERMINAL + text.encode(errors="backslashreplace") + TO_BOTH
            self.written_bytes += self._output.write(data)
        return len(text)

    def fileno(self) -> int:
        return self._output.fileno()
