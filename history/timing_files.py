"""Timings from a file: our report.json or presmoke's, a timing table, or a run's folder."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from npuflow.history.estimates import PartialEstimate, typical
from npuflow.history.timing_rows import (
    Time,
    TimedStep,
    TimingRow,
    outcome_of,
    passed_only,
    stage_seconds,
    variant_of,
)
from npuflow.history.timing_table import parse_table
from npuflow.records.report_version import REPORT_VERSION
from npuflow.scheduling.workload import Estimate
from npuflow.suites.case import Case
from npuflow.suites.errors import InputError

MAX_FILE_BYTES = 256 << 20

# The first of these that a folder has is read.
_IN_A_FOLDER = (
    "report.json",
    "ALL_CASE_TIMINGS.tsv",
    "results/report.json",
    "*/results/report.json",
)


class _ReportedCase(BaseModel, defer_build=True):
    example: str
    arch: str | None = None
    mode: str | None = None
    status: str = ""
    outcome: str = ""
    duration_s: Time | None = None
    steps: tuple[TimedStep, ...] = ()


class _Report(BaseModel, defer_build=True):
    schema_version: int = 0
    """presmoke's has none."""
    results: tuple[_ReportedCase, ...]


def read_timings(path: Path, cases: Sequence[Case]) -> dict[str, Estimate]:
    """By case id. Rows that match none of `cases`, the whole suite, keep their own name."""
    return {key: estimate_of(rows) for key, rows in read_rows(path, cases).items()}


def read_rows(
    path: Path, cases: Sequence[Case], prefixes: tuple[str, ...] = ()
) -> dict[str, list[TimingRow]]:
    """The rows with a passed stage. A case takes those of its variant, or else all of its name.

    A name with one of `prefixes` is taken for a test of an entry that has not been listed.
    """
    rows = [row for file in timing_files(path) for row in _read(file)]
    names = {case.name for case in cases}
    by_name: dict[str, list[TimingRow]] = {}
    for row in rows:
        # An apostrophe keeps a spreadsheet from taking a name for a formula.
        named = by_name.setdefault(row.name if row.name in names else row.name.lstrip("'"), [])
        if any(seconds is not None for seconds in row.seconds):
            named.append(row)
    if not by_name:
        raise InputError(f"{path}: it has no rows, so it matches no case. Name a run's results.")
    if names.isdisjoint(by_name) and not any(name.startswith(prefixes) for name in by_name):
        ours = f", and the suite has {cases[0].name!r}" if cases else ""
        raise InputError(
            f"{path}: its timings match no case of the suite: it has {next(iter(by_name))!r}"
            f"{ours}. Name a file from a run of this suite."
        )
    matched = {name: named for name, named in by_name.items() if named and name not in names}
    for case in cases:
        if named := by_name.get(case.name, []):
            matched[case.id] = [row for row in named if row.variant == case.variant] or named
    return matched


def estimate_of(rows: Sequence[TimingRow]) -> Estimate:
    times = (row.seconds for row in rows)
    estimates = [Estimate(build or 0.0, run or 0.0, verify or 0.0) for build, run, verify in times]
    whole = estimates[0] if len(rows) == 1 else typical(estimates)
    if any(row.outcome.status == "PASS" for row in rows):
        return whole
    return PartialEstimate(whole.build_s, whole.run_s, whole.verify_s)


def timing_files(path: Path) -> list[Path]:
    for pattern in _IN_A_FOLDER:
        with suppress(OSError):  # reading the path reports the cause
            if files := sorted(path.glob(pattern)):
                return files
    return [path]


def _read(path: Path) -> list[TimingRow]:
    try:
        with path.open("rb") as file:
            content = b"" if path.stat().st_size > MAX_FILE_BYTES else file.read(MAX_FILE_BYTES)
            if file.read(1):
                raise InputError(
                    f"{path}: a timing file may have at most {MAX_FILE_BYTES >> 20} MiB. "
                    "Name the report of a single run."
                )
    except OSError as error:
        is_folder = isinstance(error, IsADirectoryError)
        cause = "it has no report.json and no ALL_CASE_TIMINGS.tsv" if is_folder else error.strerror
        raise InputError(
            f"{path}: {cause}. Name a report.json, a table of timings or a results folder."
        ) from None
    text = content.decode(json.detect_encoding(content), errors="replace")
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
    return _parse_report(path, text) if is_json else parse_table(path, text)


def _parse_report(path: Path, text: str) -> list[TimingRow]:
    try:
        report = _Report.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        value = first["input"]
        shown = f" is {value}" if isinstance(value, int | float) else ""
        negative = ", which is negative" if first["type"] == "greater_than_equal" else ""
        raise InputError(
            f"{path}: {f'{place}{shown}{negative}: ' if place else ''}{first['msg']}. "
            "Fix that, or name a report.json as npuflow or presmoke wrote it."
        ) from None
    if report.schema_version > REPORT_VERSION:
        raise InputError(
            f"{path}: this report has version {report.schema_version}, and this npuflow reads up "
            f"to {REPORT_VERSION}. Upgrade npuflow."
        )
    return [_row(result, is_ours=report.schema_version > 0) for result in report.results]


def _row(result: _ReportedCase, is_ours: bool) -> TimingRow:
    outcome = outcome_of(result.outcome or result.status)
    # Our steps never include a wait, so there is nothing to tell from the duration.
    seconds = stage_seconds(result.steps, None if is_ours else result.duration_s)
    variant = variant_of(result.arch, result.mode)
    return TimingRow(result.example, variant, outcome, passed_only(seconds, outcome))
