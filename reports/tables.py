"""Tab-separated tables, which are safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence

from npuflow.records.outcomes import Ending
from npuflow.records.record import CaseRecord, Record
from npuflow.reports.results import command_times, is_quiet
from npuflow.suites.case import STAGES
from npuflow.suites.text import printable


def tsv(rows: Iterable[Sequence[str]], line_end: str = "\n") -> str:
    """A cell that a spreadsheet would take for a formula gets a leading apostrophe."""
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t", lineterminator=line_end)
    writer.writerows([_inert(printable(cell)) for cell in row] for row in rows)
    return text.getvalue()


def _inert(cell: str) -> str:
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def timings_tsv(record: Record) -> Iterator[str]:
    """In pieces."""
    yield tsv([["example", "build_s", "run_s", "verify_s", "status", "outcome", "arch", "mode"]])
    for case in record.cases.values():
        name = case.case.name
        if is_quiet(case) and name[0].isalnum() and '"' not in name:
            start_s, end_s = command_times(case.stages[0])
            yield f"{name}\t0.000\t{end_s - start_s:.3f}\t0.000\tPASS\tpassed\t\t\n"
        else:
            yield tsv([_timings(case)])


def _timings(case: CaseRecord) -> list[str]:
    """Only a stage that passed has a time, since this table is read back to plan other runs."""
    seconds = {stage: "" if stage in case.case.stages else "0.000" for stage in STAGES}
    for stage in case.last_attempt:
        if stage.ending is Ending.PASSED:
            start_s, end_s = command_times(stage)
            seconds[stage.stage] = f"{end_s - start_s:.3f}"
    variant = case.case.variant
    arch, mode = (variant.arch, variant.mode) if variant else ("", "")
    return [case.case.name, *seconds.values(), case.status, case.outcome, arch, mode]
