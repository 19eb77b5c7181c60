"""The runner's end of one pytest session: start it, ask it, read its output and end it."""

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
from pathlib import Path
from typing import Any

from npuflow.processes.clock import TICK_S, Clock
from npuflow.processes.commands import Command, Finished
from npuflow.processes.descendants import Process, descendant
from npuflow.processes.shortages import shortage
from npuflow.processes.signals import send_signal
from npuflow.sources.executor import Placement
from npuflow.sources.pytest.worker.channels import TO_BOTH, TO_LOG, TO_TERMINAL
from npuflow.sources.shell import exit_detail
from npuflow.suites.frozen import frozen
from npuflow.suites.text import printable

Message = dict[str, Any]
Sink = Callable[[bytes], None]

START_LIMIT_S = 1800.0
SCRIPT = Path(__file__).with_name("worker") / "__main__.py"
_DUMP_SIGNAL = signal.SIGRTMAX - 1  # tests have their own uses for SIGUSR1 and SIGABRT
_DUMP_S = 2.0
_CHUNK_BYTES = 2**16
_MOST_COPIED_BYTES = 2**24
_KEPT_OUTPUT_BYTES = 2**20
_ENDINGS = (".json", ".sock", ".out", ".passes")
_NEWS = {"collecting", "stop", "farewell"}
_MARK = re.compile(b"(%b|%b|%b)" % (TO_BOTH, TO_LOG, TO_TERMINAL))
_CUT_MARK = re.compile(rb"\x1b[_npu]{0,4}\Z")
# In a stack dump, some forty of these would hide the few lines that are the test's.
_PYTESTS_FRAME = re.compile(
    rb'(?m)^  File "(?:.*/(?:_pytest|pluggy|pytest/worker)/|<frozen ).*", line \d+ in .*\n'
)


class Tail(bytearray):
    """A sink that keeps the end of what it is given."""

    def __call__(self, data: bytes) -> None:
        self.extend(data)
        del self[:-_KEPT_OUTPUT_BYTES]

    def last_lines(self, count: int = 40) -> str:
        lines = self.decode(errors="replace").strip().splitlines()
        return "\n".join(map(printable, lines[-count:]))


@frozen()
class Launch:
    python: str
    cwd: Path
    env: Mapping[str, str]
    stem: Path
    """The session's own files are this path with various endings."""
    settings: Message


