"""Run one test, and judge it as CTest does."""

import asyncio
import signal
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from npuflow.processes.commands import Command, Finished, Supervisor
from npuflow.records.events import Ending
from npuflow.sources.ctest.listing import Test
from npuflow.sources.ctest.patterns import Search

_PASS, _FAIL, _SKIP = (f"{name}_REGULAR_EXPRESSION" for name in ("PASS", "FAIL", "SKIP"))
_AFTER_MATCH = "TIMEOUT_AFTER_MATCH"
_PIECE_BYTES = 2**14
_WATCH_EVERY_S = 0.05


class Verdict(NamedTuple):
    ending: Ending
    reason: str = ""
    detail: str = ""


class _Output:
    """Searches a test's output as CTest stores it: in lines that each end with one newline."""

    def __init__(self, test: Test, path: Path) -> None:
        patterns = {name: test.values(name) for name in (_PASS, _FAIL, _SKIP)}
        patterns[_AFTER_MATCH] = test.properties.get(_AFTER_MATCH, {}).get("regex", ())
        self.searches = {name: Search(own) for name, own in patterns.items() if own}
        self._path = path
        self._offset = 0
        self._returns = 0
        self._in_line = False

    async def catch_up(self) -> None:
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            file.seek(self._offset)
            while piece := file.read(_PIECE_BYTES):
                self._offset += len(piece)
                self._take(piece)
                if len(piece) == _PIECE_BYTES:
                    await asyncio.sleep(0)

    def finish(self) -> set[str]:
        if self._in_line:
            self._feed(b"\r" * self._returns + b"\n")
        self._path.unlink(missing_ok=True)
        return {name for name, search in self.searches.items() if search.found}

    def _take(self, piece: bytes) -> None:
        """Carriage returns are held back until it is known whether they end their line."""
        lines = piece.replace(b"\0", b"\n").split(b"\n")
        kept = [line.rstrip(b"\r") for line in lines]
        self._feed(b"\r" * (self._returns if kept[0] else 0) + b"\n".join(kept))
        still_held = self._returns if len(lines) == 1 and not kept[0] else 0
        self._returns = still_held + len(lines[-1]) - len(kept[-1])
        self._in_line = bool(lines[-1])

    def _feed(self, text: bytes) -> None:
        for search in self.searches.values():
            search.feed(text)


async def run_test(
    test: Test, command: Command, supervisor: Supervisor, scratch_file: Path, timeout_detail: str
) -> tuple[Finished, Verdict]:
    output = _Output(test, scratch_file)
    ended: asyncio.Future[Finished] = asyncio.get_running_loop().create_future()
    if output.searches:
        command = replace(command, raw_output=scratch_file)
    running = supervisor.start(command, ended.set_result)
    while _AFTER_MATCH in output.searches and not ended.done():
        await asyncio.wait([ended], timeout=_WATCH_EVERY_S)
        await output.catch_up()
        if output.searches[_AFTER_MATCH].found:
            del output.searches[_AFTER_MATCH]
            seconds = test.properties[_AFTER_MATCH]["timeout"]
            running.set_timeout(seconds or None)
            timeout_detail = f"still running {seconds:g} s after {_AFTER_MATCH} matched"
    finished = await asyncio.shield(ended)
    matched = set()
    if command.raw_output:
        await output.catch_up()
        matched = output.finish()
    if finished.timed_out:
        return finished, Verdict(Ending.TIMED_OUT, "timeout", timeout_detail)
    return finished, _judge(test, finished, matched)


def not_run(why: str) -> Verdict:
    return Verdict(Ending.FAILED, f"not run: {why}", f"not run: {why}")


def _judge(test: Test, finished: Finished, matched: set[str]) -> Verdict:
    rc = finished.rc
    if finished.error:
        return not_run(finished.error)
    if finished.stopped:
        return Verdict(Ending.FAILED, "nonzero rc", "its supervisor was told to stop")
    if finished.signal:
        name = next((s.name for s in signal.Signals if s == finished.signal), finished.signal)
        return Verdict(Ending.FAILED, "nonzero rc", f"killed by {name}")
    if finished.fatal_marker:
        return _because(Ending.FAILED, f"fatal log marker: {finished.fatal_marker}")
    if rc == test.properties.get("SKIP_RETURN_CODE"):
        return _because(Ending.SKIPPED, f"exit {rc} is its SKIP_RETURN_CODE")
    if _SKIP in matched:
        return _because(Ending.SKIPPED, f"the output matches {_shown(_SKIP, test.values(_SKIP))}")

    if _FAIL in matched:
        verdict = _because(Ending.FAILED, f"the output matches {_shown(_FAIL, test.values(_FAIL))}")
    elif (wanted := test.values(_PASS)) and _PASS not in matched:
        verdict = _because(Ending.FAILED, f"the output does not match {_shown(_PASS, wanted)}")
    elif rc and not wanted:
        verdict = Verdict(Ending.FAILED, "nonzero rc", f"exit {rc}")
    else:
        verdict = Verdict(Ending.PASSED)
    if not test.properties.get("WILL_FAIL"):
        return verdict
    if verdict.ending is Ending.PASSED:
        return _because(Ending.FAILED, "it passed, and WILL_FAIL is set")
    return Verdict(Ending.PASSED)


def _because(ending: Ending, reason: str) -> Verdict:
    return Verdict(ending, reason, reason)


def _shown(name: str, patterns: Sequence[str]) -> str:
    text = " or ".join(f'"{pattern}"' for pattern in patterns).replace("\n", "\\n")
    return f"{name} {text if len(text) <= 200 else text[:200] + '…'}"
