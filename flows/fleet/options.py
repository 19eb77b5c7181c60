"""Who decides what in a fleet: each host says how it runs cases, and the fleet which ones."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, create_model

from npuflow.runner.options import RunOptions
from npuflow.scheduling.workload import Pools
from npuflow.suites.options import Role
from npuflow.suites.quantities import parse_seconds

BEAT_S = 2.0

OF_A_HOST = (
    *("device", "cards", "npu_slots", "jobs", "cpu_run_slots", "memory", "arch", "make_jobs"),
    *("schedule", "schedule_file", "schedule_frontload_count", "batch", "results"),
)
PASSED_ON = RunOptions.with_role(Role.PASSED_ON)
OF_THE_FLEET = (*PASSED_ON, "schedule_report", "results")


def _subset(name: str, names: Iterable[str]) -> type[BaseModel]:
    fields = RunOptions.model_fields
    chosen: dict[str, Any] = {field: (fields[field].annotation, fields[field]) for field in names}
    where = "Where each run gets a folder. By default results/ in NPUFLOW_HOME."
    chosen["results"] = (Path | None, Field(default=None, description=where))
    return create_model(name, __config__=RunOptions.model_config, **chosen)


HostOptions = _subset("HostOptions", OF_A_HOST)
FleetOptions = _subset("FleetOptions", OF_THE_FLEET)


def _long_enough(text: str) -> str:
    if parse_seconds(text) < 3 * BEAT_S:
        raise ValueError(f"give at least {3 * BEAT_S:g} seconds")
    return text


Wait = Annotated[str, AfterValidator(_long_enough)]


class Timeouts(BaseModel, frozen=True, coerce_numbers_to_str=True):
    pickup_timeout: Wait = Field(
        default="5m", description="A shard that no worker has started by then goes to another host."
    )
    silence_timeout: Wait = Field(
        default="2m", description="So does one that gives no sign of life for this long."
    )


class Host(BaseModel, frozen=True):
    """What a host's shard deployment says of it."""

    version: int = Field(default=1, le=1)
    name: str
    pools: Pools
    card_kind: str
    arch: str | None = None


def fleet_tag(name: str | None) -> str:
    """The tag by which a fleet finds its hosts' deployments."""
    return f"shard of {name}-fleet" if name else "shard of fleet"
