"""`npuflow fleet`"""

import shlex
import socket
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter
from cyclopts.validators import Number

from npuflow.cli.deploy import when_it_runs
from npuflow.cli.options import SuitePath, notify
from npuflow.deployments.options import DeployOptions, FleetOptions, HostOptions
from npuflow.deployments.prefect_import import import_prefect
from npuflow.flows.fleet.options import Timeouts
from npuflow.runner.options import RunOptions
from npuflow.runner.results.retention import DEFAULT_KEEP

fleet = App(name="fleet", help="Split a suite between several hosts, through Prefect.")

_FLAT = Parameter(name="*")
HostFlags: Any = Annotated[HostOptions | None, _FLAT]
FleetFlags: Any = Annotated[FleetOptions | None, _FLAT]


@fleet.command
def join(
    suite: SuitePath = Path(),
    /,
    *,
    host: str | None = None,
    name: str | None = None,
    pool: str | None = None,
    keep: Annotated[int, Parameter(validator=Number(gte=1))] = DEFAULT_KEEP,
    options: HostFlags = None,
) -> None:
    """Offer this host's cards to the fleet. Repeat it when they change.

    Registers a work pool and a shard deployment on the configured Prefect server.

    Parameters
    ----------
    host
        What the fleet calls this host. By default its host name.
    name
        For a second suite: the `--name` of its fleet.
    pool
        The work pool of this host's worker, and of no other. By default npuflow-HOST.
    keep
        How many shards' results folders this host keeps.
    """
    # Prefect takes seconds to import, which --help should not wait for.
    import_prefect(notify)
    from npuflow.deployments.fleet import cards_of, offer_of, shard_deployment
    from npuflow.deployments.registration import connected

    run_options = RunOptions(**dict(options or {}))
    offer = offer_of(suite, run_options, socket.gethostname() if host is None else host, notify)
    deploying = DeployOptions(name=name, keep=keep, pool=pool or f"npuflow-{offer.name}")
    made = shard_deployment(suite, run_options, deploying, offer)
    with connected() as client:
        made.register(client)
    print(
        f"{offer.name} has joined with {cards_of(offer)}, as {made.deployments['shard'].full_name}."
    )
    print(f"Keep a worker running on it:\n  prefect worker start --pool {shlex.quote(made.pool)}")


@fleet.command
def deploy(
    suite: SuitePath = Path(),
    /,
    *,
    nightly: bool = False,
    deploying: Annotated[DeployOptions | None, _FLAT] = None,
    timeouts: Annotated[Timeouts | None, _FLAT] = None,
    options: FleetFlags = None,
) -> None:
    """Register the flow that splits the suite between the hosts and merges their results.

    It runs on a worker of `--pool`, which needs the suite's folder and no card.

    Parameters
    ----------
    nightly
        Also register npuflow/fleet-nightly. `--cron` and `--timezone` imply it.
    """
    import_prefect(notify)
    from npuflow.deployments.fleet import fleet_deployments
    from npuflow.deployments.registration import connected

    deploying = deploying or DeployOptions()
    nightly = nightly or bool(deploying.cron or deploying.timezone)
    run_options = RunOptions(**dict(options or {}))
    made = fleet_deployments(suite, run_options, deploying, timeouts or Timeouts(), nightly, notify)
    with connected() as client:
        registered = made.register(client)
    for kind, deployment in made.deployments.items():
        when = f" It {when_it_runs(registered[kind])}." if deployment.schedule else ""
        print(f"Registered {deployment.full_name}.{when}")
    print(f"With a worker on the pool {made.pool}, try:")
    print(f"  prefect deployment run {made.deployments['fleet'].full_name} --watch")
