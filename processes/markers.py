"""Search a command's output for markers, as a terminal would show it, in bounded time."""

import re
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache

_LONGEST_LINE_BYTES = 4096  # searched in one piece; longer lines are searched in overlapping pieces
_ALLOWANCE_S = 1.0  # of CPU time for one pattern, which output earns back at the rate below
_EARNED_S_PER_CHARACTER = 0.5e-6

_CONTROL = r"[\x00\x07\x08\r\x0e\x0f\x1b\ufeff]"
_TO_FIRST_COLUMN = r"\r*\n|\r+|\x1b\[[01]?G"
_INVISIBLE = (
    r"\x1b\[[0-?]*[ -/]*[@-~]"  # colours and cursor movements
    r"|\x1b[]P^_][^\x07\x1b\n]*(?:\x07|\x1b\\)"  # links and titles
    r"|\x1b[ -/]*[0-~]"  # character sets
    r"|[\x00\x07\x0e\x0f\ufeff]"
)
_NAMES_CONTROL = r"(?i:\\(x1b|033|u001b|x0d))|\\r|[\x1b\r]|\\\[[\d;]+m"
_LEADING_ANYTHING = r"^(\(\?[a-zA-Z]+\))?\.\*\??(?![?+])"


def as_shown(text: str) -> str:
    """`text` without terminal codes. A line that is drawn again counts as a new line."""
    if not re.search(_CONTROL, text):
        return text
    text = re.sub(_INVISIBLE, "", re.sub(_TO_FIRST_COLUMN, "\n", text))
    if "\b" not in text:
        return text
    shown: list[str] = []
    for character in text:
        if character != "\b":
            shown.append(character)
        elif shown and shown[-1] != "\n":
            shown.pop()
    return "".join(shown)


class Markers:
    """Finds the first match of any pattern, by whole lines, in all output and not just the log.

    Only the main thread may use it, since a signal is what interrupts a search.
    """

    def __init__(self, patterns: Sequence[str]) -> None:
        self.found = ""
        self.too_slow = ""
        """Says which pattern was given up. The output may then hold a marker that was not seen."""
        self._allowances_s = dict.fromkeys(patterns, _ALLOWANCE_S)
        self._unfinished = b""
        self._mid_line = False

    def feed(self, data: bytes) -> None:
        if self.found or not self._allowances_s:
            return
        data = self._unfinished + data
        lines, newline, self._unfinished = data.rpartition(b"\n")
        is_cut = len(self._unfinished) > _LONGEST_LINE_BYTES
        if is_cut:
            lines, self._unfinished = data, data[-_LONGEST_LINE_BYTES:]
        elif not newline:
            return
        self._search(lines.decode(errors="replace"))
        self._mid_line = is_cut

    def finish(self) -> str:
        if self._unfinished:
            self.feed(b"\n")
        return self.found

    def _search(self, raw: str) -> None:
        shown = as_shown(raw)
        start = int(self._mid_line)  # so that ^ does not match where a long line was cut
        for pattern, allowance_s in list(self._allowances_s.items()):
            allowance_s = min(allowance_s + len(raw) * _EARNED_S_PER_CHARACTER, _ALLOWANCE_S)
            began_s = time.process_time()
            try:
                self.found = _search_within(allowance_s, pattern, raw, shown, start)
            except TimeoutError:
                del self._allowances_s[pattern]
                self.too_slow = (
                    f"the pattern '{pattern}' took too long to match, so the output is unchecked. "
                    "Simplify the pattern: avoid a repeat inside a repeat, as in (a+)+"
                )
                continue
            if self.found:
                return
            self._allowances_s[pattern] = allowance_s - (time.process_time() - began_s)


class OutputCheck:
    """The fatal and the skip markers of one command or test."""

    def __init__(self, fatal: Sequence[str], skip: Sequence[str] = ()) -> None:
        self._fatal, self._skip = Markers(fatal), Markers(skip)

    def feed(self, data: bytes) -> None:
        self._fatal.feed(data)
        self._skip.feed(data)

    def finish(self) -> tuple[str, str]:
        """The fatal marker and the skip marker. Output that is left unchecked must not pass."""
        fatal, skip = self._fatal.finish(), self._skip.finish()
        return fatal or self._fatal.too_slow or ("" if skip else self._skip.too_slow), skip


def _search_within(limit_s: float, pattern: str, raw: str, shown: str, start: int) -> str:
    whole, quick, names_control = _compiled(pattern)
    signal.signal(signal.SIGVTALRM, _time_is_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, max(limit_s, 1e-3))
    try:
        for text in (shown, raw) if names_control else (shown,):
            if match := quick.search(text, start):
                if quick is not whole:
                    with suppress(TimeoutError):
                        match = whole.search(text, text.rfind("\n", 0, match.start()) + 1) or match
                return as_shown(match[0]).strip()[:200] or pattern
        return ""
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


@cache
def _compiled(pattern: str) -> tuple[re.Pattern[str], re.Pattern[str], bool]:
    """The pattern, a quick form of it, and whether it is written for the terminal codes.

    A leading `.*` finds nothing more, and makes the time grow with the square of a line's length.
    """
    quick = re.sub(_LEADING_ANYTHING, r"\1", pattern)
    names_control = bool(re.search(_NAMES_CONTROL, pattern))
    return re.compile(pattern, re.MULTILINE), re.compile(quick, re.MULTILINE), names_control


def _time_is_up(*_: object) -> None:
    raise TimeoutError
