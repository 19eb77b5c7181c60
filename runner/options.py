"""The options of a plan and of a run. The command line and the deployments both take these."""

import re
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from npuflow.scheduling.ordering.strategies import Strategy
from npuflow.suites.quantities import parse_bytes, parse_seconds

MAX_WORKERS = 4096
MAX_SHARDS = 256

_SHARD = re.compile(r"\s*(\d{1,9})\s*/\s*(\d{1,9})(?::([0-9a-f]+))?\s*")


class ShardChoice(NamedTuple):
    number: int
    of: int
    picks: int | None = None
    """The cases that a fleet chose for the shard, as a bit set."""

    def __str__(self) -> str:
        return f"{self.number}/{self.of}" + ("" if self.picks is None else f":{self.picks:x}")


def parse_shard(text: str) -> ShardChoice:
    match = _SHARD.fullmatch(text)
    if not match or not 1 <= int(match[1]) <= int(match[2]) <= MAX_SHARDS:
        raise ValueError(f"give K/N, such as 1/4, with K from 1 to N and N up to {MAX_SHARDS}")
    return ShardChoice(int(match[1]), int(match[2]), int(match[3], 16) if match[3] else None)


def _count(text: str) -> str:
    if text != "auto" and not (text.isdecimal() and 1 <= int(text) <= MAX_WORKERS):
        raise ValueError(f'give a whole number from 1 to {MAX_WORKERS}, or "auto"')
    return text


def _timeout(text: str) -> str:
    if text != "auto":
        parse_seconds(text)
    return text


def _size(text: str) -> str:
    parse_bytes(text)
    return text


# Text, so that each is one plain field in Prefect's form, where a number or "auto" can be typed.
Count = Annotated[str, AfterValidator(_count)]
TimeLimit = Annotated[str, AfterValidator(_timeout)]
Size = Annotated[str, AfterValidator(_size)]
ShardText = Annotated[str, AfterValidator(lambda text: str(parse_shard(text)))]


class PlanOptions(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True
    )

    filter: list[str] = Field(default=[], description="Only cases whose name contains this.")
    exact_filter: list[str] = Field(default=[], description="Only the case of this name.")
    exclude: list[str] = Field(default=[], description="No case whose name contains this.")

    device: Literal["auto", "ascend", "cuda", "host"] = Field(
        default="auto", description="The kind of card. Host cards are slots on the CPU."
    )
    cards: str | None = Field(
        default=None, description="Physical ids, such as 0,1. By default every visible card."
    )
    npu_slots: int = Field(default=1, ge=1, le=64, description="Runs at once on each card.")
    jobs: Count = Field(default="auto", description="Build workers, and as many verify workers.")
    cpu_run_slots: Count = Field(
        default="auto", description="Runs at once of the cases that use no card."
    )
    memory: Size | None = Field(
        default=None, description="The memory that all builds may use together, such as 48GiB."
    )

    schedule: Strategy = Field(default="auto", description="How the order is chosen.")
    schedule_report: Path | None = Field(
        default=None, description="Timings that win over history: a report, a run folder or a TSV."
    )
    schedule_file: Path | None = Field(
        default=None, description="The order for `--schedule fixed`, one name a line."
    )
    schedule_frontload_count: int = Field(
        default=1, ge=0, description="How many long builds frontload-build-desc puts first."
    )
    strict_schedule: bool = Field(
        default=False, description="Refuse a schedule file with a missing, stale or repeated name."
    )
    export_schedule: Path | None = Field(
        default=None, description="Write the build order to this file."
    )
    batch: Literal["auto", "off"] = Field(
        default="auto", description="Whether short cases may share a Prefect task."
    )
    no_history: bool = Field(default=False, description="Neither read nor write the history.")

    arch: str | None = Field(
        default=None, description="presmoke trees: the arch. By default the cards' own."
    )
    modes: str = Field(default="npu", description="presmoke trees: npu, cpu or sim, with commas.")
    stages: Literal["all", "build"] = Field(
        default="all", description="presmoke trees: `build` stops after the builds."
    )
    make_jobs: Count = Field(default="auto", description="presmoke trees: the cap on `make -j`.")
    cpu_run_timeout: float = Field(
        default=300, gt=0, allow_inf_nan=False, description="presmoke trees: seconds for a CPU run."
    )
    keep_artifacts: bool = Field(
        default=False, description="presmoke trees: do not clean the cases that passed."
    )
    werror: bool = Field(default=False, description="presmoke trees: build with -Werror.")


class RunOptions(PlanOptions):
    results: Path | None = Field(
        default=None, description="The results folder. By default a new one in npuflow-results/."
    )
    timeout: TimeLimit | None = Field(
        default=None, description="The limit of every run, such as 90, 5m or auto."
    )
    retries: int = Field(
        default=0, ge=0, le=100, description="Retries for each case that does not set its own."
    )
    max_failures: int | None = Field(
        default=None, ge=1, description="Stop after this many failed cases."
    )
    priority: int = Field(
        default=0, ge=-1000, le=1000, description="A higher one gets a shared card first."
    )
    resume: bool = Field(
        default=False, description="Continue the run in the results folder, or the latest one."
    )
    rerun_failed: bool = Field(
        default=False, description="Run what did not pass in that run, and what it needs."
    )
    shard: ShardText | None = Field(
        default=None, description="Run part K of N, such as 1/4. `npuflow merge` joins the parts."
    )
    dry_run: bool = Field(default=False, description="Write the reports and run nothing.")
