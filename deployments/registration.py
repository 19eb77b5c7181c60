"""Register a work pool and a deployment on the configured Prefect server.

Each function can be repeated, and may raise `httpx.HTTPError`.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import version
from typing import Any

import httpx
from prefect import Flow
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound
from prefect.settings import PREFECT_API_URL
from prefect.workers.process import ProcessWorker

from npuflow.deployments.user_edits import with_edits_kept
from npuflow.history.suite_identity import suite_key
from npuflow.server.api import api_problem
from npuflow.server.private_api import brief_client
from npuflow.suites.errors import InputError, MachineError
from npuflow.suites.frozen import frozen
from npuflow.suites.suite import Suite

_OWNER_LABEL = "npuflow.suite"


@frozen(kw_only=True)
class Deployment:
    flow: Flow[..., Any]
    name: str
    suite: Suite
    """Its owner."""
    pool: str
    parameters: Mapping[str, Any]
    """The defaults, as JSON."""
    description: str
    tags: Sequence[str] = ()
    schedule: CronSchedule | None = None
    alone: bool = False
    """Whether a run is cancelled if it comes due while another is going."""

    @property
    def full_name(self) -> str:
        return f"{self.flow.name}/{self.name}"


@contextmanager
def connected() -> Iterator[SyncPrefectClient]:
    """A client of the configured server, whose failures in the block become our errors."""
    if not PREFECT_API_URL.value():
        raise InputError(
            "No Prefect server is configured. Set PREFECT_API_URL, or start one with `npuflow up`."
        )
    if problem := api_problem():
        raise MachineError(f"Prefect at {problem}.")
    try:
        with brief_client() as client:
            yield client
    except httpx.HTTPError as error:
        raise MachineError(f"The Prefect server failed a request: {error}") from None


def create_pool(client: SyncPrefectClient, name: str) -> None:
    """We bring the job template, which `prefect work-pool create` has fetched from GitHub."""
    pool = WorkPoolCreate(
        name=name,
        type=ProcessWorker.type,
        base_job_template=ProcessWorker.get_default_base_job_template(),
        description="Runs npuflow's suites on the host that has their cards.",
    )
    try:
        kind = client.read_work_pool(name).type
    except ObjectNotFound:
        kind = pool.type
        with suppress(ObjectAlreadyExists):
            client.create_work_pool(pool)
    if kind != pool.type:
        raise InputError(
            f'The work pool "{name}" is of type {kind}, not process. Name another with --pool.'
        )


def check_ownership(client: SyncPrefectClient, deployment: Deployment) -> DeploymentResponse | None:
    """Return what it would replace, unless that is another suite's, which is refused."""
    try:
        existing = client.read_deployment_by_name(deployment.full_name)
    except ObjectNotFound:
        return None
    suite, path = deployment.suite, existing.parameters.get("suite")
    same_key = (existing.labels or {}).get(_OWNER_LABEL) == suite_key(suite.name, suite.path)
    if same_key or path in (str(suite.path), str(suite.folder)):
        return existing
    raise InputError(
        f"{deployment.full_name} belongs to another suite{f', {path}' if path else ''}. "
        "Give this one a name of its own: --name ops makes npuflow/ops-nightly and so on."
    )


def register_deployment(client: SyncPrefectClient, deployment: Deployment) -> DeploymentResponse:
    """Create it or bring it up to date. What users have changed, such as a pause, stays."""
    existing = check_ownership(client, deployment)
    schedule = deployment.schedule and deployment.schedule.model_dump(mode="json")
    editable = {
        "description": deployment.description,
        "parameters": dict(deployment.parameters),
        "tags": list(deployment.tags),
        "schedule": schedule,
    }
    fields = with_edits_kept(editable, existing.model_dump(mode="json") if existing else None)
    fields |= {
        "flow_id": str(client.create_flow_from_name(deployment.flow.name)),
        "name": deployment.name,
        "version": version("npuflow"),
        # The worker imports the flow from its own installation.
        "entrypoint": f"{deployment.flow.fn.__module__}.{deployment.flow.fn.__name__}",
        "pull_steps": [],
        "work_pool_name": deployment.pool,
        "parameter_openapi_schema": deployment.flow.parameters.model_dump_for_openapi(),
        # The flow checks them. The server would refuse `-p filter=softmax` and `-p cards=0`.
        "enforce_parameter_schema": False,
    }
    fields["labels"][_OWNER_LABEL] = suite_key(deployment.suite.name, deployment.suite.path)
    if deployment.alone:
        fields["concurrency_limit"] = 1
        fields["concurrency_options"] = {"collision_strategy": "CANCEL_NEW"}
    if existing:
        limit, options = existing.global_concurrency_limit, existing.concurrency_options
        fields |= {
            "paused": existing.paused,
            "job_variables": existing.job_variables,
            "concurrency_limit": limit and limit.limit,
            "concurrency_options": options and options.model_dump(mode="json"),
        }
        if existing.work_pool_name == deployment.pool:
            fields["work_queue_name"] = existing.work_queue_name
    registered = client.request("POST", "/deployments/", json=fields).json()
    return client.read_deployment(registered["id"])
