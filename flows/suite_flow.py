"""`run_suite`, the flow that users call from their own."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from prefect import State, flow

from npuflow.flows.journal_follower import final_state
from npuflow.flows.parameters import read_options
from npuflow.flows.run_names import FLOW_NAME
from npuflow.flows.runner_process import refused, run_in_child
from npuflow.runner.flow.messages import Order
from npuflow.runner.options import RunOptions
from npuflow.suites.errors import InputError


@dataclass(frozen=True)
class SuiteResult:
    exit_code: int
    """That of `npuflow run`."""
    passed: list[str]
    failed: list[str]
    skipped: list[str]
    results_dir: Path | None
    """None if the run never began."""
    message: str


class SuiteFailed(Exception):
    def __init__(self, result: SuiteResult) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return self.result.message


@flow(name=FLOW_NAME, validate_parameters=False)
def run_suite(
    suite: str | Path = ".", *, raise_on_failure: bool = True, **options: Any
) -> SuiteResult:
    """Build, run and verify a suite. The flow run fails unless the suite passes.

    Args:
        suite: The suite file, its folder or a presmoke tree.
        raise_on_failure: Whether a suite that does not pass raises `SuiteFailed`, or returns.
        options: Those of `npuflow run`, such as `device="host"` or `filter=["softmax"]`.
    """
    path = Path(suite).expanduser().absolute()
    record = None
    try:
        chosen = read_options(RunOptions, options, list(RunOptions.model_fields))
        with run_in_child(Order(path, chosen, ref=None)) as status:
            record = status.record()
    except InputError as error:
        status = refused(path, error)
    assert status.end
    state, exit_code = final_state(status), status.end.exit_code

    def named(status: str) -> list[str]:
        cases = record.cases.items() if record else ()
        return [name for name, case in cases if case.status == status]

    folder, message = record.folder if record else None, state.message or ""
    result = SuiteResult(exit_code, named("PASS"), named("FAIL"), named("SKIP"), folder, message)
    state.data = result
    if exit_code and raise_on_failure:
        state = State(type=state.type, message=message, data=SuiteFailed(result))
    return cast(SuiteResult, state)  # Prefect hands the caller a returned state's data
