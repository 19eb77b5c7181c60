"""The words and figures that several reports share."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from pydantic_core import PydanticSerializationError, to_json

from npuflow.records.events import RunStarted
from npuflow.records.planned import PlannedCase
from npuflow.suites.text import counted, duration, listed, one_line

TICK_STEPS_S = [
    *(0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30),
    *(60 * minutes for minutes in (1, 2, 5, 10, 15, 30, 60, 120, 360, 720)),
]


class Line(NamedTuple):
    """For a terminal, with a style in Rich's words."""

    text: str = ""
    style: str = ""


def size(size_bytes: float) -> str:
    if size_bytes < 1000 * 2**20:
        return f"{size_bytes / 2**20:.0f} MiB"
    return f"{size_bytes / 2**30:.1f} GiB"


def rounded(value: float) -> float:
    """For JSON. A small metric keeps its digits."""
    return round(value, 6) if abs(value) >= 1e-3 else float(f"{value:.6g}")


def compact_json(value: object) -> str:
    """pydantic's encoder takes a third of the time, but refuses a name that is not UTF-8."""
    try:
        return to_json(value).decode()
    except PydanticSerializationError:
        return json.dumps(value)


def percent(share: float) -> str:
    """Only none is 0%, and only all is 100%."""
    return f"{share:.0%}" if share in (0, 1) or 0.01 <= share <= 0.99 else f"{share:.2%}"


def figure(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.5g}"


def metrics_text(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {figure(value)}" for name, value in metrics.items())


def commit_text(start: RunStarted) -> str:
    """Such as "commit 1a2b3c4d5e6f on main with uncommitted changes"; empty outside git."""
    if not start.commit:
        return "commit unknown" if start.commit_problem else ""
    branch = f" on {one_line(start.branch, 100)}" if start.branch else ""
    changes = " with uncommitted changes" if start.dirty else ""
    return f"commit {start.commit[:12]}{branch}{changes}"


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
