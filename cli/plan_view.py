"""A plan for people to read."""

import sys
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from npuflow.cli.plan_document import Document
from npuflow.suites.text import counted, duration, listed, one_line

_RESOURCES = {
    "cards": "the cards",
    "build": "the build workers",
    "verify": "the verify workers",
    "cpu": "the CPU run slots",
    "group": "a group on its one card",
    "lock": "the runs that share a lock",
    "sequence": "the longest file, whose tests run in turn",
    "chain": "the longest chain",
}
_NAMES_SHOWN = 5


def print_plan(plan: Document) -> None:
    # In a pipe each row stays on one line, for grep.
    console = Console(width=None if sys.stdout.isatty() else 1000, highlight=False)
    console.print(Text(_title(plan), style="bold"))
    columns = Column(style="dim", no_wrap=True), Column(overflow="fold")
    facts = Table(*columns, box=None, pad_edge=False, show_header=False)
    for label, text in _facts(plan):
        facts.add_row(label, Text(text))
    console.print(facts)
    if not plan["makespan_s"]:
        if "compare" in plan or "what_if" in plan:
            console.print("\nThere is nothing to compare until some stage times are known.")
        return
    if "compare" in plan:
        header = ("Strategy", "Makespan", "Over bound", "Card idle", "Violation")
        console.print("", _table(header, [_strategy_row(row) for row in plan["compare"]]))
        console.print(
            "Violation is presmoke's measure of an order. In a run, a case waits for its needs.",
            style="dim",
        )
    if "what_if" in plan:
        rows = [_what_if_row(row, plan) for row in plan["what_if"]]
        console.print("", _table(("With", "Makespan", "Saves", "Bound set by"), rows))
        console.print("If each stage lasts as long as it does now.", style="dim")


def _title(plan: Document) -> str:
    skipped = f" ({len(plan['skipped']):,} more skipped)" if plan["skipped"] else ""
    slots = f" of {plan['npu_slots']} slots" if plan["npu_slots"] > 1 else ""
    return (
        f"{one_line(plan['suite'])}: {counted(len(plan['order']), 'case')}{skipped}, "
        f"{counted(plan['cards'], 'card')}{slots}, {counted(plan['jobs'], 'job')}, "
        f"schedule {plan['strategy']}"
    )


def _facts(plan: Document) -> Iterator[tuple[str, str]]:
    if makespan_s := plan["makespan_s"]:
        yield "Predicted end", f"{duration(makespan_s)}, {_over_bound(plan)} over the bound"
        chain = f": {listed(plan['bound_chain'], _NAMES_SHOWN)}" if plan["bound_chain"] else ""
        resource = _RESOURCES[plan["bound_resource"]]
        yield "Lower bound", f"{duration(plan['lower_bound_s'])}, set by {resource}{chain}"
        if slots := plan["cards"] * plan["npu_slots"]:
            yield "Card use", f"{1 - plan['card_idle_s'] / (slots * makespan_s):.1%}"
        if guessed := len(plan["order"]) - plan["timed_cases"]:
            yield "Timings", f"guessed for {counted(guessed, 'case')} with none"
    else:
        yield "Predicted end", "unknown, with no timings. Run once, or pass --schedule-report."
    if "budget" in plan:
        yield "Budget", plan["budget"]
    if gain := plan.get("split_files_saves"):
        basis = f"{duration(gain * makespan_s)}" if makespan_s else "if all tests are equally long"
        yield "Advice", f"--split-files would save {gain:.0%} ({basis})"
    yield "Prefect tasks", _tasks(plan)
    yield "First builds", listed(plan["order"], _NAMES_SHOWN)


def _tasks(plan: Document) -> str:
    text = f"{plan['tasks']:,}"
    if plan["makespan_s"]:
        text += f", expected to add {duration(plan['overhead_s'])}"
    if plan["tasks_saved"]:
        modes = ", ".join(f"{mode} {n:,}" for mode, n in plan["tasks_saved_by_mode"].items())
        text += f"; batching saves {plan['tasks_saved']:,} ({modes})"
    return text


def _strategy_row(row: Document) -> Sequence[str]:
    idle, violation = duration(row["card_idle_s"]), duration(row["violation_s"])
    return row["strategy"], duration(row["makespan_s"]), _over_bound(row), idle, violation


def _what_if_row(row: Document, plan: Document) -> Sequence[str]:
    more = {"more card": row["cards"] - plan["cards"], "more job": row["jobs"] - plan["jobs"]}
    saved_s = plan["makespan_s"] - row["makespan_s"]
    share = saved_s / plan["makespan_s"]
    return (
        " and ".join(counted(number, noun) for noun, number in more.items() if number),
        duration(row["makespan_s"]),
        f"{duration(saved_s)} ({share:.0%})" if share > 0.005 else "nothing",
        _RESOURCES[row["bound_resource"]],
    )


def _over_bound(row: Document) -> str:
    return f"{max(0, row['makespan_s'] / (row['lower_bound_s'] or row['makespan_s']) - 1):.1%}"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    first, *others = header
    table = Table(
        first, *(Column(name, justify="right") for name in others), box=None, pad_edge=False
    )
    for row in rows:
        table.add_row(*row)
    return table
