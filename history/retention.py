"""Bound the history's size: drop the oldest runs, and forget the cases that nobody runs."""

from collections import Counter

from npuflow.history.comparison import Comparison
from npuflow.history.runs import Run, Viewpoint
from npuflow.history.table import Table, any_marks

FORGET_AFTER_S = 180 * 86_400
MOST_RUNS = 400
MOST_RESULTS = 2_000_000
FEWEST_RUNS = 15


def prune(table: Table, now_s: float) -> None:
    """The nights have a quota of their own, so that no number of other runs can push them out."""
    rows, width = table.rows(), len(table.case_ids)
    quota = max(FEWEST_RUNS, min(MOST_RUNS, MOST_RESULTS // width))
    telling = [row for row in rows if row.run.kind != "bisect"]
    comparison = Comparison([row.run for row in telling], Viewpoint(is_full=True))
    quotas = {"nights": quota, "tries": FEWEST_RUNS, "others": quota}
    seen, surplus = Counter[str](), []
    for row in rows:
        group = _group(row.run, comparison.default_branch)
        seen[group] += 1
        if seen[group] > quotas[group]:
            surplus.append(row.key)
    if surplus:
        # However long a case has failed, its last passes stay, and so does its first failure.
        distinct = {column.marks for column in table.columns(telling)}
        needed = {telling[index].key for marks in distinct for index in comparison.needed(marks)}
        spared = [key for key in surplus if key in needed][:quota]
        dropped = set(surplus).difference(spared)
        table.remove(list(dropped))
        rows = [row for row in rows if row.key not in dropped]

    recent = [row for row in rows if row.written_epoch_s >= now_s - FORGET_AFTER_S]
    marks = any_marks(recent, width)
    if 0 in marks:
        table.case_ids = [
            n if mark else None for n, mark in zip(table.case_ids, marks, strict=True)
        ]
        del table.case_ids[max(len(row.marks) for row in rows) :]


def _group(run: Run, default_branch: str | None) -> str:
    if run.kind in ("repeat", "bisect"):
        return "tries"
    on_default = run.branch == default_branch or not run.commit
    return "nights" if on_default and run.kind == "full" and not run.dirty else "others"