class SessionProcess:
    def __init__(self, launch: Launch, placement: Placement) -> None:
        self.name = launch.stem.name
        self.placement = placement
        self.greeting: Message | None = None
        self.news: Message = {}
        """The latest of what it says unasked: `collecting` a file, `stop` and `farewell`."""
        self.tail = Tail()
        """What it has printed outside its tests."""
        self.log: Sink = self.tail
        self.terminal: Sink | None = None
        self.finished: Finished | None = None
        self.timed_out = False
        self.on_exit: Callable[[Finished], None] = lambda _: None
        self._loop = asyncio.get_running_loop()
        self._replies: dict[int, Message] = {}
        """By the number of their request. The greeting is 0."""
        self._asked = self._answered = 0
        self._unsent = b""
        self._unfinished = bytearray()
        self._waiters: set[asyncio.Future[None]] = set()
        self._socket: socket.socket | None = None
        self._process: Process | None = None
        self._shortage = ""
        self._captures = array("i")
        self._copied = 0
        self._channel = TO_BOTH

        self._files = [launch.stem.with_suffix(ending) for ending in _ENDINGS]
        settings, address, output, self.passes_file = self._files
        paths = {"socket": str(address), "output": str(output), "passes": str(self.passes_file)}
        own = {"name": self.name, "dump_signal": _DUMP_SIGNAL}
        settings.write_text(json.dumps(launch.settings | paths | own))
        self._output = os.open(output, os.O_RDWR | os.O_CREAT, 0o600)
        self._listener = _listen(address)
        self._loop.add_reader(self._listener, self._accept)
        shown = shlex.join((launch.python, "-m", "pytest", *launch.settings["arguments"]))
        self._heading = f"$ {shown}\n".encode(errors="replace")  # which the supervisor writes
        argv = (launch.python, str(SCRIPT), str(settings))
        command = Command(shown, launch.cwd, output, append=True, env=launch.env, argv=argv)
        self._running = placement.supervisor.start(command, self._exited)

    @property
    def how_it_ended(self) -> str:
        assert self.finished
        if self.timed_out:
            return "it took too long"
        return self.finished.error or exit_detail(self.finished.rc)

    async def until_ready(self) -> bool:
        """Wait for its greeting. If that never comes, `tail` says why."""
        if self.greeting is None:
            self.greeting = await self.reply(0, START_LIMIT_S) or self.greeting
        return self.greeting is not None

    def tell(self, request: Message) -> None:
        """For a request that has no reply."""
        self._unsent += json.dumps(request).encode() + b"\n"
        self._send()

    async def ask(self, request: Message, limit_s: float | None = START_LIMIT_S) -> Message | None:
        """None if it died, or was killed for being late."""
        return await self.reply(self.request(request), limit_s)

    def request(self, request: Message) -> int:
        """Return the number of its reply."""
        self._asked += 1
        self.tell(request)
        return self._asked

    def peek(self, number: int) -> Message | None:
        return self._replies.get(number)

    async def until_answered(self, number: int, at_most_until_s: float) -> None:
        while number >= self._answered and not self.finished:
            if (left_s := at_most_until_s - time.monotonic()) <= 0:
                return
            await self._wait(left_s)

    async def until_ended(self, limit_s: float, patience_s: float = math.inf) -> None:
        """Wait for its exit. `patience_s` is how long a stray thread may then hold it up."""
        clock, limit_after_s = Clock(), math.inf
        while not self.finished:
            if limit_after_s == math.inf and self.news.get("farewell", {}).get("has_threads"):
                limit_after_s = clock.now() + patience_s
            if clock.now() > limit_after_s:
                await self.until_gone(0)
            elif clock.now() > limit_s:
                await self._dump_and_kill()
            else:
                await self._wait(TICK_S)
            await self.copy_output()
        await self.copy_output()

    async def until_gone(self, patience_s: float) -> None:
        deadline = time.monotonic() + patience_s
        while not self.finished and (left_s := deadline - time.monotonic()) > 0:
            await self._wait(left_s)
        if not self.finished:
            self._running.stop()
        while not self.finished:
            await self._wait(TICK_S)

    async def copy_output(self) -> None:
        """Pass on what is new. Of a dead session, that includes what pytest was still capturing."""
        while self.finished and self._captures:
            with open(self._captures.pop(0), "rb") as capture:  # noqa: PTH123
                capture.seek(max(0, capture.seek(0, os.SEEK_END) - _MOST_COPIED_BYTES))
                if data := capture.read():
                    self.log(data)
        # Only up to where the file ends now, for its writer may never stop.
        end = os.lseek(self._output, 0, os.SEEK_END) if self._output >= 0 else 0
        while self._copied < end and self._output >= 0:
            data = os.pread(self._output, min(_CHUNK_BYTES, end - self._copied), self._copied)
            if not data:
                break
            if is_cut := self._copied + len(data) < end:
                data = _CUT_MARK.sub(b"", data)
            self._copied += len(data)
            data, self._heading = data.removeprefix(self._heading), b""
            self._route(_PYTESTS_FRAME.sub(b"", data) if b'  File "' in data else data)
            if is_cut:
                await asyncio.sleep(0)

    def close(self) -> None:
        if self._output < 0:
            return
        for fd in (self._output, *self._captures):
            os.close(fd)
        self._output = -1
        del self._captures[:]
        for file in self._files:
            file.unlink(missing_ok=True)

    def forget_output(self) -> None:
        """Call it between two tests, or a whole night's output would stay in the scratch folder."""
        if self._copied > _MOST_COPIED_BYTES:
            os.ftruncate(self._output, 0)
            self._copied = 0

    def _route(self, data: bytes) -> None:
        for piece in _MARK.split(data):
            if piece in (TO_BOTH, TO_LOG, TO_TERMINAL):
                self._channel = piece
            elif piece:
                if self._channel != TO_TERMINAL or self.log is self.tail:
                    self.log(piece)
                if self._channel != TO_LOG and self.terminal:
                    self.terminal(piece)

    async def reply(self, number: int, limit_s: float | None) -> Message | None:
        clock = Clock()
        while number >= self._answered and not self.finished:
            if (left_s := (limit_s or math.inf) - clock.now()) <= 0:
                await self._dump_and_kill()
                break
            await self._wait(min(left_s, TICK_S))
            if number >= self._answered:
                await self.copy_output()
        await self.copy_output()
        return None if self.timed_out else self._replies.pop(number, None)

    def _send(self) -> None:
        if self._socket:
            data, self._unsent = self._unsent, b""
            try:
                self._unsent = data[self._socket.send(data, socket.MSG_DONTWAIT) :]
            except BlockingIOError:
                self._unsent = data
            except ConnectionError:
                return
            if self._unsent:
                self._loop.add_writer(self._socket, self._send_rest)

    def _send_rest(self) -> None:
        assert self._socket
        self._loop.remove_writer(self._socket)
        self._send()

    async def _dump_and_kill(self) -> None:
        self.timed_out = True
        send_signal(self._process, _DUMP_SIGNAL)  # it prints every thread's stack, and dies
        await self.until_gone(_DUMP_S)

    async def _wait(self, most_s: float) -> None:
        woken = self._loop.create_future()
        self._waiters.add(woken)
        timer = self._loop.call_later(most_s, self._wake)
        await woken
        timer.cancel()

    def _wake(self) -> None:
        while self._waiters:
            if not (woken := self._waiters.pop()).done():
                woken.set_result(None)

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
            self._send()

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
                if len(message) == 1 and not _NEWS.isdisjoint(message):
                    self.news |= message
                else:
                    self._replies[self._answered] = message
                    self._answered += 1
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
            self._loop.remove_writer(each)
            each.close()
        self._socket = self._process = None
        self.finished = finished._replace(shortage=finished.shortage or self._shortage)
        self.on_exit(self.finished)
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
