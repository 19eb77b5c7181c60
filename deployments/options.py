"""The options of `up` and `deploy` and of a fleet's commands. Nothing here imports Prefect."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, create_model

from npuflow.flows.fleet.options import OF_THE_FLEET
from npuflow.runner.options import RunOptions
from npuflow.runner.results.retention import DEFAULT_KEEP
from npuflow.suites.options import OUTPUT, Role

DEFAULT_POOL = "npuflow"

_OF_A_HOST = (
    *("device", "cards", "npu_slots", "jobs", "cpu_run_slots", "memory", "arch", "make_jobs"),
    *("schedule", "schedule_file", "schedule_frontload_count", "batch", "results"),
)


def _run_options(name: str, names: Iterable[str]) -> type[BaseModel]:
    fields, local = RunOptions.model_fields, RunOptions.with_role(Role.LOCAL)
    chosen: dict[str, Any] = {n: (fields[n].annotation, fields[n]) for n in names if n not in local}
    where = "Where each run gets a folder. By default results/ in NPUFLOW_HOME."
    chosen["results"] = (Annotated[Path | None, OUTPUT], Field(default=None, description=where))
    return create_model(name, __config__=RunOptions.model_config, **chosen)


DeployedOptions = _run_options("DeployedOptions", RunOptions.model_fields)
HostOptions = _run_options("HostOptions", _OF_A_HOST)
FleetOptions = _run_options("FleetOptions", OF_THE_FLEET)


class DeployOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str | None = Field(
        default=None, description="For a second suite: `ops` gives npuflow/ops-nightly and so on."
    )
    ref: str | None = Field(
        default=None,
        description="The git ref that runs fetch and test unless told another, such as "
        "origin/main. With none, they test the folder as it stands.",
    )
    cron: str | None = Field(
        default=None, description="When the nightly runs. By default the suite's, or 0 2 * * *."
    )
    timezone: str | None = Field(
        default=None, description="The cron's zone. By default the suite's, or this host's."
    )
    keep: int = Field(
        default=DEFAULT_KEEP, ge=1, description="How many results folders each deployment keeps."
    )
    pool: str = Field(default=DEFAULT_POOL, description="The work pool of this host's worker.")
