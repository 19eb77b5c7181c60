"""The runner's end of one worker: start it, ask it, read its output and end it."""

import asyncio
import json
import math
import os
import re
import shlex
import signal
import socket
import struct
import time
from array import array
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npuflow.processes.clock import TICK_S, Clock
from npuflow.processes.commands import Command, Finished
from npuflow.processes.descendants import Process, descendant
from npuflow.processes.shortages import shortage
from npuflow.processes.signals import send_signal
from npuflow.sources.executor import Placement
from npuflow.sources.shell import exit_detail

Message = dict[str, Any]
Sink = Callable[[bytes], None]

START_LIMIT_S = 1800.0
SCRIPT = Path(__file__).with_name("worker") / "__main__.py"
_DUMP_SIGNAL = signal.SIGRTMAX - 1  # tests have their own uses for SIGUSR1 and SIGABRT
_DUMP_S = 2.0
_EXIT_S = 10.0  # for Python to exit after pytest has ended; a stray thread could hold it for ever
_CHUNK_BYTES = 2**16
_MOST_COPIED_BYTES = 2**24  # or the output of a whole night would stay in the scratch folder
# In a stack dump, some forty of these would hide the few lines that are the test's.
_PYTESTS_FRAME = re.compile(
    rb'(?m)^  File "(?:.*/(?:_pytest|pluggy|pytest/worker)/|<frozen ).*", line \d+ in .*\n'
)


@dataclass(frozen=True, slots=True)
class Launch:
    python: str
    cwd: Path
    env: Mapping[str, str]
    stem: Path
    """The worker's own files are this path with various endings."""
    settings: Message


