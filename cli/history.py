"""`npuflow history`."""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Annotated, TextIO

from cyclopts import Parameter, validators
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from npuflow.devices.discovery import find_cards
from npuflow.history.database import HistoryError
from npuflow.history.overview import CaseHistory, Overview, ids_named, overview_of
from npuflow.history.runs import Run, Viewpoint
from npuflow.history.samples import Past
from npuflow.history.store import History, recorded_suites
from npuflow.history.suite_identity import suite_key
from npuflow.history.timing_import import read_import
from npuflow.reports.atomic import write_atomically
from npuflow.reports.text import counted, duration, one_line, size
from npuflow.runner.git_state import GitState
from npuflow.runner.options import PlanOptions
from npuflow.scheduling.workload import Estimate
from npuflow.sources.registry import find_source, sources
from npuflow.sources.source import one_entry_suite
from npuflow.suites.case import STAGES
from npuflow.suites.errors import InputError, MachineError
from npuflow.suites.messages import did_you_mean, quoted_list
from npuflow.suites.suite import Suite


def history(
    suite: Path | None = None,
    case: str | None = None,
    *,
    branch: str | None = None,
    as_json: Annotated[bool, Parameter(name="--json")] = False,
    html: Path | None = None,
    files: Annotated[list[Path] | None, Parameter(name="--import", consume_multiple=True)] = None,
    arch: str | None = None,
    modes: str = "npu",
    card_kind: str | None = None,
    top: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 20,
) -> None:
    """Show what fails and since when, what is flaky and what is slow. Or import timing files.

    Parameters
    ----------
    suite
        A suite file, its folder, a presmoke tree, or the folder that `npuflow pytest` or
        `npuflow ctest` ran. Without it, list the recorded suites.
    case
        Show the recent runs of this case, or of each case of this matrix.
    branch
        By default, the branch that is checked out.
    as_json
        Print every case as JSON.
    html
        Write a page of cases by runs, with plots, to this file.
    files
        Add the timings of these reports, timing tables or results folders.
    arch
        The arch that imported timings of a presmoke tree are for.
    modes
        The modes that they are for: npu, cpu or sim, with commas.
    card_kind
        Such as "Ascend 910B4" or "host". By default, the kind that the suite last ran on; for a
        first import, that of this machine's cards.
    top
        How many cases each table shows.
    """
    try:
        if suite is None:
            if case or files or branch or as_json or html:
                raise InputError("Name the suite first: npuflow history SUITE ...")
            _show_suites()
            return
        History("", None, _warn).past()  # first, since it sets a broken file aside
        opened = _suite_at(suite, arch, modes)
        if files:
            _import(opened, files, card_kind, sys.stderr if as_json else sys.stdout)
        if not files or as_json or html:
            _Shown(opened, card_kind, branch).show(case, as_json, html, top)
    except HistoryError as error:
        raise MachineError(str(error)) from None


def _suite_at(path: Path, arch: str | None, modes: str) -> Suite:
    """A folder that has no suite with a history may be one that another tool's tests ran from."""
    of_tools = [
        one_entry_suite(name, source.entry_model.model_construct(), path.resolve(), (), ())
        for name, source in sources().items()
        if source.entry_model
    ]
    recorded = next(filter(_kinds_of, of_tools), None)
    try:
        source, located = find_source(path)
    except InputError:
        if recorded:
            return recorded
        raise
    chosen = arch or modes != "npu"
    options = PlanOptions(arch=arch, modes=modes) if chosen else None
    suite = source.open(located, options, will_run=False).suite
    if chosen and "arch" not in suite.options:
        _warn("note: --arch and --modes apply only to a presmoke tree.")
    return recorded if recorded and not _kinds_of(suite) else suite


def _kinds_of(suite: Suite) -> list[str]:
    key = suite_key(suite.name, suite.path)
    return [recorded.card_kind for recorded in recorded_suites() if recorded.key == key]


def _warn(message: str) -> None:
    print(message, file=sys.stderr)


