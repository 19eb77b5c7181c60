"""Text for people: users' words made safe to show, counts and durations."""

import re

_ESCAPES = re.compile(
    r"\x1b(?:\[[0-?]*[ -/]*[@-~]"  # colours and cursor moves
    r"|[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)"  # titles and links
    r"|[ -/]*[0-~])"
)
# Controls, what XML forbids, and the marks that reorder the text around them.
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
# GitHub Actions obeys "::name::" at the start of a line, and "##[name]" anywhere in it.
_WORKFLOW_COMMAND = re.compile(r"^[^\S\n]*:(?=:)|##(?=\[)", re.MULTILINE)


def printable(text: str) -> str:
    """Without terminal escapes, and without control characters other than tab and newline."""
    is_plain = text.replace("\n", "").isprintable()  # many times quicker than the patterns
    return text if is_plain else _UNPRINTABLE.sub("", without_escapes(text))


def without_escapes(text: str) -> str:
    return _ESCAPES.sub("", text)


def for_terminal(text: str) -> str:
    """Whole lines that neither a terminal nor a CI server that reads it takes for a command."""
    text = printable(text)
    return _WORKFLOW_COMMAND.sub(r"\g<0> ", text) if "::" in text or "##[" in text else text


def one_line(text: str, limit: int = 300) -> str:
    line = " ".join(printable(text).split())
    return line if len(line) <= limit else line[: limit - 1] + "…"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms" if seconds else "0 s"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s" if rest else f"{minutes} min"
    hours, rest = divmod(round(seconds / 60), 60)
    return f"{hours} h {rest} min" if rest else f"{hours} h"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: list[str], limit: int = 3) -> str:
    shown = ", ".join(one_line(name, 100) for name in names[:limit])
    return f"{shown} and {len(names) - limit:,} more" if len(names) > limit else shown
