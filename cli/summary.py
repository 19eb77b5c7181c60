"""Print the end of a run, and tell GitHub Actions of it when the run is there."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from npuflow.cli.live import Terminal
from npuflow.records.record import Record
from npuflow.reports.text import Line

if TYPE_CHECKING:
    from npuflow.reports.explanation import Explanation


def print_summary(terminal: Terminal, record: Record, explanation: "Explanation") -> None:
    # Not at the top: `run` imports this module before its first case.
    from npuflow.reports.terminal import closing_lines

    if os.environ.get("GITHUB_ACTIONS") == "true":
        _tell_github(terminal, record, explanation)
    terminal.say(*closing_lines(record, explanation))


def _tell_github(terminal: Terminal, record: Record, explanation: "Explanation") -> None:
    from npuflow.reports.github import annotations
    from npuflow.reports.markdown import summary_markdown

    terminal.write("".join(f"{line}\n" for line in annotations(record, explanation)))
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(path).open("a", encoding="utf-8") as summary:
                summary.write(f"\n{summary_markdown(record, explanation)}")
        except OSError as error:
            terminal.say(Line(f"note: The job summary was not written: {path}: {error.strerror}."))
