"""The flow behind the on-demand, nightly and pre-merge deployments."""

from typing import Annotated, Any

from prefect import State
from prefect.client.schemas.objects import StateType
from prefect.context import FlowRunContext
from pydantic import AfterValidator, Field

from npuflow.flows.journal_follower import final_state
from npuflow.flows.parameters import Parameters, deployed_flow
from npuflow.flows.run_control import RunnerStatus
from npuflow.flows.runner_process import run_in_child
from npuflow.runner.flow.messages import Order
from npuflow.runner.git.checkout import remove_checkout
from npuflow.server.api import current_api
from npuflow.server.private_api import QuietState
from npuflow.suites.quantities import parse_seconds


def _duration(text: str) -> str:
    parse_seconds(text)
    return text


class SuiteParameters(Parameters):
    bisect_for: Annotated[str, AfterValidator(_duration)] | None = Field(
        default=None,
        description="After the run, look for the commits that caused its new failures for at most "
        "this long, such as 30m.",
    )


@deployed_flow(SuiteParameters)
def suite_run(parameters: SuiteParameters) -> State[Any]:
    """Build, run and verify a suite."""
    if (skipped := skipped_if_covered()) is not None:
        return skipped
    status = run_deployed(parameters)
    record = status.record() if parameters.bisect_for and status.end and status.end.failed else None
    if parameters.bisect_for and record and not record.stop:
        from npuflow.flows.bisect_step import post_bisection

        suite, limit = parameters.suite.expanduser().absolute(), parameters.bisect_for
        post_bisection(suite, record, parameters.options, parse_seconds(limit))
    return final_state(status)


def run_deployed(parameters: Parameters) -> RunnerStatus:
    suite = parameters.suite.expanduser().absolute()
    with parameters.results_folder() as folder:
        options = parameters.options.model_copy(update={"results": folder})
        with run_in_child(Order(suite, options, parameters.ref), parameters.announced) as status:
            # The command that repeats a failure, a flaky one too, points into the worktree.
            if status.end and status.end.is_clean:
                remove_checkout(folder)
            return status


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
