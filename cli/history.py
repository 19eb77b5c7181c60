"""`npuflow history`."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from npuflow.devices.discovery import find_cards
from npuflow.history.database import HistoryError
from npuflow.history.samples import Past, Sample
from npuflow.history.store import History, recorded_suites
from npuflow.history.suite_identity import suite_key
from npuflow.history.timing_import import read_import
from npuflow.reports.text import counted, duration, one_line, size
from npuflow.scheduling.workload import Estimate
from npuflow.sources.registry import load_suite
from npuflow.suites.case import STAGES
from npuflow.suites.errors import InputError, MachineError
from npuflow.suites.messages import did_you_mean, quoted_list
from npuflow.suites.suite import Suite


def history(
    suite: Path | None = None,
    case: str | None = None,
    *,
    files: Annotated[list[Path] | None, Parameter(name="--import", consume_multiple=True)] = None,
    card_kind: str | None = None,
    top: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 20,
) -> None:
    """Show a suite's slowest cases or one case's past, or import timing files.

    Parameters
    ----------
    suite
        A suite file, its folder, or a presmoke tree. Without it, list the recorded suites.
    case
        Show the recent runs of this case, or of each case of this matrix.
    files
        Add the timings of these reports, timing tables or results folders.
    card_kind
        Such as "Ascend 910B4" or "host". By default, the kind that the suite last ran on; for a
        first import, that of this machine's cards.
    top
        How many of the slowest cases to show.
    """
    try:
        if suite is None:
            if case or files:
                raise InputError("Name the suite first: npuflow history SUITE ...")
            _show_suites()
        else:
            _about(load_suite(suite), case, files or (), card_kind, top)
    except HistoryError as error:
        raise MachineError(str(error)) from None


def _about(
    suite: Suite, case: str | None, files: Sequence[Path], kind: str | None, top: int
) -> None:
    key = suite_key(suite.name, suite.path)
    store = History(key, kind, _warn)
    past = store.past()  # first, since it sets a broken file aside
    kinds = [recorded.card_kind for recorded in recorded_suites() if recorded.key == key]
    if files:
        # All are read first, so that one bad file imports nothing.
        for file, imported in [(file, read_import(file, suite.cases)) for file in files]:
            known = kind or imported.card_kind or next(iter(kinds), None)
            _import(store, file, imported.samples, known or _kind_of_this_machine(suite))
    elif not kinds:
        print(f"{one_line(suite.name)} has no history yet. Run it, or --import a timing file.")
    elif (kind := kind or kinds[0]) not in kinds:
        raise InputError(f'The suite has no history on "{kind}", only on {quoted_list(kinds)}.')
    elif case is None:
        _show_slowest(f"{suite.name} on {kind}", past, top)
    else:
        for case_id in _ids_named(case, past):
            _show_case(f"{case_id} on {kind}", store, case_id, past[case_id])


def _warn(message: str) -> None:
    print(message, file=sys.stderr)


def _kind_of_this_machine(suite: Suite) -> str:
    try:
        return find_cards("auto", None, required=suite.device, environ=os.environ).cards[0].kind
    except MachineError:
        raise InputError(
            "This machine has no card to tell which kind these timings are for. "
            'Name it, such as --card-kind "Ascend 910B4".'
        ) from None


def _import(store: History, file: Path, samples: Mapping[str, Sample], kind: str) -> None:
    if samples and not store.add_samples(samples.items(), kind):
        raise MachineError(f"{file} was not imported.")
    print(f"{file}: imported {counted(len(samples), 'case')}, as timed on {one_line(kind)}.")


def _ids_named(name: str, past: Mapping[str, Past]) -> list[str]:
    """A bare name stands for all of its variants, or all cases of its matrix."""
    starts = (f"{name} [", f"{name}[")
    ids = [name] if name in past else [known for known in past if known.startswith(starts)]
    if not ids:
        hint = did_you_mean(name, past) or "Leave it out to see the cases that it has."
        raise InputError(f'The history has no case "{name}". {hint}')
    return ids


def _show_suites() -> None:
    rows = [
        (suite.key, suite.card_kind, f"{suite.cases:,}", _date(suite.written_epoch_s))
        for suite in recorded_suites()
    ]
    if rows:
        _print_table("Recorded suites", ("Suite", "Kind of card", "Cases", "Last written"), rows)
    else:
        print("No run has been recorded yet.")


def _show_slowest(title: str, past: Mapping[str, Past], top: int) -> None:
    rows = []
    for case_id, known in sorted(past.items(), key=lambda item: -sum(_usual_s(item[1])))[:top]:
        seconds = _usual_s(known)
        memory = _memory(known.estimate.memory_bytes if known.estimate else 0)
        times = map(_time, (*seconds, sum(seconds)))
        rows.append((case_id, *times, memory, known.last_status or "-"))
    header = ("Case", "Build", "Run", "Verify", "Total", "Memory", "Last")
    _print_table(f"{title}: the slowest {len(rows):,} of {len(past):,}", header, rows)


def _show_case(title: str, store: History, case_id: str, past: Past) -> None:
    rows = [
        (_date(run.at_epoch_s), run.outcome, *map(_time, run.seconds), _memory(run.memory_bytes))
        for run in store.samples(case_id)
    ]
    rows.append(("Estimate", "", *map(_time, _usual_s(past)), ""))
    rows.append(("timeout: auto", "", *(_time(past.timeout_s(stage)) for stage in STAGES), ""))
    _print_table(title, ("When", "Outcome", "Build", "Run", "Verify", "Memory"), rows)


def _print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    first, *others = header
    columns = [Column(name, justify="right", no_wrap=True) for name in others]
    table = Table(Column(first, overflow="fold"), *columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(one_line(cell)) for cell in row))
    # In a pipe a name stays on one line, for grep.
    console = Console(width=None if sys.stdout.isatty() else 1000)
    console.print(Text(one_line(title), style="bold"), table)


def _usual_s(past: Past) -> tuple[float, float, float]:
    estimate = past.estimate or Estimate()
    return estimate.build_s, estimate.run_s, estimate.verify_s


def _time(seconds: float | None) -> str:
    return duration(seconds) if seconds else "-"


def _memory(size_bytes: int) -> str:
    return size(size_bytes) if size_bytes else "-"


def _date(epoch_s: float) -> str:
    return f"{datetime.fromtimestamp(epoch_s):%Y-%m-%d %H:%M}"
