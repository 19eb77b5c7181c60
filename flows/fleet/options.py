"""Who decides what in a fleet: each host says how it runs cases, and the fleet which ones."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

from npuflow.runner.options import RunOptions
from npuflow.scheduling.workload import Pools
from npuflow.suites.options import Role
from npuflow.suites.quantities import parse_seconds

BEAT_S = 2.0

PASSED_ON = RunOptions.with_role(Role.PASSED_ON)
OF_THE_FLEET = (*PASSED_ON, "schedule_report", "results")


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


class HostOffer(BaseModel, frozen=True):
    """What a host's shard deployment says of it."""

    version: int = Field(default=1, le=1)
    name: str
    pools: Pools
    card_kind: str
    arch: str | None = None


def fleet_tag(name: str | None) -> str:
    """The tag by which a fleet finds its hosts' deployments."""
    return f"shard of {name}-fleet" if name else "shard of fleet"
