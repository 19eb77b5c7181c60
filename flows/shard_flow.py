"""The flow of one host's part in a fleet's run: run the cases, show life, send the results."""

import threading
import time
from contextlib import suppress
from itertools import count
from typing import Any, ClassVar
from uuid import UUID

import httpx
from prefect import State
from prefect.runtime import flow_run
from pydantic import Field

from npuflow.flows.deployed_flow import run_deployed
from npuflow.flows.fleet import result_transfer
from npuflow.flows.fleet.options import BEAT_S, HostOffer
from npuflow.flows.fleet.result_archive import pack
from npuflow.flows.journal_follower import final_state
from npuflow.flows.parameters import Parameters, deployed_flow
from npuflow.records.record import Record
from npuflow.server.api import FINAL_STATES, Api, current_api, current_state, is_refusal
from npuflow.suites.errors import InputError, MachineError
from npuflow.tasks.threads import start_thread, until_done

BEAT_LABEL = "npuflow.beat"

_SEND_PATIENCE_S = 1800.0


class ShardParameters(Parameters):
    announced: ClassVar[bool] = False

    host: HostOffer = Field(description="What this host offers. `npuflow fleet join` sets it.")


@deployed_flow(ShardParameters)
def shard_run(parameters: ShardParameters) -> State[Any]:
    """Run one host's share of a suite for its fleet."""
    if not parameters.shard:
        raise InputError("A fleet starts these runs. Run its own deployment instead.")
    run = UUID(flow_run.id)
    over = threading.Event()
    start_thread(_beat, run, over)
    try:
        return until_done(lambda: _run_and_hand_in(run, parameters), lambda: _cancel(run))
    finally:
        over.set()


def _cancel(run: UUID) -> None:
    """After a plain signal, this is what tells the runner."""
    state = {"type": "CANCELLING", "message": "It was told to stop."}
    with suppress(httpx.HTTPError), current_api() as api:
        api.post(f"/flow_runs/{run}/set_state", json={"state": state})


def _run_and_hand_in(run: UUID, parameters: ShardParameters) -> State[Any]:
    status = run_deployed(parameters)
    if record := status.record():
        with current_api() as api:
            _hand_in(api, run, record)
    return final_state(status)


def _beat(run: UUID, over: threading.Event) -> None:
    """The run of a host that has died stays Running. A count needs no agreement between clocks."""
    with current_api() as api:
        for number in count(1):
            with suppress(httpx.HTTPError):
                api.patch(f"/flow_runs/{run}/labels", json={BEAT_LABEL: number})
            if over.wait(BEAT_S):
                return


def _hand_in(api: Api, run: UUID, record: Record) -> None:
    """Hours of work are worth waiting out an outage for."""
    archive, give_up_at = pack(record), time.monotonic() + _SEND_PATIENCE_S
    while True:
        try:
            state = current_state(api, run)
            if state and state["type"] not in FINAL_STATES:  # or else the fleet has given up on us
                result_transfer.send(api, run, archive, str(record.folder))
            return
        except httpx.HTTPError as error:
            if is_refusal(error) or time.monotonic() > give_up_at:
                raise MachineError(
                    f"The results in {record.folder} could not be sent: {error}"
                ) from None
            time.sleep(BEAT_S)
