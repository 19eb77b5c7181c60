"""`npuflow history`."""

import json
import os
import sys
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple, TextIO

from cyclopts import Parameter, validators
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from npuflow.devices.discovery import find_cards
from npuflow.files.atomic import write_atomically
from npuflow.history.database import HistoryError
from npuflow.history.overview import CaseHistory, Overview
from npuflow.history.runs import Run, Viewpoint
from npuflow.history.samples import Past
from npuflow.history.store import History, recorded_suites
from npuflow.history.suite_history import SuiteHistory, import_timings
from npuflow.history.table import Table as StoredTable
from npuflow.history.trends import BranchRuns, Course, Trend
from npuflow.reports.history_page import history_page
from npuflow.reports.text import figure, size
from npuflow.runner.git.state import GitState
from npuflow.runner.options import PlanOptions
from npuflow.runner.selection.suite_lookup import recorded_suite
from npuflow.scheduling.workload import Estimate
from npuflow.suites.case import STAGES
from npuflow.suites.errors import InputError, MachineError
from npuflow.suites.messages import quoted_list
from npuflow.suites.suite import Suite
from npuflow.suites.text import counted, duration, one_line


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
            head = GitState(opened.source_folder or opened.folder, branch).head
            known = SuiteHistory(
                opened, card_kind, Viewpoint(head.branch, head.default_branch), _warn
            )
            if branch:
                known.check_branch(branch)
            _show(known, case, as_json, html, top)
    except HistoryError as error:
        raise MachineError(str(error)) from None


def _suite_at(path: Path, arch: str | None, modes: str) -> Suite:
    options = PlanOptions(arch=arch, modes=modes) if arch or modes != "npu" else None
    suite = recorded_suite(path, options)
    if options and "arch" not in suite.options:
        _warn("note: --arch and --modes apply only to a presmoke tree.")
    return suite


def _warn(message: str) -> None:
    print(message, file=sys.stderr)


def _import(suite: Suite, files: Sequence[Path], given_kind: str | None, output: TextIO) -> None:
    own_kind = partial(_kind_of_this_machine, suite)
    for file, count, kind in import_timings(suite, files, given_kind, own_kind, _warn):
        cases = counted(count, "case")
        print(f"{file}: imported {cases}, as timed on {one_line(kind)}.", file=output)


def _kind_of_this_machine(suite: Suite) -> str:
    try:
        return find_cards("auto", None, required=suite.device, environ=os.environ).cards[0].kind
    except MachineError:
        raise InputError(
            "This machine has no card to tell which kind these timings are for. "
            'Name it, such as --card-kind "Ascend 910B4".'
        ) from None


def _show(
    known: SuiteHistory, case: str | None, as_json: bool, html: Path | None, top: int
) -> None:
    overview = known.overview if case is None else known.of_case(case)
    if html:
        _write_page(known, overview, html)
    if as_json:
        print(json.dumps({"suite": known.name, "card_kind": known.card_kind} | overview.document()))
    elif html:
        print(f"History: {html}")
    elif not overview.runs:
        print(f"{one_line(known.name)} has no history yet. Run it, or --import a timing file.")
    elif not overview.cases:
        others = [branch for branch in overview.branches if branch != overview.branch]
        fix = f" Try --branch: {quoted_list(others)}." if others else ""
        print(one_line(f"{known.name} has no results {known.scope}.{fix}"))
    elif case is None:
        _show_troubles(known, overview.cases, top)
        _show_slowest(f"{known.name} {known.scope}", overview.cases, top)
    else:
        _show_troubles(known, overview.cases, top)
        for own in overview.cases:
            _show_case(known, own)


def _write_page(known: SuiteHistory, overview: Overview, path: Path) -> None:
    title = one_line(f"{known.name} {known.scope}")
    names = {case.name for case in overview.cases}
    page = known.store.read(lambda table: history_page(table, names, known.viewpoint, title))
    if page is None:
        raise InputError(f"{one_line(known.name)} has no history yet, so there is no page.")
    try:
        write_atomically(path, page)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Name another file for --html.") from None


