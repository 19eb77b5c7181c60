"""The session that is the user's own command: it prints, writes pytest's files and has the last
word. It either runs the tests itself, or is the controller of workers.

A test's reports are recorded in a file once its result is final, and this session plays them from
there. If the session is lost, or the run is resumed, the next one plays the whole file.
"""

import asyncio
import codecs
import json
from collections.abc import Sequence, Set
from contextlib import suppress
from typing import BinaryIO

from npuflow.processes.clock import TICK_S
from npuflow.processes.output import Log
from npuflow.records.layout import LOGS, file_name
from npuflow.sources.executor import Placement, RunControl
from npuflow.sources.pytest.launcher import Launcher, dismiss
from npuflow.sources.pytest.process import START_LIMIT_S, Message, SessionProcess
from npuflow.suites.entry import Entry


class MainSession:
    def __init__(self, entry: Entry, launcher: Launcher, *, is_first: bool) -> None:
        """`is_first` is False if the run may go on from an earlier one."""
        self.process: SessionProcess | None = None
        self.is_whole = True
        """Whether one process has heard the run from its start."""
        self.has_earlier_tests = False
        self._entry = entry
        self._launcher = launcher
        self._is_first = is_first
        self._run: RunControl | None = None
        self._beginning: Message = {}
        self._early_output = bytearray()
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._records: BinaryIO | None = None
        self._is_behind = False
        self._has_begun = False

    @property
    def state(self) -> Message:
        assert self.process
        return self.process.greeting or {}

    def start(self, placement: Placement, *, lists: bool = True) -> SessionProcess:
        """It waits before collection, for `collect` or `control`."""
        own = {"is_first": self._is_first and not self._run, "is_muted": bool(self._run)}
        env = self._entry.template.env
        self.process = self._launcher.start("main", placement, env, lists=lists, **own)
        self.process.terminal, self._has_begun = self.show, False
        self._early_output.clear()
        return self.process

    async def collect(self) -> Message | None:
        assert self.process
        return await self.process.ask({"do": "collect"})

    def control(self) -> None:
        assert self.process
        self.process.tell({"do": "control"})

    async def dismiss(self) -> None:
        if process := self.process:
            self.process = None
            await dismiss(process)

    def begin(self, run: RunControl, beginning: Message, case_ids: Set[str]) -> None:
        """`case_ids` are those that are still to run."""
        stem = run.results / LOGS / file_name(self._entry.name)
        self.log_path = stem.with_name(f"{stem.name}~sessions.log")
        self._records_path = stem.with_name(f"{stem.name}~reports.jsonl")
        self._run, self._log = run, Log(self.log_path, append=True)
        kept = []
        with suppress(FileNotFoundError), self._records_path.open("rb") as earlier:
            # The sessions of an earlier run had the same names as ours have.
            records = (json.loads(line) | {"by": ""} for line in earlier if line.endswith(b"\n"))
            kept = [record for record in records if record["case"] not in case_ids]
        self._records = self._records_path.open("wb")
        for record in kept:
            self.record(record)
        self.is_whole, self.has_earlier_tests = not kept, bool(kept)
        self._beginning = {**beginning, "count": beginning["count"] + len(kept)}
        if case_ids or kept:
            self.show(bytes(self._early_output))
            self.catch_up()
        self._follower = self._launcher.spawn(self._follow())

    def catch_up(self) -> None:
        """Call this once a session has collected, or has been told to control."""
        if self.process:
            self._has_begun = True
            self.process.tell({"do": "begin", **self._beginning})
            self._is_behind = True
            self.play(is_muted=True)

    def record(self, record: Message) -> None:
        assert self._records
        self._records.write(json.dumps(record).encode() + b"\n")
        is_heard = self.process and record.get("by") == self.process.name
        self._is_behind |= not is_heard or "is_held" in record

    def record_passes(self, lines: Sequence[bytes], *, are_heard: bool) -> None:
        assert self._records
        self._records.writelines(lines)
        self._is_behind |= not are_heard

    def play(self, *, is_muted: bool = False) -> None:
        assert self._records
        self._records.flush()
        if self._is_behind and self.process and self._has_begun:
            self._is_behind = False
            file = {"path": str(self._records_path), "size": self._records.tell()}
            self.process.tell({"do": "play", "is_muted": is_muted, **file})

    def keep(self, output: bytes) -> None:
        """Add what another session printed outside its tests to the log."""
        if self._run:
            self._log.write(output)

    def lose(self, *, has_run_tests: bool) -> None:
        self.process, self.is_whole = None, self.is_whole and not has_run_tests

    async def end(self, interruption: str) -> SessionProcess:
        """Return the session once it has exited."""
        assert self.process
        process = self.process
        self.play()
        process.tell({"do": "end", "interruption": interruption})
        await process.until_ended(START_LIMIT_S)
        self.process = None
        process.close()
        return process

    def close(self, *, is_complete: bool) -> None:
        if self._records:
            self._follower.cancel()
            self._log.close()
            with suppress(OSError):
                self._records.close()
                if is_complete:
                    self._records_path.unlink()
            self._records = None

    async def _follow(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            if process := self.process:
                with suppress(OSError):  # the next record meets the same error, and reports it
                    self.play()
                await process.copy_output()

    def show(self, data: bytes) -> None:
        if not self._run:
            self._early_output += data
            return
        self._log.write(data)
        if not self._entry.prefix:  # in a suite file, other cases share the terminal
            self._run.show(self._decode(data))
