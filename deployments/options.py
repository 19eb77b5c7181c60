"""The options of `up` and `deploy` that `run` does not have. Nothing here imports Prefect."""

from pydantic import BaseModel, ConfigDict, Field

from npuflow.runner.results.retention import DEFAULT_KEEP

DEFAULT_POOL = "npuflow"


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
