"""The flow behind the on-demand, nightly and pre-merge deployments."""

import time
from typing import Annotated, Any

from prefect import State, flow
from prefect.client.schemas.objects import StateType
from prefect.context import FlowRunContext
from prefect.runtime import deployment, flow_run
from pydantic import AfterValidator, Field

from npuflow.flows.journal_follower import Followed
from npuflow.flows.parameters import Parameters, flat_parameters
from npuflow.flows.run_control import FLOW_NAME
from npuflow.flows.runner_process import run_in_child
from npuflow.runner.flow.messages import Order
from npuflow.runner.git.checkout import remove_checkout
from npuflow.server.api import current_api
from npuflow.server.private_api import QuietState, is_random_name
from npuflow.suites.quantities import parse_seconds
from npuflow.suites.text import one_line


def _duration(text: str) -> str:
    parse_seconds(text)
    return text


class SuiteParameters(Parameters):
    bisect_for: Annotated[str, AfterValidator(_duration)] | None = Field(
        default=None,
        description="After the run, look for the commits that caused its new failures for at most "
        "this long, such as 30m.",
    )


def run_name() -> str:
    """In place of Prefect's random animal: what, at which ref, and when. A typed name stays."""
    if flow_run.name and not is_random_name(flow_run.name):
        return str(flow_run.name)
    ref = flow_run.parameters.get("ref")
    at = f" @{one_line(str(ref), 60)}" if ref else ""
    return f"{deployment.name or FLOW_NAME}{at} {time.strftime('%Y-%m-%d %H:%M:%S')}"


@flow(name=FLOW_NAME, flow_run_name=run_name, validate_parameters=False)
@flat_parameters(SuiteParameters)
def suite_run(parameters: SuiteParameters) -> State[Any]:
    """Build, run and verify a suite."""
    if (skipped := skipped_if_covered()) is not None:
        return skipped
    state, _, record = run_deployed(parameters)
    if parameters.bisect_for and record and record.failures and not record.stop:
        from npuflow.flows.bisect_step import post_bisection

        suite, limit = parameters.suite.expanduser().absolute(), parameters.bisect_for
        post_bisection(suite, record, parameters.options, parse_seconds(limit))
    return state


def run_deployed(parameters: Parameters) -> Followed:
    suite = parameters.suite.expanduser().absolute()
    with parameters.results_folder() as folder:
        options = parameters.options.model_copy(update={"results": folder})
        followed = run_in_child(Order(suite, options, parameters.ref), parameters.announced)
        # The command that repeats a failure, a flaky one too, points into the worktree.
        cases = followed.record.cases.values() if followed.record else ()
        if followed.exit_code == 0 and not any(case.own_failures for case in cases):
            remove_checkout(folder)
        return followed


def skipped_if_covered() -> State[Any] | None:
    if covering := _covering_run():
        message = f"It was missed, and {covering} has started since it was due."
        return QuietState(type=StateType.CANCELLED, name="Skipped", message=message)
    return None


def _covering_run() -> str | None:
    """The name of a scheduled run that has already done this scheduled run's job, if any.

    The deployment's concurrency limit cancels the missed nights that a worker submits together.
    This catches those that it submits one after another.
    """
    context = FlowRunContext.get()
    assert context and context.flow_run
    ours = context.flow_run
    if not ours.auto_scheduled or not ours.expected_start_time:
        return None
    query = {
        "id": {"not_any_": [str(ours.id)]},
        "deployment_id": {"any_": [str(ours.deployment_id)]},
        "start_time": {"after_": ours.expected_start_time.isoformat()},
        "state": {"type": {"any_": ["RUNNING", "COMPLETED", "FAILED"]}},
    }
    with current_api() as api:
        later = api.post("/flow_runs/filter", json={"flow_runs": query})
    return next((run["name"] for run in later.json() if run["auto_scheduled"]), None)
