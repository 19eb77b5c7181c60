"""The runner's link to a flow on a configured server, which may go on after the command."""

from contextlib import suppress
from pathlib import Path

from npuflow.flows.results_copy import ResultsCopy
from npuflow.records.record import Record
from npuflow.runner.flow.link import FlowChannel, FlowLink


class OutlivingLink(FlowLink):
    def __init__(self, channel: FlowChannel, scratch: Path) -> None:
        super().__init__(channel)
        self.has_copy = False
        self._copy = ResultsCopy(scratch)

    def follow(self, record: Record) -> None:
        with suppress(OSError):  # the flow has died, and has removed the folder
            self._copy.link_to(record.folder)
        super().follow(record)

    def end(self, exit_code: int, message: str = "", record: Record | None = None) -> None:
        super().end(exit_code, message, record)
        with suppress(OSError):
            self._copy.make(record)
            self.has_copy = True