def _show_case(known: SuiteHistory, case: CaseHistory) -> None:
    past = case.past
    rows = [
        (
            *(_date(sample.at_epoch_s), _source_of(run), sample.outcome),
            *(*map(_time, sample.seconds), _memory(sample.memory_bytes)),
        )
        for run, sample in known.recent_runs(case.name)
    ]
    rows.append(("Estimate", "", "", *map(_time, _usual_s(past)), ""))
    rows.append(("timeout: auto", "", "", *(_time(past.timeout_s(s)) for s in STAGES), ""))
    header = ("When", "Tested", "Outcome", "Build", "Run", "Verify", "Memory")
    _print_table(f"{case.name} on {known.card_kind}", header, rows)
    for name, value in past.usual_metrics.items():
        print(one_line(f"{name} is usually {value:g}"))


def _show_suites() -> None:
    rows = [
        (suite.key, suite.card_kind, f"{suite.cases:,}", _date(suite.written_epoch_s))
        for suite in recorded_suites()
    ]
    if rows:
        _print_table("Recorded suites", ("Suite", "Kind of card", "Cases", "Last written"), rows)
    else:
        print("No run has been recorded yet.")


class _Lately(NamedTuple):
    runs: list[Run]
    courses: dict[str, Course]
    trends: list[tuple[str, Trend]]


def _lately(known: SuiteHistory, names: Collection[str]) -> _Lately:
    def read(table: StoredTable) -> _Lately:
        branch = BranchRuns(table, known.viewpoint)
        lately = _Lately([row.run for row in branch.rows], {}, [])
        for name, number, course in branch.cases():
            if name in names:
                lately.courses[name] = course
                lately.trends.extend((name, trend) for trend in branch.trends(number, course))
        return lately

    return known.store.read(read) or _Lately([], {}, [])


def _show_troubles(known: SuiteHistory, cases: Sequence[CaseHistory], top: int) -> None:
    runs, courses, trends = _lately(known, {case.name for case in cases})

    def since(run: int | None) -> str:
        return "-" if run is None else (runs[run].commit or "")[:12] or _date(runs[run].at_epoch_s)

    failing, flaky = [], []
    for name, past, counts in sorted(cases, key=lambda case: case.counts.failures):
        course = courses.get(name)
        figures = f"{counts.runs:,}", f"{counts.failures:,}", f"{past.flaky_rate or 0:.0%}"
        if course and course.now == "removed":
            continue
        if past.last_status == "FAIL":
            commits = _commit(past.failing_since), _commit(past.last_good)
            failing.append((name, *commits, *figures, course.now if course else "failing"))
        elif past.flaky_rate:
            began = since(course.flaky_since if course else None)
            flaky.append((-past.flaky_rate, name, began, *figures))
    counted_in = "Runs", "Failures", "Flaky rate"
    _print_some("Failing", ("Case", "Failing since", "Last good", *counted_in, "Now"), failing, top)
    by_rate = [row[1:] for row in sorted(flaky)]
    _print_some("Flaky", ("Case", "Flaky since", *counted_in), by_rate, top)
    changed = []
    for name, (metric, run, before, now) in sorted(trends, key=lambda own: -own[1].since):
        shown = duration if metric is None else figure
        changed.append((name, metric or "time", shown(before), shown(now), since(run)))
    _print_some("Slower or changed", ("Case", "What", "Before", "Now", "Since"), changed, top)


def _print_some(title: str, header: Sequence[str], rows: Sequence[Sequence[str]], top: int) -> None:
    if rows:
        some = f"{top:,} of " if top < len(rows) else ""
        _print_table(f"{title}: {some}{counted(len(rows), 'case')}", header, rows[:top])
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
