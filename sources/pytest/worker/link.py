"""The worker's end of its link with the runner: a line of JSON for each message, and its output."""

from __future__ import annotations

import io
import json
import os
import socket
import sys
from array import array
from os import _exit, getpid
from typing import Any


class Link:
    def __init__(self, socket_path: str, output_path: str) -> None:
        # A file, so that all that a test wrote is there once the runner has the test's result.
        self._output = io.FileIO(output_path, "a")
        for fd, stream in ((1, sys.stdout), (2, sys.stderr)):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(line_buffering=True)
            os.dup2(self._output.fileno(), fd)
        self._streams = (sys.stdout, sys.stderr)

        folder, name = os.path.split(socket_path)
        folder_fd = os.open(folder, os.O_PATH)
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(f"/proc/self/fd/{folder_fd}/{name}")  # its own path may be too long
        os.close(folder_fd)
        self._requests = io.BufferedReader(io.FileIO(self._socket.fileno(), closefd=False))
        # Not the socket's own method, which a suite may replace to keep its tests off the network.
        self._replies = io.BufferedWriter(io.FileIO(self._socket.fileno(), "w", closefd=False))
        self._encode, self._decode = json.JSONEncoder().encode, json.JSONDecoder().decode
        self._pid = getpid()

    @property
    def output_fd(self) -> int:
        return self._output.fileno()

    def write(self, text: str) -> None:
        """Add lines to the log of the current test, past pytest's capture."""
        self._output.write(text.rstrip("\n").encode(errors="backslashreplace") + b"\n")

    def send(self, message: dict[str, Any]) -> None:
        if getpid() != self._pid:  # a test forked, and its child came back into pytest
            _exit(0)
        for stream in self._streams:
            if not stream.closed:
                stream.flush()
        self._replies.write(self._encode(message).encode() + b"\n")
        self._replies.flush()

    def receive(self) -> dict[str, Any]:
        """Empty once the runner has no more requests."""
        request: dict[str, Any] = self._decode(self._requests.readline().decode() or "{}")
        return request

    def share_capture(self) -> None:
        """Hand over the nameless files in which pytest captures output, which a crash would lose.

        Call this while pytest is capturing.
        """
        if not os.path.sameopenfile(1, self.output_fd):
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", (1, 2)))
            self._socket.sendmsg([b" "], [rights])

    def close(self) -> None:
        self._socket.close()
        self._output.close()
