"""The flow of a fleet: split a suite, see a shard through on each host, and merge the results."""

import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from uuid import UUID

import httpx
from prefect import State, get_run_logger
from prefect.client.orchestration import SyncPrefectClient
from prefect.runtime import flow_run
from pydantic import BeforeValidator, Field

from npuflow.flows.deployed_flow import skipped_if_covered
from npuflow.flows.fleet.hosts import Member, PrefectHosts, find_members
from npuflow.flows.fleet.monitor import FleetMonitor, WaitLimits
from npuflow.flows.fleet.options import OF_THE_FLEET, Timeouts, fleet_tag
from npuflow.flows.fleet.plan import FleetPlan, plan_fleet
from npuflow.flows.journal_follower import announce, final_state, show_reports
from npuflow.flows.parameters import Parameters, deployed_flow
from npuflow.flows.progress import FlowProgress
from npuflow.flows.run_control import RunnerStatus, stay_in_this_process, wanted_state
from npuflow.flows.runner_process import current_page
from npuflow.records.events import Stop
from npuflow.records.record import Record
from npuflow.records.shard_checks import shortfall
from npuflow.runner.flow.outline import CANCELLED, end_message, follow_message
from npuflow.runner.git.checkout import check_out, remove_checkout, repository_of
from npuflow.runner.git.state import branch_of_ref
from npuflow.runner.options import RunOptions
from npuflow.runner.results.merge import write_merged
from npuflow.server.api import Api, current_api, is_refusal
from npuflow.server.private_api import brief_client, ignore_suspension
from npuflow.suites.errors import MachineError
from npuflow.suites.quantities import parse_seconds, split_ids
from npuflow.suites.text import counted, one_line
from npuflow.tasks.threads import until_done

_LOOK_EVERY_S = 1.0
_CANCEL_GRACE_S = 15.0  # a worker kills a cancelled flow after 30 s, and the reports come first


def _names(value: Any) -> Any:
    return split_ids(str(value)) if isinstance(value, str | int) else value


class FleetParameters(Timeouts, Parameters):
    hosts: Annotated[list[str], BeforeValidator(_names)] = Field(
        default=[], description="Only these hosts. By default all that have joined."
    )
    fleet: str | None = Field(default=None, description="The `--name` that its hosts joined under.")

    @classmethod
    def names(cls) -> list[str]:
        of_hosts = RunOptions.model_fields.keys() - set(OF_THE_FLEET)
        return [name for name in super().names() if name not in of_hosts]


