"""A fleet's deployments: one for each host's shards, and the fleet's own."""

import re
from dataclasses import replace
from pathlib import Path

from npuflow.deployments.options import DeployOptions
from npuflow.deployments.standard import DeploymentSet, standard_deployments
from npuflow.flows import fleet_flow, shard_flow
from npuflow.flows.fleet.options import HostOffer, Timeouts, fleet_tag
from npuflow.reports.markdown import escaped
from npuflow.runner.options import RunOptions
from npuflow.runner.setup import set_up
from npuflow.suites.errors import InputError
from npuflow.suites.messages import Notify
from npuflow.suites.text import counted, one_line


def offer_of(path: Path, options: RunOptions, name: str, notify: Notify) -> HostOffer:
    """What this host has for the suite."""
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise InputError(f'--host: "{one_line(name)}" may hold letters, digits, _ . and - only.')
    setup = set_up(path, options, notify, count_only=False)
    return HostOffer(
        name=name,
        pools=setup.pools,
        card_kind=setup.card_kind or setup.device,
        arch=setup.suite.options.get("arch"),
    )


def cards_of(host: HostOffer) -> str:
    return counted(host.pools.cards, f"{host.card_kind} card")


def shard_deployment(
    path: Path, options: RunOptions, deploying: DeployOptions, host: HostOffer
) -> DeploymentSet:
    """The suite's on-demand deployment, turned to the shard flow."""
    standard = standard_deployments(path, options, deploying, lambda _: None)
    plain = standard.deployments["on-demand"]
    shard = replace(
        plain,
        flow=shard_flow.shard_run,
        name=_named(deploying, f"shard-{host.name}"),
        parameters={**plain.parameters, "host": host.model_dump(mode="json")},
        description=f"The fleet's shards on {escaped(host.name)}, which has "
        f"{escaped(cards_of(host))}. Pause this to leave the host out.",
        tags=(one_line(plain.suite.name, 100), fleet_tag(deploying.name)),
    )
    return replace(standard, deployments={"shard": shard})


def fleet_deployments(
    path: Path,
    options: RunOptions,
    deploying: DeployOptions,
    timeouts: Timeouts,
    nightly: bool,
    notify: Notify,
) -> DeploymentSet:
    """The suite's on-demand and nightly deployments, turned to the fleet flow."""
    standard = standard_deployments(
        path, options.model_copy(update={"device": "host"}), deploying, notify
    )
    own = timeouts.model_dump(exclude_defaults=True) | {"fleet": deploying.name}
    kinds = {"on-demand": "fleet"} | ({"nightly": "fleet-nightly"} if nightly else {})
    deployments = {}
    for kind, name in kinds.items():
        plain = standard.deployments[kind]
        defaults = {**plain.parameters, **own, "device": None}
        deployments[name] = replace(
            plain,
            flow=fleet_flow.fleet_run,
            name=_named(deploying, name),
            parameters={key: value for key, value in defaults.items() if value is not None},
            description=f"{plain.description} Its cases are split between the fleet's hosts.",
            tags=(*plain.tags, "fleet"),
        )
    return replace(standard, deployments=deployments, cards=())


def _named(deploying: DeployOptions, name: str) -> str:
    return f"{deploying.name}-{name}" if deploying.name else name