def _import(suite: Suite, files: Sequence[Path], given_kind: str | None, output: TextIO) -> None:
    store = History(suite_key(suite.name, suite.path), None, _warn)
    last_kind = next(iter(_kinds_of(suite)), None)
    # All are read first, so that one bad file imports nothing.
    for file, imported in [(file, read_import(file, suite)) for file in files]:
        kind = given_kind or imported.card_kind or last_kind or _kind_of_this_machine(suite)
        if imported.samples and not store.add_run(imported.run, imported.samples, kind):
            raise MachineError(f"{file} was not imported.")
        cases = counted(len(imported.samples), "case")
        print(f"{file}: imported {cases}, as timed on {one_line(kind)}.", file=output)


def _kind_of_this_machine(suite: Suite) -> str:
    try:
        return find_cards("auto", None, required=suite.device, environ=os.environ).cards[0].kind
    except MachineError:
        raise InputError(
            "This machine has no card to tell which kind these timings are for. "
            'Name it, such as --card-kind "Ascend 910B4".'
        ) from None


class _Shown:
    """A suite's history on one kind of card and one branch."""

    def __init__(self, suite: Suite, kind: str | None, branch: str | None) -> None:
        kinds = _kinds_of(suite)
        if kind and kinds and kind not in kinds:
            raise InputError(f'The suite has no history on "{kind}", only on {quoted_list(kinds)}.')
        self._name, self._kind = suite.name, kind or next(iter(kinds), None)
        self._store = History(suite_key(suite.name, suite.path), self._kind, _warn)
        head = GitState(suite.source_folder or suite.folder, branch).head
        self._viewpoint = Viewpoint(head.branch, head.default_branch)
        overview = self._store.read(lambda table: overview_of(table, self._viewpoint))
        self._overview = overview or Overview(head.branch, (), ())
        known = self._overview.branches
        if overview and branch and branch not in (*known, head.default_branch):
            others = f"It has run on {quoted_list(known)}." if known else "Leave --branch out."
            raise InputError(f'The suite has not run on the branch "{branch}". {others}')
        self._on = f"on {self._kind}" + (f", branch {b}" if (b := self._overview.branch) else "")

    def show(self, case: str | None, as_json: bool, html: Path | None, top: int) -> None:
        overview = self._overview
        if case is not None and overview.runs:
            overview = replace(overview, cases=_cases_named(case, overview.cases))
        if html:
            self._write_page(overview, html)
        if as_json:
            print(json.dumps({"suite": self._name, "card_kind": self._kind} | overview.document()))
        elif html:
            print(f"History: {html}")
        elif not overview.runs:
            print(f"{one_line(self._name)} has no history yet. Run it, or --import a timing file.")
        elif not overview.cases:
            others = quoted_list(overview.branches)
            print(one_line(f"{self._name} has no results {self._on}. Try --branch: {others}."))
        elif case is None:
            _show_troubles(overview.cases, top)
            _show_slowest(f"{self._name} {self._on}", overview.cases, top)
        else:
            for own in overview.cases:
                self._show_case(own)

    def _write_page(self, overview: Overview, path: Path) -> None:
        from npuflow.history.page import history_page  # Jinja is slow to load

        title = one_line(f"{self._name} {self._on}")
        page = self._store.read(lambda table: history_page(table, overview, self._viewpoint, title))
        if page is None:
            raise InputError(f"{one_line(self._name)} has no history yet, so there is no page.")
        try:
            write_atomically(path, page)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}. Name another file for --html.") from None

    def _show_case(self, case: CaseHistory) -> None:
        past, runs = case.past, {run.run_id: run for run in self._overview.runs}
        rows = [
            (
                *(_date(s.at_epoch_s), _source_of(runs[s.run_id]), s.outcome),
                *(*map(_time, s.seconds), _memory(s.memory_bytes)),
            )
            for s in self._store.samples(case.name)
            if s.run_id in runs
        ]
        rows.append(("Estimate", "", "", *map(_time, _usual_s(past)), ""))
        rows.append(("timeout: auto", "", "", *(_time(past.timeout_s(s)) for s in STAGES), ""))
        header = ("When", "Tested", "Outcome", "Build", "Run", "Verify", "Memory")
        _show_troubles([case], top=1)
        _print_table(f"{case.name} on {self._kind}", header, rows)
        for name, value in past.usual_metrics.items():
            print(one_line(f"{name} is usually {value:g}"))


