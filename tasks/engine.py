"""Run a stage's task in Prefect's own engine, with the times at which its command really ran."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from prefect import State
from prefect.client.schemas.objects import TaskRun, TaskRunResult
from prefect.context import FlowRunContext
from prefect.states import Pending
from prefect.task_engine import SyncTaskRunEngine
from prefect.utilities.annotations import quote

from npuflow.tasks.stages import TASKS, Work

_TICK = timedelta(microseconds=1)


@dataclass(kw_only=True)
class _Engine(SyncTaskRunEngine[..., Any]):
    work: Work

    def set_state(self, state: State[Any], force: bool = False) -> State[Any]:
        work, run = self.work, self.task_run
        assert run
        if state.is_running():
            state.timestamp = work.started_at
            run.start_time = work.started_at  # type: ignore[assignment]
        elif state.is_final():
            state.timestamp = max(work.ended_at, work.started_at + _TICK)
        # Tags come only now, as the engine would ask the server for a limit on each of them.
        run.tags = sorted(work.tags.copy())
        run.task_inputs = {"wait_for": [TaskRunResult(id=other) for other in work.upstream.copy()]}
        return super().set_state(state, force)

    def log_finished_message(self) -> None:
        """A line for each of thousands of tasks would bury the failures."""


def run_task(work: Work) -> None:
    """Blocks until the work is over. Call it in a flow's context."""
    context = FlowRunContext.get()
    assert context and context.flow_run
    task_run = TaskRun(
        id=work.id,
        name=work.name,
        flow_run_id=context.flow_run.id,
        task_key=f"npuflow.{work.kind}",
        dynamic_key=work.key,
        expected_start_time=work.started_at,
        state=Pending(timestamp=work.started_at - _TICK),
    )
    engine = _Engine(
        task=TASKS[work.kind], parameters={"work": quote(work)}, task_run=task_run, work=work
    )
    try:
        with engine.start(), engine.run_context(), engine.transaction_context() as transaction:
            engine.call_task_fn(transaction)
    finally:
        work.running.set()
