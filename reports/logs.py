"""Read the end of a log, whatever its size and whatever is in it."""

import os
from pathlib import Path

from npuflow.reports.text import printable

TAIL_BYTES = 16 * 1024
_LINE_CHARS = 1000


def log_tail(path: Path, lines: int = 20, limit_bytes: int = TAIL_BYTES) -> str:
    """The last lines as printable text; empty if the log cannot be read."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - limit_bytes))
            text = file.read(limit_bytes).decode(errors="replace")
    except OSError:
        return ""
    # A progress bar redraws its line after each carriage return; only its last state counts.
    shown = [printable(line.rstrip("\r").rpartition("\r")[2]) for line in text.split("\n")]
    while shown and not shown[-1].strip():
        shown.pop()
    return "\n".join(map(_shortened, shown[max(0, len(shown) - lines) :]))


def _shortened(line: str) -> str:
    half = _LINE_CHARS // 2
    return line if len(line) <= _LINE_CHARS else f"{line[:half]} … {line[-half:]}"
