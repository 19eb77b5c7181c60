"""The flow of one host's part in a fleet's run: run the cases, show life, send the results."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, ClassVar
from uuid import UUID

import httpx
from prefect import State, flow
from prefect.runtime import deployment, flow_run
from pydantic import Field

from npuflow.flows.fleet import result_transfer
from npuflow.flows.fleet.options import BEAT_S, HostOffer
from npuflow.flows.fleet.result_archive import pack
from npuflow.flows.parameters import Parameters, flat_parameters
from npuflow.flows.run_control import FLOW_NAME
from npuflow.flows.runner_process import run_deployed
from npuflow.records.record import Record
from npuflow.server.api import FINAL_STATES, Api, current_api, current_state, is_refusal
from npuflow.suites.errors import InputError, MachineError
from npuflow.tasks.threads import in_thread, start_thread

ENTRYPOINT = f"{__name__}.shard_run"
BEAT_LABEL = "npuflow.beat"

_SEND_PATIENCE_S = 1800.0
_STOP_S = 25.0  # a worker kills a cancelled flow after 30 s


class ShardParameters(Parameters):
    announced: ClassVar[bool] = False

    host: HostOffer = Field(description="What this host offers. `npuflow fleet join` sets it.")


@flow(name=FLOW_NAME, validate_parameters=False)
@flat_parameters(ShardParameters)
def shard_run(parameters: ShardParameters) -> State[Any]:
    """Run one host's share of a suite for its fleet."""
    if not parameters.shard:
        raise InputError("A fleet starts these runs. Run its own deployment instead.")
    run = UUID(flow_run.id)
    with current_api() as api, _beating(api, run):
        # Prefect raises a cancellation in the main thread, where it would lose the results so far.
        working = in_thread(_run_and_hand_in, api, run, parameters)
        try:
            return working.result()
        finally:
            if not working.done():
                with suppress(httpx.HTTPError):  # on a plain signal, this is what tells the runner
                    state = {"type": "CANCELLING", "message": "It was told to stop."}
                    api.post(f"/flow_runs/{run}/set_state", json={"state": state})
                wait([working], _STOP_S)


def _run_and_hand_in(api: Api, run: UUID, parameters: ShardParameters) -> State[Any]:
    deployed = run_deployed(
        parameters.suite,
        parameters.options,
        ref=parameters.ref,
        series=deployment.name or "shards",
        keep=parameters.keep,
        announced=False,
    )
    if deployed.record:
        _hand_in(api, run, deployed.record)
    return deployed.state


@contextmanager
def _beating(api: Api, run: UUID) -> Iterator[None]:
    """The run of a host that has died stays Running. A count needs no agreement between clocks."""
    over = threading.Event()

    def beat() -> None:
        for number in count(1):
            with suppress(httpx.HTTPError):
                api.patch(f"/flow_runs/{run}/labels", json={BEAT_LABEL: number})
            if over.wait(BEAT_S):
                return

    thread = start_thread(beat)
    try:
        yield
    finally:
        over.set()
        thread.join()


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
