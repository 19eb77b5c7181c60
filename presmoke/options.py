"""The options of `npuflow presmoke`: those of a run, and a few that only the drop-in has."""

from pathlib import Path
from typing import ClassVar, Literal

from pydantic import Field

from npuflow.runner.options import RunOptions
from npuflow.suites.options import SlotCount


class PresmokeOptions(RunOptions):
    source: ClassVar[str | None] = "presmoke"  # even where a suite file stands beside the tree

    arch: str | None = Field(default=None, description="The arch. By default ARCH, or dav-2201.")
    results: Path | None = Field(
        default=None, description="Write one report.json, report.md and logs/ for all cards here."
    )
    npu_slots: SlotCount | None = Field(default="1", description="Runs at once on each card.")
    log_dir: Path | None = Field(default=None, description="The folder for the cases' logs.")
    report_format: Literal["console", "json", "markdown", "all"] = Field(
        default="all", description="Which of report.json and report.md to write."
    )
    empty_vendors: bool = Field(
        default=False, description="Delete all that is in CANN's opp/vendors before the first case."
    )