class WorkerProcess:
    def __init__(self, launch: Launch, placement: Placement) -> None:
        self.greeting: Message | None = None
        """What it said once it had collected."""
        self.collecting = ""
        """The file that it is collecting, if it was told to list its tests."""
        self.finished: Finished | None = None
        self.timed_out = False
        self._loop = asyncio.get_running_loop()
        self._messages: list[Message] = []
        self._unfinished = bytearray()
        self._news: asyncio.Future[None] | None = None
        self._socket: socket.socket | None = None
        self._process: Process | None = None
        self._shortage = ""
        self._captures = array("i")
        self._copied = 0

        self._files = [launch.stem.with_suffix(ending) for ending in (".json", ".sock", ".out")]
        settings, address, output = self._files
        paths = {"socket": str(address), "output": str(output), "dump_signal": _DUMP_SIGNAL}
        settings.write_text(json.dumps(launch.settings | paths | {"name": launch.stem.name}))
        self._output = os.open(output, os.O_RDWR | os.O_CREAT, 0o600)
        self._listener = _listen(address)
        self._loop.add_reader(self._listener, self._accept)
        shown = shlex.join((launch.python, "-m", "pytest", *launch.settings["arguments"]))
        argv = (launch.python, str(SCRIPT), str(settings))
        command = Command(shown, launch.cwd, output, append=True, env=launch.env, argv=argv)
        self._running = placement.supervisor.start(command, self._exited)

    @property
    def how_it_ended(self) -> str:
        assert self.finished
        return self.finished.error or exit_detail(self.finished.rc)

    async def until_ready(self) -> bool:
        """Wait until it has collected. If it never does, its output says why."""
        if self.greeting is None:
            message = await self.reply(START_LIMIT_S, None)
            if message and "tests" in message:
                self.greeting = message
                self._forget_output()
            else:
                await self.until_gone()
        return self.greeting is not None

    async def ask(self, request: Message, limit_s: float | None, sink: Sink) -> Message | None:
        """None if it died, or was killed for being late. Its output meanwhile goes to `sink`."""
        if self._socket:
            with suppress(ConnectionError):
                self._socket.sendall(json.dumps(request).encode() + b"\n")
        reply = await self.reply(limit_s, sink)
        await self.copy_output(sink)
        if self._copied > _MOST_COPIED_BYTES:
            self._forget_output()
        return reply

    async def reply(self, limit_s: float | None, sink: Sink | None) -> Message | None:
        clock = Clock()
        while not self._messages and not self.finished:
            if (left_s := (limit_s or math.inf) - clock.now()) <= 0:
                self.timed_out = True
                await self._dump_and_kill()
                return None
            await self._wait(min(left_s, TICK_S))
            if sink and not self._messages:
                await self.copy_output(sink)
        return self._messages.pop(0) if self._messages else None

    async def until_gone(self, patience_s: float = _EXIT_S) -> None:
        deadline = time.monotonic() + patience_s
        while not self.finished and (left_s := deadline - time.monotonic()) > 0:
            await self._wait(left_s)
        if not self.finished:
            self._running.stop()
        while not self.finished:
            await self._wait(_EXIT_S)

    async def copy_output(self, sink: Sink) -> None:
        """Pass on what is new. Of a dead worker, that includes what pytest was still capturing."""
        if not self.finished:
            self._copied = await _copy(self._output, self._copied, sink)
            return
        for capture in self._captures:
            await _copy(capture, 0, sink)
            os.close(capture)
        del self._captures[:]
        self._copied = await _copy(
            self._output, self._copied, lambda data: sink(_PYTESTS_FRAME.sub(b"", data))
        )

    def close(self) -> None:
        for fd in (self._output, *self._captures):
            os.close(fd)
        for file in self._files:
            file.unlink(missing_ok=True)

    def _forget_output(self) -> None:
        os.ftruncate(self._output, 0)
        self._copied = 0

    async def _dump_and_kill(self) -> None:
        send_signal(self._process, _DUMP_SIGNAL)  # it prints every thread's stack, and dies
        await self.until_gone(_DUMP_S)

    async def _wait(self, most_s: float) -> None:
        self._news = self._loop.create_future()
        timer = self._loop.call_later(most_s, self._wake)
        await self._news
        timer.cancel()

    def _wake(self) -> None:
        if self._news and not self._news.done():
            self._news.set_result(None)

    def _accept(self) -> None:
        try:
            self._socket = self._listener.accept()[0]
        except BlockingIOError:
            pass
        except OSError as error:  # no descriptor is left, so we can never hear it
            self._shortage = shortage(error) or str(error)
            self._loop.remove_reader(self._listener)
            self._running.stop()
        else:
            peer = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            self._process = descendant(struct.unpack("3i", peer)[0])
            self._loop.remove_reader(self._listener)
            self._loop.add_reader(self._socket, self._read)

    def _read(self) -> bool:
        """Return whether there may be more."""
        assert self._socket
        flags = socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC
        try:
            data, rights, _, _ = self._socket.recvmsg(_CHUNK_BYTES, socket.CMSG_SPACE(8), flags)
        except BlockingIOError:
            return False
        except ConnectionError:
            data, rights = b"", []
        for _, _, fds in rights:
            self._captures.frombytes(fds)
        if not data:
            self._loop.remove_reader(self._socket)
        self._unfinished += data
        if b"\n" in data:
            *lines, self._unfinished = self._unfinished.split(b"\n")
            for message in map(json.loads, lines):
                if "collecting" in message:
                    self.collecting = message["collecting"]
                else:
                    self._messages.append(message)
                    self._wake()
        return bool(data)

    def _exited(self, finished: Finished) -> None:
        """Its last words may still be unread, since the supervisor has a socket of its own."""
        if not self._socket:
            self._accept()
        while self._socket and self._read():
            pass
        for each in filter(None, (self._listener, self._socket)):
            self._loop.remove_reader(each)
            each.close()
        self._socket = self._process = None
        self.finished = finished._replace(shortage=finished.shortage or self._shortage)
        self._wake()


def _listen(address: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    folder = os.open(address.parent, os.O_PATH)
    try:
        listener.bind(f"/proc/self/fd/{folder}/{address.name}")  # its own path may be too long
    finally:
        os.close(folder)
    listener.listen(1)
    return listener


async def _copy(fd: int, start: int, sink: Sink) -> int:
    """Return where the file ended as the copy began, for its writer may never stop."""
    end = os.lseek(fd, 0, os.SEEK_END)
    for offset in range(start, end, _CHUNK_BYTES):
        if offset > start:
            await asyncio.sleep(0)
        sink(os.pread(fd, min(_CHUNK_BYTES, end - offset), offset))
    return end
