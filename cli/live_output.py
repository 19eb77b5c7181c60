"""`--live`: print what the commands write, each line after the name of its case."""

from collections.abc import Iterator
from pathlib import Path

from npuflow.cli.live import LiveView, Terminal
from npuflow.records.events import Event, StageEnded, StageStarted
from npuflow.reports.text import Line
from npuflow.suites.text import one_line

_LINE_BYTES = 2**16


class _FollowedLog:
    def __init__(self, path: Path, case: str) -> None:
        self._path = path
        self._prefix = f"[{one_line(case)}] "
        self._offset = 0

    def new_lines(self, is_complete: bool) -> Iterator[Line]:
        """An unfinished line waits, unless it is very long."""
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                data = file.read()
        except OSError:
            return
        whole_bytes = data.rfind(b"\n") + 1
        if not is_complete and len(data) - whole_bytes < _LINE_BYTES:
            data = data[:whole_bytes]
        self._offset += len(data)
        for line in data.decode(errors="replace").removesuffix("\n").split("\n") if data else ():
            # A progress bar redraws its line after each carriage return. Its last state counts.
            yield Line(self._prefix + line.rstrip("\r").rpartition("\r")[2])


class LiveOutput(LiveView):
    """The view, with each event shown after the output that came before it."""

    def __init__(self, terminal: Terminal) -> None:
        super().__init__(terminal)
        self._logs: dict[str, _FollowedLog] = {}

    def _news(self) -> Iterator[Line | str]:
        yield from super()._news()
        for log in self._logs.values():
            yield from log.new_lines(is_complete=False)

    def _lines(self, event: Event) -> Iterator[Line]:
        if isinstance(event, StageStarted):
            self._logs[event.case] = _FollowedLog(self._folder / event.log, event.case)
        elif isinstance(event, StageEnded):
            yield from self._logs.pop(event.case).new_lines(is_complete=True)
        yield from super()._lines(event)
