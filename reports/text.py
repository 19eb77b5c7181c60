"""Text for people: users' words made safe to show, and quantities with their units."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from npuflow.records.events import PlannedCase, RunStarted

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
TICK_STEPS_S = [
    *(0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30),
    *(60 * minutes for minutes in (1, 2, 5, 10, 15, 30, 60, 120, 360, 720)),
]


class Line(NamedTuple):
    """For a terminal, with a style in Rich's words."""

    text: str = ""
    style: str = ""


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


def size(size_bytes: float) -> str:
    if size_bytes < 1000 * 2**20:
        return f"{size_bytes / 2**20:.0f} MiB"
    return f"{size_bytes / 2**30:.1f} GiB"


def percent(share: float) -> str:
    """Only none is 0%, and only all is 100%."""
    return f"{share:.0%}" if share in (0, 1) or 0.01 <= share <= 0.99 else f"{share:.2%}"


def figure(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.5g}"


def metrics_text(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {figure(value)}" for name, value in metrics.items())


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: list[str], limit: int = 3) -> str:
    shown = ", ".join(one_line(name, 100) for name in names[:limit])
    return f"{shown} and {len(names) - limit:,} more" if len(names) > limit else shown


def commit_text(start: RunStarted) -> str:
    """Such as "commit 1a2b3c4d5e6f on main with uncommitted changes"; empty outside git."""
    if not start.commit:
        return "commit unknown" if start.commit_problem else ""
    branch = f" on {one_line(start.branch, 100)}" if start.branch else ""
    return f"commit {start.commit[:12]}{branch}{' with uncommitted changes' * start.dirty}"


def choice_lines(cases: Iterable[PlannedCase], limit: int) -> list[str]:
    """Why `--changed-since` chose the cases, a line for each reason."""
    ids = defaultdict(list)
    for case in cases:
        if case.chosen_because:
            ids[case.chosen_because].append(case.id)
    reasons = list(ids)
    lines = [f"Chose {listed(ids[why], 5)}: {one_line(why)}" for why in reasons[:limit]]
    if rest := sum(len(ids[why]) for why in reasons[limit:]):
        lines.append(f"report.html says why it chose {counted(rest, 'more case')}.")
    return lines


def ticks(span_s: float, most: int = 9) -> list[float]:
    """Round times from 0 to `span_s`, for an axis."""
    step_s = next((step for step in TICK_STEPS_S if step * most >= span_s), span_s / most)
    return [step_s * index for index in range(int(span_s / step_s) + 1)]


def clock(seconds: float) -> str:
    """A tick's label."""
    return f"{round(seconds, 3):g} s" if seconds < 60 else duration(seconds)
