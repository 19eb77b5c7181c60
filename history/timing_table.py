"""Timing tables, ours and presmoke's two, as written or as a spreadsheet saved them again."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from npuflow.history.timing_rows import (
    MAX_SECONDS,
    TimedStep,
    TimingRow,
    outcome_of,
    passed_only,
    stage_seconds,
    variant_of,
)
from npuflow.scheduling.workload import RUN
from npuflow.suites.case import STAGES
from npuflow.suites.errors import InputError

_STAGE_COLUMNS = ("build_s", "run_s", "verify_s")
_TIME_COLUMNS = (*_STAGE_COLUMNS, "duration_s", "npu_wait_s")
_STAGE_NUMBERS = {stage.value: number for number, stage in enumerate(STAGES)}
_MAX_TITLE_LINES = 50
_STEP = re.compile(r"([\w-]+):([^/]*)s((?:/[^/]+)*)")
_GROUPED = {
    ".": re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}
"""By decimal mark, a number with marks between its thousands."""


class _TableRow(NamedTuple):
    place: str
    cells: dict[str, str]


def parse_table(path: Path, text: str) -> list[TimingRow]:
    delimiter, lines = _split(path, text)
    mark = _decimal_mark(lines, delimiter)
    return [_row(line, mark) for line in lines]


def _split(path: Path, text: str) -> tuple[str, list[_TableRow]]:
    for delimiter in "\t;,|":
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter)
        rows = ((f"{path}:{reader.line_num}", cells) for cells in reader)
        try:
            for place, cells in islice(rows, _MAX_TITLE_LINES):
                header = _column_names(cells)
                if "example" in header and {"steps", *_STAGE_COLUMNS} & set(header):
                    return delimiter, list(_body(place, header, rows))
        except csv.Error as error:
            raise InputError(
                f"{path}:{reader.line_num}: this is not a table: {error}. Look for an open quote."
            ) from None
    raise InputError(
        f"{path}: this is neither a report.json nor a table of timings, whose header has the "
        "column example, and either steps or build_s, run_s and verify_s. "
        "Save a spreadsheet as TSV or CSV."
    )


def _column_names(cells: Sequence[str]) -> list[str]:
    return [re.sub(r"[\W_]+", "_", cell.lower()).strip("_") for cell in cells]


def _body(
    header_place: str, header: Sequence[str], rows: Iterator[tuple[str, list[str]]]
) -> Iterator[_TableRow]:
    for column in ("example", "steps", *_TIME_COLUMNS):
        if header.count(column) > 1:
            raise InputError(f"{header_place}: the column {column} stands twice. Remove one.")
    if "steps" not in header and (missing := [c for c in _STAGE_COLUMNS if c not in header]):
        raise InputError(
            f"{header_place}: the column {missing[0]} is missing. Add it; its cells may be empty."
        )
    for place, cells in rows:
        named = dict(zip(header, map(str.strip, cells), strict=False))
        if any(map(str.strip, cells[len(header) :])):
            raise InputError(
                f"{place}: this row has more cells than the header. "
                "Quote any cell that holds the separator."
            )
        # Tables that were joined end to end repeat their header.
        name = named.get("example", "")
        if name and not ("example" in name.lower() and _column_names(cells[:2]) == header[:2]):
            yield _TableRow(place, named)


def _decimal_mark(lines: Sequence[_TableRow], delimiter: str) -> str:
    """One mark for the whole table, as "2,076" alone can be read in two ways."""
    doubtful = None
    for line in lines:
        for number in (line.cells.get(column, "") for column in _TIME_COLUMNS):
            marks = re.findall("[.,]", number)
            if len(set(marks)) == 2 or (
                len(marks) == 1 and not any(form.fullmatch(number) for form in _GROUPED.values())
            ):
                return str(marks[-1])
            if "," in marks:
                doubtful = doubtful or (line.place, number)
    if doubtful and delimiter != ";":
        raise InputError(
            f"{doubtful[0]}: in {doubtful[1]!r}, the comma could mark decimals or thousands. "
            "Save the table with decimal points and no marks between thousands."
        )
    return "," if doubtful else "."


def _seconds(text: str, mark: str, place: str, what: str) -> float:
    digits = re.sub(r"[\s'\u2019]", "", text).replace("\u2212", "-").removesuffix("s")
    other = "," if mark == "." else "."
    if _GROUPED[mark].fullmatch(digits):
        digits = digits.replace(other, "")
    try:
        if other in digits:
            raise ValueError
        seconds = float(digits.replace(",", "."))
    except ValueError:
        raise InputError(
            f"{place}: {what} is {text[:40]!r}, which is not a number like 1{mark}5. "
            "Give seconds, with one decimal mark throughout."
        ) from None
    if not 0 <= seconds < MAX_SECONDS:
        fault = "negative" if seconds < 0 else "not a finite time"
        raise InputError(f"{place}: {what} is {text[:40]!r}, which is {fault}. Fix or drop it.")
    return seconds


def _row(line: _TableRow, mark: str) -> TimingRow:
    place, cells = line
    *seconds, duration_s, wait_s = (
        _seconds(cells[column], mark, place, column) if cells.get(column) else None
        for column in _TIME_COLUMNS
    )
    if seconds == [None, None, None]:
        steps = filter(None, map(str.strip, cells.get("steps", "").split(";")))
        seconds = stage_seconds([_step(step, place) for step in steps], duration_s)
    elif wait_s and (run_s := seconds[RUN]) and run_s >= wait_s:
        # In the early table, the one with no steps, run_s always includes the wait for the card.
        spent_s = sum(filter(None, seconds))
        if "steps" not in cells or (duration_s and spent_s + wait_s > duration_s + 0.005):
            seconds[RUN] = round(run_s - wait_s, 6)
    outcome = outcome_of(cells.get("outcome") or cells.get("status", ""))
    failed_stage = _STAGE_NUMBERS.get(cells.get("failing_stage", "").lower())
    if "outcome" in cells and "steps" not in cells and None in seconds:
        failed_stage = seconds.index(None)  # our own table leaves that stage's cell empty
    variant = variant_of(cells.get("arch"), cells.get("mode"))
    return TimingRow(
        cells["example"], variant, outcome, passed_only(seconds, outcome, failed_stage)
    )


def _step(text: str, place: str) -> TimedStep:
    step = _STEP.fullmatch(text)
    if step is None:
        raise InputError(
            f"{place}: {text[:40]!r} is not a step. Steps look like build:1.5s; run:0.3s/npu."
        )
    kind, flags = step[1].lower(), step[3].split("/")
    wait = next((flag.removeprefix("wait=") for flag in flags if flag.startswith("wait=")), "0")
    seconds, wait_s = (_seconds(time, ".", place, f"the step {kind}") for time in (step[2], wait))
    return TimedStep(kind=kind, duration_s=seconds, wait_s=wait_s, npu_slot="npu" in flags)
