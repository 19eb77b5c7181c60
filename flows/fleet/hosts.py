"""A fleet's hosts as Prefect knows them: a shard deployment each, and that deployment's runs."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from uuid import UUID

import httpx
from prefect import State
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import DeploymentFilter, DeploymentFilterTags
from prefect.client.schemas.objects import WorkPoolStatus
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Cancelling, Failed, Paused, Running
from pydantic import ValidationError

from npuflow.flows.fleet import result_transfer
from npuflow.flows.fleet.options import HostOffer
from npuflow.flows.fleet.result_archive import unpack
from npuflow.flows.shard_flow import BEAT_LABEL
from npuflow.records.events import Notice, RunStarted
from npuflow.records.record import Record
from npuflow.server.api import Api, is_refusal
from npuflow.suites.errors import InputError, MachineError
from npuflow.suites.frozen import frozen
from npuflow.suites.messages import Notify, did_you_mean
from npuflow.suites.text import one_line


class HostError(Exception):
    """The server refuses to start a shard on a host, and will go on refusing."""


@frozen()
class ShardStatus:
    """What the server knows of a shard's flow run."""

    beat: int = 0
    """It grows while the shard's flow lives."""
    ending: str | None = None
    """Its final state, in words."""


@frozen()
class Member:
    host: HostOffer
    deployment: UUID
    online: bool


def find_members(
    client: SyncPrefectClient, tag: str, wanted: Collection[str], notify: Notify
) -> list[Member]:
    """The hosts to use, those with the most cards first. If none is online, one may yet come."""
    query = DeploymentFilter(tags=DeploymentFilterTags(all_=[tag]))
    members, known = [], []
    for deployment in client.read_deployments(deployment_filter=query):
        try:
            host = HostOffer.model_validate(deployment.parameters.get("host"))
        except ValidationError:
            notify(f"{deployment.name} is left out: repeat `npuflow fleet join` on its host.")
            continue
        known.append(host.name)
        if wanted and host.name not in wanted:
            continue
        pool = deployment.work_pool_name and client.read_work_pool(deployment.work_pool_name)
        if deployment.paused or not pool or pool.is_paused:
            notify(f"{host.name} is left out: its deployment or its work pool is paused or gone.")
        else:
            members.append(Member(host, deployment.id, pool.status == WorkPoolStatus.READY))
    if unknown := next((name for name in wanted if name not in known), None):
        hint = did_you_mean(unknown, known) or "Run `npuflow fleet join SUITE` on it."
        raise InputError(f'The fleet has no host "{one_line(unknown)}". {hint}')
    if not members:
        raise MachineError("The fleet has no host to use. Run `npuflow fleet join SUITE` on each.")
    online = [member for member in members if member.online] or members
    for member in members:
        if member not in online:
            notify(f"{member.host.name} is left out: its work pool has no worker online.")
    return sorted(online, key=lambda member: (-member.host.pools.cards, member.host.name))


class PrefectHosts:
    """Use it in the fleet's flow, so that the shards are its subflows."""

    def __init__(
        self,
        client: SyncPrefectClient,
        api: Api,
        fleet_run: UUID,
        members: Collection[Member],
        whole: RunStarted,
        orders: Mapping[int, dict[str, Any]],
        inbox: Path,
    ) -> None:
        """`orders` has each shard's parameters."""
        self._client = client
        self._api = api
        self._fleet_run = fleet_run
        self._deployments = {member.host.name: member.deployment for member in members}
        self._whole = whole
        self._orders = orders
        self._inbox = inbox
        self._host_of: dict[UUID, str] = {}

    def start(self, shard: int, host: str) -> UUID:
        suite = one_line(self._whole.suite, 100)
        commit = f" {self._whole.commit[:8]}" if self._whole.commit else ""
        try:
            run: Any = run_deployment(
                self._deployments[host],
                parameters=self._orders[shard],
                flow_run_name=f"{suite} shard {shard} of {len(self._orders)} on {host}{commit}",
                idempotency_key=f"{self._fleet_run} {self._inbox.name} {shard} {host}",
                timeout=0,
            )
        except ObjectNotFound:
            raise HostError("its deployment is gone") from None
        except httpx.HTTPError as error:
            if is_refusal(error):
                raise HostError(one_line(str(error))) from None
            raise
        self._host_of[run.id] = host
        return UUID(str(run.id))

    def look(self, run: UUID) -> ShardStatus:
        try:
            found = self._client.read_flow_run(run)
        except ObjectNotFound:
            return ShardStatus(ending="its flow run was deleted")
        beat, state = int((found.labels or {}).get(BEAT_LABEL, 0)), found.state
        beat += found.start_time is not None  # a host can die before its first beat is stored
        if not state or not state.is_final():
            return ShardStatus(beat)
        said = f": {one_line(state.message, 600)}" if state.message else ""
        return ShardStatus(beat, f"its flow run ended {state.name}{said}")

    def collect(self, run: UUID) -> Record | None:
        if not (received := result_transfer.receive(self._api, run)):
            return None
        packed, folder = received
        record = unpack(packed, self._inbox / str(run))
        record.start = replace(record.start, host=self._host_of[run])
        record.notices.append(Notice(at_s=0.0, message=f"its full logs are there, in {folder}"))
        return record

    def cancel_run(self, run: UUID, reason: str, *, wait: bool) -> None:
        """With `wait` the run is asked to end. Without, it is declared ended."""
        if not self.look(run).ending:
            state: State[Any] = (Cancelling if wait else Cancelled)(message=reason)
            self._client.set_flow_run_state(run, state, force=not wait)

    def set_paused(self, run: UUID, paused: bool) -> None:
        with suppress(ObjectNotFound):
            state = self._client.read_flow_run(run).state
            if state and (state.is_running() if paused else state.is_paused()):
                new: State[Any] = (Paused if paused else Running)()
                self._client.set_flow_run_state(run, new, force=True)

    def reject(self, run: UUID, reason: str) -> None:
        """The run has ended, and its results do not count. It must not look like a success."""
        state: State[Any] = Failed(message=f"Its fleet discarded its results: {reason}")
        with suppress(ObjectNotFound, httpx.HTTPError):  # the fleet's own verdict does not need it
            self._client.set_flow_run_state(run, state, force=True)
