"""Bound the history's size: drop the oldest runs, and forget the cases that nobody runs."""

import math
from collections import Counter
from collections.abc import Sequence

from npuflow.history.comparison import Comparison
from npuflow.history.runs import Run, Viewpoint
from npuflow.history.table import LAST_RUN, LEFT_OUT, Row, Table, any_marks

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

    _forget_cases(table, rows, now_s - FORGET_AFTER_S)


def _forget_cases(table: Table, rows: Sequence[Row], before_s: float) -> None:
    """Partial runs may take months to cover a suite. So a case outlasts its runs, unless a later
    full run shows that it has left the suite."""
    width = len(table.case_ids)
    marks = any_marks([row for row in rows if row.written_epoch_s >= before_s], width)
    if 0 not in marks:
        return
    runs = (row.run for row in rows)
    full = (int(run.at_epoch_s) for run in runs if run.kind == "full" and not run.unfinished)
    since_s = max(before_s, next(full, 0)) if width <= MOST_RESULTS else math.inf
    ids, seen = table.case_ids, list(map(max, table.facts(LAST_RUN), table.facts(LEFT_OUT)))
    if gone := [n for n in range(width) if not marks[n] and ids[n] and seen[n] < since_s]:
        table.forget(gone)
    longest = max(len(row.marks) for row in rows)
    while len(ids) > longest and ids[-1] is None:
        ids.pop()


def _group(run: Run, default_branch: str | None) -> str:
    if run.kind in ("repeat", "bisect"):
        return "tries"
    on_default = run.branch == default_branch or not run.commit
    return "nights" if on_default and run.kind == "full" and not run.dirty else "others"
