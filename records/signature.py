"""What a stage failed with, and a form of it that stays the same from one run to the next."""

import re
import signal
from collections.abc import Iterable, Set
from pathlib import Path
from typing import NamedTuple

from npuflow.records.logs import first_error, last_output
from npuflow.records.outcomes import Ending, Raised, StageFacts
from npuflow.records.record import StageRecord
from npuflow.suites.text import one_line

_Stage = StageFacts | StageRecord
_MESSAGE_CHARS = 20_000
_TRACEBACK = "Traceback (most recent call last):"
_TRACEBACK_LINES = 200
_FRAME = re.compile(r'^ +File "(.+)", line (\d+)', re.MULTILINE)
_EXCEPTION = re.compile(r"^([\w.]+)(?::|$)(.*)", re.MULTILINE | re.DOTALL)
_SIGNALS = {128 + number: number.name for number in signal.Signals}

# After these words, pytest only explains the values that an `assert` compared.
_ASSERTION = re.compile(r"^(assert) .*", re.MULTILINE | re.DOTALL)
# NumPy lists the elements that differ, under a heading that depends on how many they are.
_ELEMENTS = re.compile(r"^(Mismatch|First \d+ mismatches are) at ind.*(\n \[.*)*", re.MULTILINE)
# A long array is cut off with no closing bracket. Its further lines are indented.
_ARRAY = re.compile(r"\b\w*(?:array|[tT]ensor)\((?:[^()\n]|\n(?! ?\w+:)|\([^()]*\))*+\)?")
_VALUES = re.compile(
    r"""(?<![\w.])(?:
        /[^\s'":,()]+                                               # a path
        | 0x[\da-fA-F]+ | [\da-f]{8}(?:-?[\da-f]{4})+               # an address or a hash
        | (?:\w+\.)?(?:b?float|u?int|complex|bf|fp)\d+\w*           # a type of element
        | (?<=')(?:Half|BFloat16|Float|Double|Char|Byte|Short|Int|Long)(?=')
        | [-+]?(?:nan|inf)\b
    )
    | [-+]?\d+(?:\.\d*)?(?:e[-+]?\d+)?(?:\ ?(?:[KMGT]i?B|bytes)\b)?  # a number""",
    re.VERBOSE,
)
_WORD = re.compile(r"[^\W\d_]+")
_SEVERAL_VALUES = re.compile(r"[\[(]*#(?:[\s\[\](),.x:_-]*#)*(?:,?[\])])*")


class Signature(NamedTuple):
    kind: str
    """The type of the error, or else such as "exit 3", "SIGSEGV" or "timeout"."""
    place: str
    message: str
    """One line, with `#` for each value."""

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}" if self.message else self.kind


def signature(stage: _Stage, log: Path, own_words: Iterable[str] = ()) -> Signature:
    """`own_words` are values too, such as the case's parameters."""
    if stage.ending is Ending.TIMED_OUT:  # What it had printed by then is chance.
        return Signature("timeout", "", "")
    error = error_of(stage, log)
    return Signature(error.type, error.place, without_values(error.message, words_in(own_words)))


def error_of(stage: _Stage, log: Path) -> Raised:
    """From the stage's tool, or else its inner tests, or else its log. The place may be empty."""
    if error := stage.error:
        return Raised(error.type, error.place, error.message.removeprefix(f"{error.type}:").strip())
    failed = next((test for test in stage.tests if test.status == "FAIL"), None)
    if failed and failed.message:
        return Raised(_kind(stage), "", failed.message)
    line = first_error(log, stage)
    _, _, traceback = last_output(log, stage, _TRACEBACK_LINES).partition(_TRACEBACK)
    if not stage.marker and line in traceback and (error := _python_error(traceback)):
        return error
    return Raised(_kind(stage), "", line or last_output(log, stage, lines=3))


def _kind(stage: _Stage) -> str:
    rc = stage.steps[-1].rc if stage.steps else 0
    if stage.ending is Ending.TIMED_OUT:
        return "timeout"
    if stage.marker:
        return "fatal marker"
    return _SIGNALS.get(rc, f"exit {rc}") if rc else "failed"


def _python_error(traceback: str) -> Raised | None:
    """Its place is the last one outside the installed libraries, such as NumPy's assertions."""
    traceback = traceback.rpartition(_TRACEBACK)[2]
    frames, exception = _FRAME.findall(traceback), _EXCEPTION.search(traceback)
    if not frames or not exception:
        return None
    file, line = ([frame for frame in frames if "-packages/" not in frame[0]] or frames)[-1]
    return Raised(exception[1], f"{file}:{line}", exception[2].strip())


def words_in(texts: Iterable[str]) -> set[str]:
    return {word for text in texts for word in _WORD.findall(_VALUES.sub("#", text).lower())}


def without_arrays(message: str) -> str:
    return _ARRAY.sub("[…]", _ELEMENTS.sub("", message[:_MESSAGE_CHARS]))


def without_values(message: str, own_words: Set[str]) -> str:
    """One line, with `#` for numbers, arrays, paths and `own_words`, which are in lower case."""
    text = _ASSERTION.sub(r"\1", without_arrays(message)).replace("[…]", "#")
    text = _VALUES.sub("#", text)
    text = _WORD.sub(lambda word: "#" if word[0].lower() in own_words else word[0], text)
    text = _SEVERAL_VALUES.sub("#", text)
    return one_line(" ".join(dict.fromkeys(text.split("\n"))), limit=2000)
