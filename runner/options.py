"""The options of a plan and of a run. Each is defined here once, as `suites.options` explains."""

import re
from pathlib import Path
from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import AfterValidator, Field

from npuflow.devices.card import DeviceChoice
from npuflow.scheduling.ordering.strategies import Strategy
from npuflow.sources.presmoke.options import TreeOptions
from npuflow.suites.options import (
    FAILURES,
    MACHINE,
    ORDER,
    OUTPUT,
    SELECTION,
    Count,
    Role,
    SlotCount,
)
from npuflow.suites.quantities import parse_bytes, parse_seconds

KEPT, REPEATED, LOCAL, PASSED_ON = Role.KEPT, Role.REPEATED, Role.LOCAL, Role.PASSED_ON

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


def _timeout(text: str) -> str:
    if text != "auto":
        parse_seconds(text)
    return text


def _duration(text: str) -> str:
    parse_seconds(text)
    return text


def _size(text: str) -> str:
    parse_bytes(text)
    return text


TimeLimit = Annotated[str, AfterValidator(_timeout)]
Duration = Annotated[str, AfterValidator(_duration)]
Size = Annotated[str, AfterValidator(_size)]
ShardText = Annotated[str, AfterValidator(lambda text: str(parse_shard(text)))]


class PlanOptions(TreeOptions):
    source: ClassVar[str | None] = None
    """The source that reads the suite. None lets each source try."""

    filter: Annotated[list[str], SELECTION, PASSED_ON] = Field(
        default=[], description="Only cases whose name contains this."
    )
    exact_filter: Annotated[list[str], SELECTION, PASSED_ON] = Field(
        default=[], description="Only the case of this name."
    )
    exclude: Annotated[list[str], SELECTION, PASSED_ON] = Field(
        default=[], description="No case whose name contains this."
    )
    tag: Annotated[str | None, SELECTION, PASSED_ON] = Field(
        default=None, description='Only cases with these tags, such as "comm and not slow".'
    )
    changed_since: Annotated[str | None, SELECTION, PASSED_ON] = Field(
        default=None, description="Only cases that the changes since this git revision affect."
    )
    budget: Annotated[Duration | None, SELECTION, PASSED_ON] = Field(
        default=None, description="Only the most telling cases that fit this time, such as 10m."
    )
    max_cards: Annotated[int | None, SELECTION, KEPT, PASSED_ON] = Field(
        default=None, ge=0, description="Skip the cases that need more cards than this."
    )
    stages: Annotated[Literal["all", "build"], SELECTION, KEPT, REPEATED, PASSED_ON] = Field(
        default="all", description="`build` stops after the builds."
    )

    device: Annotated[DeviceChoice, MACHINE, REPEATED] = Field(
        default="auto", description="The kind of card. Host cards are slots on the CPU."
    )
    card_variable: Annotated[str | None, MACHINE, KEPT, REPEATED] = Field(
        default=None, description="For another vendor's cards, the variable that selects them."
    )
    cards: Annotated[str | None, MACHINE, REPEATED] = Field(
        default=None, description="Physical ids, such as 0,1. By default every visible card."
    )
    npu_slots: Annotated[SlotCount | None, MACHINE] = Field(
        default=None, description="Runs at once on each card, or auto. By default 1, or as -n says."
    )
    jobs: Annotated[Count, MACHINE] = Field(
        default="auto", description="Build workers, and as many verify workers."
    )
    cpu_run_slots: Annotated[Count, MACHINE] = Field(
        default="auto", description="Runs at once of the cases that use no card."
    )
    memory: Annotated[Size | None, MACHINE] = Field(
        default=None, description="The memory that all builds may use together, such as 48GiB."
    )

    schedule: Annotated[Strategy, ORDER] = Field(
        default="auto", description="How the order is chosen."
    )
    schedule_report: Annotated[Path | None, ORDER] = Field(
        default=None, description="Timings that win over history: a report, a run folder or a TSV."
    )
    schedule_file: Annotated[Path | None, ORDER] = Field(
        default=None, description="The order for `--schedule fixed`, one name a line."
    )
    schedule_frontload_count: Annotated[int, ORDER] = Field(
        default=1, ge=0, description="How many long builds frontload-build-desc puts first."
    )
    strict_schedule: Annotated[bool, ORDER] = Field(
        default=False, description="Refuse a schedule file with a missing, stale or repeated name."
    )
    export_schedule: Annotated[Path | None, ORDER] = Field(
        default=None, description="Write the build order to this file."
    )
    batch: Annotated[Literal["auto", "off"], ORDER, KEPT] = Field(
        default="auto", description="Whether short cases may share a Prefect task."
    )
    branch: Annotated[str | None, ORDER, KEPT, PASSED_ON] = Field(
        default=None, description="The run's branch in the history. By default git's, or CI's."
    )
    no_history: Annotated[bool, ORDER, KEPT, PASSED_ON] = Field(
        default=False, description="Neither read nor write the history."
    )


class RunOptions(PlanOptions):
    results: Annotated[Path | None, OUTPUT] = Field(
        default=None, description="The results folder. By default a new one in npuflow-results/."
    )
    dry_run: Annotated[bool, OUTPUT] = Field(
        default=False, description="Write the reports and run nothing."
    )
    live: Annotated[bool, OUTPUT, LOCAL] = Field(
        default=False, description="Print the commands' output, each line after its case's name."
    )
    wait_for_prefect: Annotated[bool, OUTPUT, LOCAL] = Field(
        default=False, description="Return only when Prefect has every task of the run."
    )

    timeout: Annotated[TimeLimit | None, FAILURES, KEPT, REPEATED, PASSED_ON] = Field(
        default=None, description="The limit of every run, such as 90, 5m or auto."
    )
    retries: Annotated[int, FAILURES, KEPT, PASSED_ON] = Field(
        default=0, ge=0, le=100, description="Retries for each case that does not set its own."
    )
    max_failures: Annotated[int | None, FAILURES, PASSED_ON] = Field(
        default=None, ge=1, description="Stop after this many failed cases."
    )
    repeat: Annotated[int | None, FAILURES] = Field(
        default=None, ge=1, le=100_000, description="Build each case once, and run it this often."
    )
    until_fail: Annotated[bool, FAILURES] = Field(
        default=False, description="Repeat until a run fails, by default at most 1,000 times."
    )
    resume: Annotated[bool, FAILURES, LOCAL] = Field(
        default=False, description="Continue the run in the results folder, or the latest one."
    )
    rerun_failed: Annotated[bool, FAILURES, LOCAL] = Field(
        default=False, description="Run what did not pass in that run, and what it needs."
    )

    priority: Annotated[int, MACHINE, KEPT, PASSED_ON] = Field(
        default=0, ge=-1000, le=1000, description="A higher one gets a shared card first."
    )
    shard: Annotated[ShardText | None, SELECTION] = Field(
        default=None, description="Run part K of N, such as 1/4. `npuflow merge` joins the parts."
    )
