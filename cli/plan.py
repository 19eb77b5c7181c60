"""`npuflow plan`"""

import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from npuflow.cli.options import PlanFlags, SuitePath, notify
from npuflow.cli.plan_document import json_pieces, plan_document
from npuflow.cli.plan_view import print_plan
from npuflow.runner.options import PlanOptions
from npuflow.runner.planning.plan import plan_cases
from npuflow.runner.selection.listing import listed_only
from npuflow.runner.setup import fitted, set_up
from npuflow.scheduling.analysis.forecast import Alternatives, Forecast
from npuflow.suites.collector import collector_paused
from npuflow.suites.suite import Suite


def plan(
    suite: SuitePath = Path(),
    /,
    *,
    options: PlanFlags = None,
    compare: Annotated[bool, Parameter(help="Set all strategies side by side.")] = False,
    what_if: Annotated[bool, Parameter(help="Show what more cards or jobs would buy.")] = False,
    as_json: Annotated[
        bool, Parameter(name="--json", help="Print one JSON object, with the order and timeline.")
    ] = False,
) -> None:
    """Predict a run without touching a card.

    Shows when the run would end, the lower bound, and the resource that sets it.
    """
    show_plan(suite, options or PlanOptions(), compare=compare, what_if=what_if, as_json=as_json)


@collector_paused()
def show_plan(
    suite: Path | Suite,
    options: PlanOptions,
    *,
    compare: bool = False,
    what_if: bool = False,
    as_json: bool = False,
) -> None:
    setup = listed_only(set_up(suite, options, notify, count_only=True), options, notify)
    setup = fitted(setup, options)
    planned = plan_cases(setup, options, notify)
    chosen = Forecast.of(options.schedule, planned.workload, setup.pools, planned.plan)
    others = Alternatives(
        chosen, planned.workload, planned.timings, planned.listed, options.schedule_frontload_count
    )
    document = plan_document(setup, planned, others, compare=compare, what_if=what_if)
    if as_json:
        sys.stdout.writelines(json_pieces(document, planned, chosen))
    else:
        print_plan(document)
