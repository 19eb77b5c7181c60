"""`npuflow list`"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from npuflow.cli.options import PlanFlags, SuitePath, notify
from npuflow.reports.scope import budget_text, covered_by_plan
from npuflow.runner.options import PlanOptions
from npuflow.runner.planning.budget import within_budget
from npuflow.runner.planning.plan import known_timings
from npuflow.runner.selection.listing import listed_only
from npuflow.runner.setup import fitted, set_up
from npuflow.scheduling.workload import Estimate
from npuflow.suites.blocking import with_skips_spread
from npuflow.suites.case import ALL_CARDS, Case
from npuflow.suites.collector import collector_paused
from npuflow.suites.text import counted, duration, for_terminal, one_line

_NAME_COLUMNS = 70


def list_cases(
    suite: SuitePath = Path(),
    /,
    *,
    options: PlanFlags = None,
    as_json: Annotated[bool, Parameter(name="--json", help="Print a JSON list.")] = False,
) -> None:
    """Show the cases that a selection holds, with their tags, cards and expected time."""
    _show(suite, options or PlanOptions(), as_json)


@collector_paused()
def _show(suite: Path, options: PlanOptions, as_json: bool) -> None:
    setup = listed_only(set_up(suite, options, notify, count_only=True), options, notify)
    history, past, timings = known_timings(setup, options, notify)
    if options.budget:
        choice = within_budget(fitted(setup, options), options, history, past, timings, notify)
        setup = replace(setup, cases=choice.cases)
        notify(budget_text(choice.budget, covered_by_plan(choice.cases)))
    rows = [_row(case, timings.get(case.id)) for case in with_skips_spread(setup.cases)]
    print(json.dumps(rows) if as_json else for_terminal("\n".join(_lines(rows))))


def _row(case: Case, estimate: Estimate | None) -> dict[str, Any]:
    has_stage = (bool(case.build), bool(case.run), bool(case.verify))
    return {
        "name": case.name,
        "id": case.id,
        "tags": case.tags,
        "cards": "all" if case.cards == ALL_CARDS else case.cards,
        "expected_s": sum(estimate.of_stages(has_stage)) if estimate else None,
        "skip": case.skip,
        "chosen_because": case.chosen_because or None,
    }


def _lines(rows: Sequence[dict[str, Any]]) -> Iterator[str]:
    """Plain columns, since a table that measures its cells takes minutes over 50,000 cases."""
    width = min(max((len(row["id"]) for row in rows), default=0), _NAME_COLUMNS)
    yield f"{'Case':{width}}  Cards  Expected  Tags"
    for row in rows:
        time = "?" if row["expected_s"] is None else duration(row["expected_s"])
        remark = f"skipped: {row['skip']}" if row["skip"] else row["chosen_because"]
        rest = one_line(" ".join([*row["tags"], f"({remark})" if remark else ""]))
        yield f"{one_line(row['id']):{width}}  {row['cards']!s:>5.5}  {time:>8}  {rest}".rstrip()
    known = [row["expected_s"] for row in rows if row["expected_s"] and not row["skip"]]
    unknown = sum(row["expected_s"] is None and not row["skip"] for row in rows)
    total = counted(len(rows), "case")
    if known:
        total += f", with {duration(sum(known))} of work"
    yield f"{total} and {unknown:,} not yet timed" if known and unknown else total