class _FleetRun:
    def __init__(self, parameters: FleetParameters, client: SyncPrefectClient, api: Api) -> None:
        self.cancelled = False
        self._parameters = parameters
        self._client = client
        self._api = api
        self._id = UUID(flow_run.id)
        self._logger = get_run_logger()
        self._notices: list[str] = []
        self._page = current_page(api)

    def run(self, folder: Path) -> State[Any]:
        ignore_suspension()
        members, plan = self._plan(folder)
        return until_done(partial(self._see_through, members, plan, folder), self._cancel)

    def _cancel(self) -> None:
        self.cancelled = True

    def _notify(self, message: str) -> None:
        self._notices.append(message)
        self._logger.info("%s", message)

    def _plan(self, folder: Path) -> tuple[list[Member], FleetPlan]:
        given = self._parameters
        try:
            tag = fleet_tag(given.fleet)
            members = find_members(self._client, tag, given.hosts, self._notify)
        except httpx.HTTPError as error:
            raise MachineError(f"The Prefect server did not list the hosts: {error}") from None
        suite, hosts = given.suite.expanduser().absolute(), [member.host for member in members]
        options = given.options
        try:
            if given.ref:
                clone, suite = suite, check_out(suite, given.ref, folder, self._notify)
                branch = options.branch or branch_of_ref(repository_of(clone), given.ref)
                options = options.model_copy(update={"branch": branch})
            plan = plan_fleet(
                suite, options, hosts, pin_commit=bool(given.ref), notify=self._notify
            )
        finally:
            remove_checkout(folder)
        for shard in plan.shards:
            size = counted(len(shard.cases), "case")
            self._logger.info("Shard %d goes to %s, with %s.", shard.number, shard.host, size)
        return members, plan

    def _see_through(self, members: Sequence[Member], plan: FleetPlan, folder: Path) -> State[Any]:
        given = self._parameters
        waits_s = map(parse_seconds, (given.pickup_timeout, given.silence_timeout))
        progress = FlowProgress(self._page, plan.whole.suite, len(plan.whole.cases), 0, 0)
        with suppress(httpx.HTTPError):
            self._page.name(one_line(plan.whole.suite, 100), plan.whole.commit)
        with tempfile.TemporaryDirectory(prefix=".inbox-", dir=folder) as inbox:
            monitor = FleetMonitor(
                plan.whole,
                plan.shards,
                {host.name: host.pools.cards for host in plan.hosts},
                PrefectHosts(
                    self._client, self._api, self._id, members, plan.whole, plan.orders, Path(inbox)
                ),
                WaitLimits(*waits_s),
                self._notify,
            )
            self._watch(monitor, progress)
            records = [shard.record for shard in plan.shards if shard.record]
            stop = self._stop(plan, records)
            record = write_merged(plan.whole, records, stop, self._notices, folder).record
        if plan.history:
            plan.history.add_shards(plan.whole, records)
        self._logger.info("The merged results are in %s", folder)
        end = end_message(record.exit_code, "", record)
        status = RunnerStatus(follow_message(record), folder, end)
        announce(record.start.suite, status)
        progress.count([record])
        progress.show(is_last=True)
        show_reports(self._page, status)
        return final_state(status)

    def _watch(self, monitor: FleetMonitor, progress: FlowProgress) -> None:
        """The clock stops in a pause, and while the server is down: no shard can show life then."""
        now_s, give_up_at = 0.0, None
        while not monitor.over:
            began = time.monotonic()
            try:
                monitor.set_paused(paused := self._is_paused())
                if paused:
                    time.sleep(_LOOK_EVERY_S)
                    continue
                if self.cancelled:
                    give_up_at = give_up_at or began + _CANCEL_GRACE_S
                    monitor.cancel(now_s, _CANCEL_GRACE_S)
                monitor.advance(now_s)
                progress.count([s.record for s in monitor.shards if s.settled and s.record])
                progress.show()
            except httpx.HTTPError as error:
                if is_refusal(error):
                    raise MachineError(f"The Prefect server refuses the fleet: {error}") from None
                if give_up_at and time.monotonic() > give_up_at:
                    return
                time.sleep(_LOOK_EVERY_S)
                continue
            time.sleep(0 if monitor.over else _LOOK_EVERY_S)
            now_s += time.monotonic() - began

    def _is_paused(self) -> bool:
        """Whatever has ended this run in Prefect, be it its deletion, ends its shards too."""
        state = wanted_state(self._api, self._id)
        if state is None:
            self.cancelled = True
            return False
        stay_in_this_process(self._api, self._id, state)
        return bool(state["type"] == "PAUSED") and not self.cancelled

    def _stop(self, plan: FleetPlan, records: Sequence[Record]) -> Stop | None:
        stop = shortfall(records, len(plan.shards))
        if stop and self.cancelled:
            return CANCELLED
        lost = [
            f"; shard {shard.number} was lost {', and '.join(shard.losses)}"
            for shard in plan.shards
            if not shard.record and shard.losses
        ]
        return stop and Stop(stop.reason + "".join(lost), stop.exit_code)


@deployed_flow(FleetParameters)
def fleet_run(parameters: FleetParameters) -> State[Any]:
    """Split a suite between several hosts, and merge their results."""
    if (skipped := skipped_if_covered()) is not None:
        return skipped
    with brief_client() as client, current_api() as api, parameters.results_folder() as folder:
        return _FleetRun(parameters, client, api).run(folder)
