"""`npuflow deploy`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from npuflow.cli.options import RunFlags, SuitePath, notify
from npuflow.deployments.options import DeployOptions
from npuflow.runner.options import RunOptions

if TYPE_CHECKING:
    from npuflow.deployments.standard import Standard

DeployFlags = Annotated[DeployOptions | None, Parameter(name="*")]


def deploy(
    suite: SuitePath = Path(), /, *, deploying: DeployFlags = None, options: RunFlags = None
) -> None:
    """Register the suite's deployments on the Prefect server at PREFECT_API_URL.

    It can be repeated. `run`'s options become the deployments' defaults.
    """
    # Prefect takes seconds to import, which --help and a mistyped flag need not wait for.
    from npuflow.deployments.registration import connected
    from npuflow.deployments.standard import standard_deployments

    standard = standard_deployments(
        suite, options or RunOptions(), deploying or DeployOptions(), notify
    )
    with connected() as client:
        standard.register(client)
        has_worker = any(
            worker["status"] == "ONLINE"
            for worker in client.request(
                "POST",
                "/work_pools/{work_pool_name}/workers/filter",
                path_params={"work_pool_name": standard.pool},
            ).json()
        )
    first = (
        [] if has_worker else [f"prefect worker start --pool {standard.pool}  # keep it running"]
    )
    print(guide(standard, first))


def guide(standard: "Standard", first: list[str]) -> str:
    """What was registered, and the commands to try, after those in `first`."""
    on_demand, nightly, pre_merge = standard.deployments.values()
    assert nightly.schedule
    commands = [
        *first,
        f"prefect deployment run {on_demand.full_name} --watch",
        f"prefect deployment run {on_demand.full_name} --watch -p filter=NAME",
        f"prefect deployment run {pre_merge.full_name} --watch -p ref=BRANCH",
    ]
    tested = nightly.parameters.get("ref") or "the folder as it stands"
    return "\n".join(
        [
            f"Registered {on_demand.suite.path}.",
            f'{nightly.full_name} tests {tested} at "{nightly.schedule.cron}" '
            f"in {nightly.schedule.timezone}.",
            "",
            "To try it:",
            *(f"  {command}" for command in commands),
        ]
    )
