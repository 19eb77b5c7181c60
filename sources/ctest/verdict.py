"""Run one test, and judge it as CTest does."""

import asyncio
import re
import signal
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from npuflow.processes.commands import Command, Finished, Running
from npuflow.records.outcomes import Ending
from npuflow.sources.ctest.listing import ListedTest
from npuflow.sources.ctest.patterns import matches

_PASS, _FAIL, _SKIP = (f"{name}_REGULAR_EXPRESSION" for name in ("PASS", "FAIL", "SKIP"))
_AFTER_MATCH = "TIMEOUT_AFTER_MATCH"
_WATCH_EVERY_S = 0.05
_DEFAULT_GRACE_S = 1.0
# How GoogleTest and Catch2 say that they skipped a test, or do not have it.
_LEFT_OUT = (r"\[  SKIPPED \]", "Running 0 tests from 0", ": SKIPPED:", "No test cases matched")


class CTestVerdict(NamedTuple):
    ending: Ending
    reason: str = ""
    detail: str = ""


Start = Callable[[Command, Callable[[Finished], None]], Running]


async def run_test(
    test: ListedTest,
    command: Command,
    start: Start,
    scratch_file: Path,
    timeout_detail: str,
    *,
    is_strict: bool,
) -> tuple[Finished, CTestVerdict]:
    """With `is_strict`, a program that passes counts as skipped if it left one of its tests out."""
    if name := test.properties.get("TIMEOUT_SIGNAL_NAME"):
        grace_s = test.properties.get("TIMEOUT_SIGNAL_GRACE_PERIOD", _DEFAULT_GRACE_S)
        command = command._replace(timeout_signal=int(signal.Signals[name]), grace_s=grace_s)
    patterns = {name: test.values(name) for name in (_PASS, _FAIL, _SKIP) if test.values(name)}
    if is_strict:
        patterns["left out"] = _LEFT_OUT
    ended: asyncio.Future[Finished] = asyncio.get_running_loop().create_future()
    trigger = test.properties.get(_AFTER_MATCH)
    if patterns or trigger:
        command = command._replace(raw_output=scratch_file)
    running = start(command, ended.set_result)
    if trigger and await _is_printed(trigger["regex"], scratch_file, ended):
        running.set_timeout(trigger["timeout"] or None)
        timeout_detail = f"still running {trigger['timeout']:g} s after {_AFTER_MATCH} matched"
    finished = await asyncio.shield(ended)
    matched = await asyncio.to_thread(_matched, patterns, scratch_file) if patterns else set()
    scratch_file.unlink(missing_ok=True)
    if finished.timed_out:
        return finished, CTestVerdict(Ending.TIMED_OUT, "timeout", timeout_detail)
    verdict = _judge(test, finished, matched)
    if verdict.ending is Ending.PASSED and "left out" in matched:
        verdict = _because(Ending.SKIPPED, "it left a test out, and may need more cards")
    return finished, verdict


async def _is_printed(
    patterns: Sequence[str], output: Path, ended: asyncio.Future[Finished]
) -> bool:
    """Wait until a whole line makes the output match, or until the test has ended."""
    searched_bytes = 0
    while not (await asyncio.wait([ended], timeout=_WATCH_EVERY_S))[0]:
        if output.exists() and (size := output.stat().st_size) > searched_bytes:
            searched_bytes = size
            text = await asyncio.to_thread(_stored, output)
            if await asyncio.to_thread(matches, patterns, text[: text.rfind(b"\n") + 1]):
                return True
    return False


def _matched(patterns: Mapping[str, Sequence[str]], output: Path) -> set[str]:
    text = _stored(output) if output.exists() else b""
    if text and not text.endswith(b"\n"):
        text += b"\n"
    return {name for name, own in patterns.items() if matches(own, text)}


def _stored(output: Path) -> bytes:
    """As CTest stores it: a null byte ends a line too, and no line ends in carriage returns."""
    text = output.read_bytes().replace(b"\0", b"\n")
    return re.sub(rb"(?<!\r)\r++\n", b"\n", text) if b"\r" in text else text


def not_run(why: str) -> CTestVerdict:
    return CTestVerdict(Ending.FAILED, f"not run: {why}", f"not run: {why}")


def _judge(test: ListedTest, finished: Finished, matched: set[str]) -> CTestVerdict:
    rc = finished.rc
    if finished.error:
        return not_run(finished.error)
    if finished.stopped:
        return CTestVerdict(Ending.FAILED, "nonzero rc", "its supervisor was told to stop")
    if finished.signal:
        name = next((s.name for s in signal.Signals if s == finished.signal), finished.signal)
        return CTestVerdict(Ending.FAILED, "nonzero rc", f"killed by {name}")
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
        verdict = CTestVerdict(Ending.FAILED, "nonzero rc", f"exit {rc}")
    else:
        verdict = CTestVerdict(Ending.PASSED)
    if not test.properties.get("WILL_FAIL"):
        return verdict
    if verdict.ending is Ending.PASSED:
        return _because(Ending.FAILED, "it passed, and WILL_FAIL is set")
    return CTestVerdict(Ending.PASSED)


def _because(ending: Ending, reason: str) -> CTestVerdict:
    return CTestVerdict(ending, reason, reason)


def _shown(name: str, patterns: Sequence[str]) -> str:
    text = " or ".join(f'"{pattern}"' for pattern in patterns).replace("\n", "\\n")
    return f"{name} {text if len(text) <= 200 else text[:200] + '…'}"
