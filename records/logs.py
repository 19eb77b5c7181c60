"""Read what matters of a log, whatever its size and content: its first error and its end."""

import os
import re
from pathlib import Path

from npuflow.records.outcomes import StageFacts
from npuflow.records.record import StageRecord
from npuflow.suites.text import printable, without_escapes

TAIL_BYTES = 16 * 1024
GAP = "[…]"
"""Stands for the lines that an excerpt leaves out."""

_Stage = StageFacts | StageRecord | None
_SEARCHED_BYTES = 12 * 2**20  # more than a log keeps
_LINE_CHARS = 1000

# Each pattern begins with plain text, which `re` finds many times faster than a choice of words.
_NO_FIGURE = r"(?![ \t]*[-+.\de]+%?[ \t\r]*$)"  # "max error: 1e-6" is a measurement
_ERRORS = (
    rf"error(?<![\w=-]error)(?:\[\w+\]| [A-Z]+\d+)?:{_NO_FIGURE}",  # compilers
    rf"Error(?:(?<!\wError) at |:(?=[ \t]+\S){_NO_FIGURE}|(?<=[a-z]Error)\r?$)",  # CMake, Python
    r"Exception: ",
    r"ERROR(?<![\w-]ERROR)(?![\w=])",
    r"FATAL(?<![\w-]FATAL)(?![\w=])",
    r"fatal: ",
    r"undefined (?:reference to|symbol)",
    r"E(?<![^\n]E)   ",  # pytest
    r": (?:Failure|(?:command )?not found)\r?$",  # GoogleTest, shells
    r"Assertion .{1,500} failed",
    r"terminate called ",
    r"Segmentation fault",
)
_VAGUE_ERRORS = (r"FAIL(?<!\wFAIL)(?:ED)?\b", r"\*\*\* ", r"[Mm]ismatch\b")
"""These count only if no line says more. Ninja, for one, prints FAILED before the error itself."""


def log_tail(path: Path, lines: int = 20, limit_bytes: int = TAIL_BYTES) -> str:
    """The last lines as printable text; empty if the log cannot be read."""
    return _shown(_last(_read_end(path, limit_bytes), lines))


def log_excerpt(
    path: Path, stage: _Stage = None, lines: int = 20, limit_bytes: int = TAIL_BYTES
) -> str:
    """The first error with the lines around it, and the end, in about `lines` lines.

    With its `stage`, only the last command's output is searched, and a fatal marker comes first.
    """
    text = _read_end(path, _SEARCHED_BYTES).rstrip()
    tail = _last(text[-limit_bytes:], lines)
    error_at = _error_line_at(text, stage)
    if error_at is None or error_at >= len(text) - len(tail):
        return _shown(tail)
    share, around = limit_bytes // 2, max(1, lines // 2)
    before = _last(text[max(0, error_at - share // 4) : error_at], around // 4)
    error = "\n".join(text[error_at : error_at + share].split("\n")[: around - around // 4])
    tail = _last(text[max(error_at + len(error) + 1, len(text) - share) :], lines - around)
    gap = GAP if error_at + len(error) + 1 < len(text) - len(tail) else ""
    return _shown("\n".join(filter(None, (before, error, gap, tail))))


def first_error(path: Path, stage: _Stage = None) -> str:
    """The marker's line, or else the first line that reads as an error; empty if none does."""
    text = _read_end(path, _SEARCHED_BYTES)
    at = _error_line_at(text, stage)
    return "" if at is None else _shown(text[at : at + TAIL_BYTES].partition("\n")[0]).strip()


def last_output(path: Path, stage: _Stage, lines: int) -> str:
    """The last lines that the stage's last command printed."""
    text = _read_end(path, TAIL_BYTES)
    return _shown(_last(text[_output_at(text, stage) :], lines)).strip()


def _output_at(text: str, stage: _Stage) -> int:
    """A log shows each command before its output, and the command's own words are no error."""
    echo = f"$ {stage.steps[-1].command}".strip() if stage and stage.steps else ""
    at = text.rfind(echo) if echo else -1
    return 0 if at < 0 else at + len(echo)


def _read_end(path: Path, limit_bytes: int) -> str:
    try:
        if not path.is_file():  # A pipe that a case left in its log's place would never open.
            return ""
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - limit_bytes))
            return without_escapes(file.read(min(size, limit_bytes)).decode(errors="replace"))
    except OSError:
        return ""


def _error_line_at(text: str, stage: _Stage) -> int | None:
    """Where the line starts, or where a very long one comes near the error."""
    start = _output_at(text, stage)
    marker = stage.marker if stage else ""
    at = text.find(marker, start) if marker else -1
    for patterns in (_ERRORS, _VAGUE_ERRORS):
        if at < 0:
            found = (re.compile(own, re.MULTILINE).search(text, start) for own in patterns)
            at = min((match.start() for match in found if match), default=-1)
    return None if at < 0 else max(text.rfind("\n", 0, at) + 1, at - _LINE_CHARS // 4)


def _last(text: str, lines: int) -> str:
    return "\n".join(text.rstrip().split("\n")[-lines:]) if lines > 0 else ""


def _shown(text: str) -> str:
    # A progress bar redraws its line after each carriage return; only its last state counts.
    lines = (printable(line.rstrip("\r").rpartition("\r")[2]) for line in text.split("\n"))
    return "\n".join(map(_shortened, lines)).rstrip()


def _shortened(line: str) -> str:
    half = _LINE_CHARS // 2
    return line if len(line) <= _LINE_CHARS else f"{line[:half]} … {line[-half:]}"
