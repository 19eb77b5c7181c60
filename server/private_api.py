"""Every use of what Prefect does not make public, each with its reason.

These are why `pyproject.toml` holds Prefect to one minor version.
"""

import logging
import sqlite3
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any
from uuid import UUID, uuid4

import httpx
from prefect import Flow, State, Task
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.objects import FlowRun, TaskRun, TaskRunResult
from prefect.concurrency import _leases
from prefect.context import FlowRunContext
from prefect.events.worker import EventsWorker
from prefect.exceptions import Abort, ObjectNotFound
from prefect.flow_engine import FlowRunEngine
from prefect.logging.handlers import APILogWorker
from prefect.states import Pending
from prefect.task_engine import SyncTaskRunEngine
from prefect.utilities.annotations import quote

from npuflow.server.api import current_api, is_refusal

_TICK = timedelta(microseconds=1)

# Prefect would follow each failure's log with the state's repr and an empty traceback.
logging.getLogger("prefect.task_runs").addFilter(
    lambda record: not str(record.msg).startswith("Task run failed with state")
)
# The engine ends a cancelled flow's log with the last state that it knew.
logging.getLogger("prefect.flow_runs").addFilter(
    lambda record: not str(record.msg).startswith("Finished in state Running")
)


@dataclass(eq=False)
class TaskFacts:
    """They may change while the task runs."""

    task: str
    name: str
    key: str
    """Unique among the flow run's runs of that task."""
    started_at: datetime
    ended_at: datetime
    id: UUID = field(default_factory=uuid4)
    upstream: set[UUID] = field(default_factory=set)
    tags: set[str] = field(default_factory=set)


@dataclass(kw_only=True)
class _TaskEngine(SyncTaskRunEngine[..., Any]):
    facts: TaskFacts

    def set_state(self, state: State[Any], force: bool = False) -> State[Any]:
        facts, run = self.facts, self.task_run
        assert run
        if state.is_running():
            state.timestamp = facts.started_at
            run.start_time = facts.started_at  # type: ignore[assignment]
        elif state.is_final():
            state.timestamp = max(facts.ended_at, facts.started_at + _TICK)
        run.name = facts.name
        # Tags come only now, as the engine would ask the server for a limit on each of them.
        run.tags = sorted(list(facts.tags))  # noqa: C414  (`list` copies it in one step)
        run.task_inputs = {"wait_for": [TaskRunResult(id=each) for each in list(facts.upstream)]}
        return super().set_state(state, force)

    def log_finished_message(self) -> None:
        """A line for each of thousands of tasks would bury the failures."""


def run_task(task: Task[..., Any], facts: TaskFacts) -> None:
    """Call `task(stages=facts)` in a flow. A plain call would take its times from the clock."""
    context = FlowRunContext.get()
    assert context and context.flow_run
    task_run = TaskRun(
        id=facts.id,
        name=facts.name,
        flow_run_id=context.flow_run.id,
        task_key=f"npuflow.{task.name}",
        dynamic_key=facts.key,
        expected_start_time=facts.started_at,
        state=Pending(timestamp=facts.started_at - _TICK),
    )
    parameters = {"stages": quote(facts)}
    engine = _TaskEngine(task=task, parameters=parameters, task_run=task_run, facts=facts)
    with engine.start(), engine.run_context(), engine.transaction_context() as transaction:
        engine.call_task_fn(transaction)


def run_flow(flow: Flow[..., Any], flow_run: dict[str, Any], *, await_server: bool) -> None:
    """Call a flow in a run that we start and end ourselves, without waiting for Prefect's import.

    With `await_server`, the start waits out an outage. The engine itself gives up at once on a
    server that it has not reached yet, and after a minute on one that it has.
    """
    engine = FlowRunEngine(flow, {}, FlowRun.model_validate(flow_run))
    # These two mean that someone has deleted the flow run, or ended it.
    with suppress(ObjectNotFound, Abort), ExitStack() as stack:
        steps = [engine.initialize_run, engine.run_context]
        while steps:
            try:
                stack.enter_context(steps[0]())
                del steps[0]
            except Exception as error:
                if not (await_server and _is_outage(error)):
                    raise
                time.sleep(1)
        flow.fn()


def _is_outage(error: Exception) -> bool:
    """Prefect wraps the error of its first request, and lets later ones through."""
    causes = (error, error.__cause__)
    return any(isinstance(each, httpx.HTTPError) and not is_refusal(each) for each in causes)


def send_queued() -> None:
    """Send the events and logs now. Prefect's exit handlers would wait out an outage."""
    EventsWorker.drain_all()
    APILogWorker.drain_all()


class QuietState(State[Any]):
    """A final state whose flow returns even if it has failed. The engine raises for a plain one,
    which ends a deployed run's log with a traceback, and hands a calling flow no result."""

    def result(self, *_: Any, **__: Any) -> Any:
        return super().result(raise_on_failure=False, _sync=True)  # type: ignore[call-overload]


def ignore_suspension() -> None:
    """The UI's Pause asks a flow to exit at its next task, and to start anew on Resume."""
    context = FlowRunContext.get()
    assert context
    context.flow_run_suspension_request.raise_if_requested = lambda: None  # type: ignore[method-assign]


def outlive_deployment_lease() -> None:
    """A nightly loses its lease in a pause or an outage, for which the engine would end it."""
    _leases._handle_lease_renewal_failure = lambda *_, **__: None


def brief_client() -> SyncPrefectClient:
    """Prefect's typed client, whose calls are made as `Api` makes them.

    Prefect has no setting for one client's retries, and its own wait out an outage.
    """
    client = get_client(sync_client=True, httpx_settings={"trust_env": False})
    client._client = current_api()
    return client


async def migrate_database() -> None:
    """The server's own start would do it, but not under our lock."""
    from prefect.server.database import provide_database_interface

    await provide_database_interface().create_db()


def set_flow_run_times(database: Path, flow_run: str, began_s: float, ended_s: float) -> None:
    """The API stamps a flow run with the time of its recording, which may be days later."""
    began, ended, took = (
        f"{datetime.fromtimestamp(at_s, UTC):%Y-%m-%d %H:%M:%S.%f}"
        for at_s in (began_s, ended_s, ended_s - began_s)
    )
    times = {"id": flow_run, "began": began, "ended": ended, "took": took}
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        for statement in (
            "UPDATE flow_run_state SET timestamp = :began WHERE flow_run_id = :id "
            "AND timestamp = (SELECT start_time FROM flow_run WHERE id = :id)",
            "UPDATE flow_run_state SET timestamp = :ended "
            "WHERE id = (SELECT state_id FROM flow_run WHERE id = :id)",
            "UPDATE flow_run SET expected_start_time = :began, start_time = :began, "
            "end_time = :ended, state_timestamp = :ended, total_run_time = :took WHERE id = :id",
        ):
            connection.execute(statement, times)
