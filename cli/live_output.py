"""`--live`: print what the commands write, each line after the name of its case."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Self

from npuflow.records.events import Event, StageEnded, StageStarted
from npuflow.records.record import Record
from npuflow.runner.results.recorder import Listener
from npuflow.suites.text import one_line, printable

_POLL_S = 0.05
_CHUNK_BYTES = 2**16


@dataclass(slots=True)
class _Log:
    path: Path
    prefix: str
    offset: int = 0

    def next_lines(self, is_complete: bool) -> str:
        """Up to a chunk of them. An unfinished line waits, unless it fills the chunk."""
        data = b""
        with suppress(OSError), self.path.open("rb") as file:
            file.seek(self.offset)
            data = file.read(_CHUNK_BYTES)
        whole_lines = data[: data.rfind(b"\n") + 1]
        if len(data) == _CHUNK_BYTES:
            data = whole_lines or data
        elif not is_complete:
            data = whole_lines
        self.offset += len(data)
        lines = data.decode(errors="replace").removesuffix("\n").split("\n") if data else []
        # A progress bar redraws its line after each carriage return; only its last state counts.
        shown = (printable(line.rstrip("\r").rpartition("\r")[2]) for line in lines)
        return "\n".join(self.prefix + line for line in shown)


class LiveOutput(Listener):
    """Follows the logs on a thread of its own, so that a slow terminal delays no command.

    It passes each event on to `view` only after the output that came before it.
    """

    def __init__(self, view: Listener, say: Callable[[str], None]) -> None:
        self._view = view
        self._say = say
        self._events: SimpleQueue[Event | None] = SimpleQueue()
        self._logs: dict[str, _Log] = {}
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._events.put(None)
        self._thread.join()

    def begin(self, record: Record) -> None:
        self._folder = record.folder
        self._view.begin(record)

    def hear(self, event: Event) -> None:
        self._events.put(event)

    def _follow(self) -> None:
        wait_s = _POLL_S
        while True:
            try:
                event = self._events.get(timeout=wait_s)
            except Empty:
                printed = [self._print(log, is_complete=False) for log in self._logs.values()]
                wait_s = 0 if any(printed) else _POLL_S
                continue
            if event is None:
                return
            if isinstance(event, StageStarted):
                prefix = f"[{one_line(event.case)}] "
                self._logs[event.case] = _Log(self._folder / event.log, prefix)
            elif isinstance(event, StageEnded):
                log = self._logs.pop(event.case)
                while self._print(log, is_complete=True):
                    pass
            self._view.hear(event)

    def _print(self, log: _Log, is_complete: bool) -> bool:
        if text := log.next_lines(is_complete):
            with suppress(OSError):
                self._say(text)
        return bool(text)