def _cases_named(name: str, cases: Sequence[CaseHistory]) -> list[CaseHistory]:
    by_name = {case.name: case for case in cases}
    named = [by_name[case_id] for case_id in ids_named(name, by_name)]
    if not named:
        hint = did_you_mean(name, by_name)
        fix = hint or "Leave it out to see the cases that it has."
        raise InputError(f'The history has no case "{name}". {fix}')
    return named


def _show_suites() -> None:
    rows = [
        (suite.key, suite.card_kind, f"{suite.cases:,}", _date(suite.written_epoch_s))
        for suite in recorded_suites()
    ]
    if rows:
        _print_table("Recorded suites", ("Suite", "Kind of card", "Cases", "Last written"), rows)
    else:
        print("No run has been recorded yet.")


def _show_troubles(cases: Sequence[CaseHistory], top: int) -> None:
    failing = [case for case in cases if case.past.last_status == "FAIL"]
    flaky = [case for case in cases if case.past.flaky_rate and case.past.last_status != "FAIL"]
    failing.sort(key=lambda case: case.counts.failures)
    flaky.sort(key=lambda case: -(case.past.flaky_rate or 0))
    header = ("Case", "Failing since", "Last good", "Runs", "Failures", "Flaky rate")
    for title, chosen in (("Failing", failing), ("Flaky", flaky)):
        rows = [
            (
                *(name, _commit(past.failing_since), _commit(past.last_good)),
                *(f"{counts.runs:,}", f"{counts.failures:,}", f"{past.flaky_rate or 0:.0%}"),
            )
            for name, past, counts in chosen[:top]
        ]
        if rows:
            some = f"{len(rows):,} of " if len(rows) < len(chosen) else ""
            _print_table(f"{title}: {some}{counted(len(chosen), 'case')}", header, rows)
            print()


def _show_slowest(title: str, cases: Sequence[CaseHistory], top: int) -> None:
    rows = []
    for name, past, _ in sorted(cases, key=lambda case: -sum(_usual_s(case.past)))[:top]:
        seconds = _usual_s(past)
        memory = _memory(past.estimate.memory_bytes if past.estimate else 0)
        rows.append((name, *map(_time, (*seconds, sum(seconds))), memory, past.last_status or "-"))
    header = ("Case", "Build", "Run", "Verify", "Total", "Memory", "Last")
    _print_table(f"{title}: the slowest {len(rows):,} of {len(cases):,}", header, rows)


def _print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    first, *others = header
    columns = [Column(name, justify="right", no_wrap=True) for name in others]
    table = Table(Column(first, overflow="fold"), *columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(one_line(cell)) for cell in row))
    # In a pipe a name stays on one line, for grep.
    console = Console(width=None if sys.stdout.isatty() else 1000)
    console.print(Text(one_line(title), style="bold"), table)


def _source_of(run: Run) -> str:
    words = (run.branch, run.commit and _commit(run.commit), run.dirty and "dirty", run.kind)
    return " ".join(word for word in words if word and word != "full") or "-"


def _usual_s(past: Past) -> tuple[float, float, float]:
    estimate = past.estimate or Estimate()
    return estimate.build_s, estimate.run_s, estimate.verify_s


def _commit(commit: str | None) -> str:
    return commit[:12] if commit else "-"


def _time(seconds: float | None) -> str:
    return duration(seconds) if seconds else "-"


def _memory(size_bytes: int) -> str:
    return size(size_bytes) if size_bytes else "-"


def _date(epoch_s: float) -> str:
    return f"{datetime.fromtimestamp(epoch_s):%Y-%m-%d %H:%M}"
