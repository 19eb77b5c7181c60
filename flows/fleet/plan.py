"""What a fleet will run where: read the suite at one commit, and split it between the hosts."""

import socket
import uuid
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from npuflow.flows.fleet.monitor import FleetShard
from npuflow.flows.fleet.options import PASSED_ON, HostOffer
from npuflow.history.store import History
from npuflow.records.events import RunStarted
from npuflow.runner.options import RunOptions, ShardChoice
from npuflow.runner.planning.plan import reported_timings
from npuflow.runner.results.start_event import planned_case
from npuflow.runner.selection.case_options import widest
from npuflow.runner.selection.listing import listed_only
from npuflow.runner.selection.shards import picks_of, shares
from npuflow.runner.setup import RunSetup, set_up
from npuflow.scheduling.workload import Estimate, Pools
from npuflow.suites.errors import MachineError
from npuflow.suites.fingerprint import suite_fingerprint
from npuflow.suites.frozen import frozen
from npuflow.suites.messages import Notify
from npuflow.suites.suite import Suite


@frozen()
class FleetPlan:
    whole: RunStarted
    hosts: Sequence[HostOffer]
    """Those that can run this suite. One with no shard stands by."""
    shards: Sequence[FleetShard]
    orders: dict[int, dict[str, Any]]
    """Each shard's parameters."""
    history: History | None


def plan_fleet(
    path: Path, options: RunOptions, hosts: Sequence[HostOffer], *, pin_commit: bool, notify: Notify
) -> FleetPlan:
    """With `pin_commit`, every host is told to fetch the commit that `path` is at."""
    arch = options.arch or next((host.arch for host in hosts if host.arch), None)
    options = options.model_copy(update={"arch": arch, "device": "host"})  # we need no card here
    setup = set_up(path, options, notify, count_only=True)
    fingerprint = suite_fingerprint(setup.suite)
    setup = listed_only(replace(setup, cards=()), options, notify, sharded=True)
    whole = replace(_whole_run(setup, fingerprint), changed_since=options.changed_since)
    hosts = _fit(setup, hosts, arch, notify)
    learned = {} if options.no_history else _learned(setup.suite, hosts, notify)
    timings = learned | reported_timings(setup, options)
    split = shares(setup.cases, timings, [host.pools for host in hosts])
    given = [(host, share) for host, share in zip(hosts, split, strict=True) if share]

    common = options.model_dump(mode="json", include=set(PASSED_ON))
    common["ref"] = whole.commit if pin_commit else None
    shards, orders = [], {}
    for number, (host, share) in enumerate(given, 1):
        ids = frozenset(case.id for case in share)
        shards.append(FleetShard(number, ids, widest(share), host.name))
        choice = ShardChoice(number, len(given), picks_of(share, setup.cases))
        orders[number] = common | {"shard": str(choice)}
    history = None if options.no_history else History.of(setup.suite, None, notify)
    return FleetPlan(whole, hosts, shards, orders, history)


def _fit(
    setup: RunSetup, hosts: Sequence[HostOffer], arch: str | None, notify: Notify
) -> list[HostOffer]:
    fit = []
    for host in hosts:
        if "arch" in setup.suite.options and host.arch not in (arch, None):
            notify(f"{host.name} is left out: it has {host.arch}, and this run is for {arch}.")
        else:
            fit.append(host)
    needed = widest(setup.cases)
    if not any(host.pools.cards >= needed for host in fit):
        what = "a card" if needed <= 1 else f"the {needed} cards that a case needs"
        raise MachineError(
            f"No host of the fleet has {what} for this suite. "
            "Repeat `npuflow fleet join SUITE` on one that has."
        )
    return fit


def _learned(suite: Suite, hosts: Sequence[HostOffer], notify: Notify) -> dict[str, Estimate]:
    """Each kind of card has its own history. Where several know a case, the first host's wins."""
    kinds = dict.fromkeys([*(host.card_kind for host in hosts), "host"])
    pasts = [History.of(suite, kind, notify).past() for kind in reversed(kinds)]
    return {case: past.estimate for known in pasts for case, past in known.items() if past.estimate}


def _whole_run(setup: RunSetup, fingerprint: str) -> RunStarted:
    """All that the report knows if no shard comes back."""
    suite = setup.suite
    return RunStarted(
        run_id=str(uuid.uuid4()),
        suite=suite.name,
        suite_path=str(suite.path),
        fingerprint=fingerprint,
        started_at=datetime.now().astimezone(),
        host=socket.gethostname(),
        host_memory_bytes=0,
        commit=setup.git.head.commit,
        commit_problem=setup.git.head.problem,
        branch=setup.git.head.branch,
        device="host",
        card_kind="host",
        cards=(),
        pools=Pools(jobs=1, cards=0),
        schedule="auto",
        cases=tuple(planned_case(case, None, None) for case in setup.cases),
        order=(),
        suggestions=suite.suggestions,
    )
