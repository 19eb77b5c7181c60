"""A suite's three deployments: on-demand, nightly and pre-merge."""

import re
from collections.abc import Sequence
from pathlib import Path
from zoneinfo import available_timezones

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from tzlocal import get_localzone_name

from npuflow.deployments.options import DeployOptions
from npuflow.deployments.registration import (
    Deployment,
    check_ownership,
    create_pool,
    register_deployment,
)
from npuflow.devices.card import Card
from npuflow.flows.deployed_flow import suite_run
from npuflow.flows.run_names import FLOW_NAME
from npuflow.reports.markdown import escaped
from npuflow.runner.git.checkout import check_ref, repository_of
from npuflow.runner.options import RunOptions
from npuflow.runner.setup import set_up
from npuflow.server.api import current_api
from npuflow.server.dead_runs import end_dead_runs
from npuflow.server.limits import create_limit
from npuflow.suites.cron import checked_cron
from npuflow.suites.errors import InputError, MachineError
from npuflow.suites.frozen import frozen
from npuflow.suites.messages import Notify, did_you_mean
from npuflow.suites.suite import Suite
from npuflow.suites.text import one_line

# `npuflow run` has priority 0, like on-demand.
_KINDS = {
    "on-demand": (0, "Run {suite} now."),
    "nightly": (-10, "Run {suite} on a schedule. It yields the cards to every other run."),
    "pre-merge": (10, "Test a branch of {suite}, named in `ref`. It gets the cards first."),
}
_MOST_PRIORITY = 1000
_NO_CARDS = {"device": "host", "cards": None}


@frozen()
class DeploymentSet:
    """All that is to be registered. Making it checks the input, and needs no server."""

    deployments: dict[str, Deployment]
    """By kind."""
    cards: Sequence[Card]
    slots: int
    pool: str

    def register(self, client: SyncPrefectClient) -> dict[str, DeploymentResponse]:
        """Changes nothing if any of the names is another suite's."""
        for deployment in self.deployments.values():
            check_ownership(client, deployment)
        create_pool(client, self.pool)
        with current_api() as api:
            end_dead_runs(api, FLOW_NAME)  # a dead night would have the next one cancelled
            for card in self.cards:
                create_limit(api, card.key, self.slots)
        return {kind: register_deployment(client, each) for kind, each in self.deployments.items()}


def standard_deployments(
    path: Path, options: RunOptions, deploying: DeployOptions, notify: Notify
) -> DeploymentSet:
    _check(options, deploying)
    asked = options
    options = asked.model_copy(update={"changed_since": None})  # each run asks git for itself
    try:
        setup = set_up(path, options, notify, count_only=False)
    except MachineError as error:
        # The worker may be on another host, and a flow creates any limit that it misses.
        setup = set_up(path, options.model_copy(update=_NO_CARDS), notify, count_only=True)
        notify(f"No limits are registered, and a run on this host would fail: {error}")
    suite = setup.suite
    if deploying.ref:
        check_ref(deploying.ref)
        repository_of(suite.path)
    given = {k: v.absolute() if isinstance(v, Path) else v for k, v in asked}
    defaults = RunOptions(**given).model_dump(mode="json", exclude_defaults=True)
    defaults |= {"suite": str(suite.path), "keep": deploying.keep}
    defaults |= {"ref": deploying.ref} if deploying.ref else {}
    name = one_line(suite.name, 100)
    deployments = {
        kind: Deployment(
            flow=suite_run,
            name=f"{deploying.name}-{kind}" if deploying.name else kind,
            suite=suite,
            pool=deploying.pool,
            parameters=defaults | {"priority": options.priority + rank},
            description=description.format(suite=escaped(name)),
            tags=(name, kind),
            schedule=_schedule(suite, deploying) if kind == "nightly" else None,
            alone=kind == "nightly",
        )
        for kind, (rank, description) in _KINDS.items()
    }
    return DeploymentSet(deployments, setup.cards, setup.pools.slots, deploying.pool)


def _check(options: RunOptions, deploying: DeployOptions) -> None:
    room = _MOST_PRIORITY - max(abs(rank) for rank, _ in _KINDS.values())
    if abs(options.priority) > room:
        raise InputError(f"--priority: keep within ±{room}, so that the three keep their order.")
    for flag, text in (("--name", deploying.name), ("--pool", deploying.pool)):
        if text is not None and not re.fullmatch(r"\w[\w.-]{0,99}", text):
            raise InputError(
                f'{flag}: "{one_line(text)}" may hold letters, digits, _ . and - only.'
            )


def _schedule(suite: Suite, deploying: DeployOptions) -> CronSchedule:
    cron = deploying.cron or suite.nightly.cron
    zone = deploying.timezone or suite.nightly.timezone or _host_zone()
    if zone not in (zones := available_timezones()):
        hint = did_you_mean(zone, zones) or "Write one such as Europe/Zurich or UTC."
        raise InputError(f'--timezone: "{one_line(zone)}" is not a time zone. {hint}')
    try:
        return CronSchedule(cron=checked_cron(cron), timezone=zone)
    except ValueError:
        place = "--cron" if deploying.cron else f"{suite.path}: nightly.cron"
        raise InputError(
            f'{place}: "{one_line(cron)}" names no time. '
            'Write minute, hour, day, month and weekday, as in "0 2 * * *".'
        ) from None


def _host_zone() -> str:
    try:
        zone = get_localzone_name()
    except (LookupError, ValueError):
        zone = None
    if not zone:
        raise InputError("This host's time zone has no name. Pass one, as in --timezone UTC.")
    return str(zone)
