"""`npuflow deploy`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from npuflow.cli.options import SuitePath, notify
from npuflow.deployments.options import DeployedOptions, DeployOptions
from npuflow.deployments.prefect_import import import_prefect
from npuflow.runner.options import RunOptions

if TYPE_CHECKING:
    from prefect.client.schemas.responses import DeploymentResponse

    from npuflow.deployments.standard import DeploymentSet

DeployFlags = Annotated[DeployOptions | None, Parameter(name="*")]
DeployedFlags: Any = Annotated[DeployedOptions | None, Parameter(name="*")]


def deploy(
    suite: SuitePath = Path(), /, *, deploying: DeployFlags = None, options: DeployedFlags = None
) -> None:
    """Register the suite's deployments on the Prefect server at PREFECT_API_URL.

    It can be repeated. `run`'s options become the deployments' defaults.
    """
    # Prefect takes seconds to import, which --help and a mistyped flag need not wait for.
    import_prefect(notify)
    from npuflow.deployments.registration import connected
    from npuflow.deployments.standard import standard_deployments

    standard = standard_deployments(
        suite, RunOptions(**dict(options or {})), deploying or DeployOptions(), notify
    )
    with connected() as client:
        registered = standard.register(client)
        workers = client.read_workers_for_work_pool(standard.pool)
    first = [f"prefect worker start --pool {standard.pool}  # keep it running"]
    if any(worker.status == "ONLINE" for worker in workers):
        first = []
    print(guide(standard, registered["nightly"], first))


def guide(standard: "DeploymentSet", night: "DeploymentResponse", first: list[str]) -> str:
    """What was registered, and the commands to try, after those in `first`."""
    on_demand, nightly, pre_merge = standard.deployments.values()
    commands = [
        *first,
        f"prefect deployment run {on_demand.full_name} --watch",
        f"prefect deployment run {on_demand.full_name} --watch -p filter=NAME",
        f"prefect deployment run {pre_merge.full_name} --watch -p ref=BRANCH",
    ]
    return "\n".join(
        [
            f"Registered {on_demand.suite.path}.",
            f"{nightly.full_name} {when_it_runs(night)}.",
            "",
            "To try it:",
            *(f"  {command}" for command in commands),
        ]
    )


def when_it_runs(nightly: "DeploymentResponse") -> str:
    """As the server has it now, with any change that was made in the UI."""
    from prefect.client.schemas.schedules import CronSchedule

    times = [
        f'at "{each.schedule.cron}" in {each.schedule.timezone or "UTC"}'
        if isinstance(each.schedule, CronSchedule)
        else "on a schedule that was set in the UI"
        for each in nightly.schedules
        if each.active
    ]
    if nightly.paused or not times:
        why = "is paused" if nightly.schedules else "has no schedule"
        return f"{why}, so it will not run. Turn it on in Prefect's UI"
    return (
        f"tests {nightly.parameters.get('ref') or 'the folder as it stands'} {' and '.join(times)}"
    )
