"""The process that holds the flow of an `npuflow run` on a configured server.

It checks the server and takes the cards' limits over plain HTTP, while Prefect is being imported.
"""

import gc
import os
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn
from uuid import UUID

import httpx

from npuflow.flows.run_control import RunControl, RunnerChannel, create_flow_run
from npuflow.processes.channel import Channel
from npuflow.runner.flow.messages import Begin, Refused, Say, Signal
from npuflow.server.api import Api, api_problem, end_flow_run, recorded_tasks
from npuflow.server.settings import API_URL, is_local
from npuflow.suites.errors import MachineError
from npuflow.suites.text import one_line

_OUTAGE_PATIENCE_S = 10.0


class _Run(NamedTuple):
    suite: str
    flow_run: dict[str, Any]
    control: RunControl


def _open(channel: RunnerChannel, api: Api, opened: Future[_Run]) -> None:
    """Make the flow run once the runner has accepted its input, and stay until its end."""
    runner = os.getppid()
    if not isinstance(begin := channel.wait(), Begin):
        _leave()
    try:
        flow_run = create_flow_run(api, begin).json()
    except httpx.HTTPError as error:
        channel.send(Say(f"Prefect at {api.shown_url} did not take the flow run: {error}"))
        _leave()
    control = RunControl(channel, api, UUID(flow_run["id"]), lambda: _interrupt(runner))
    control.send(Say(f"In Prefect: {_ui_url(api)}/runs/flow-run/{flow_run['id']}"))
    opened.set_result(_Run(begin.suite, flow_run, control))
    control.over.wait()
    _watch_the_end(control, api, UUID(flow_run["id"]))


def _interrupt(runner: int) -> None:
    if os.getppid() == runner:
        os.kill(runner, signal.SIGTERM)


def _ui_url(api: Api) -> str:
    """Prefect Cloud has its UI on another host, and its paths in the singular."""
    guess = api.shown_url.removesuffix("/api").replace("/api/accounts/", "/account/")
    guess = guess.replace("//api.prefect.cloud", "//app.prefect.cloud")
    return os.environ.get("PREFECT_UI_URL") or guess.replace("/workspaces/", "/workspace/")


def _watch_the_end(control: RunControl, api: Api, flow_run: UUID) -> None:
    """Tell the runner while we make progress, and leave once the server has gone for good."""
    stored, seen_at = 0, time.monotonic()
    while time.monotonic() - seen_at < _OUTAGE_PATIENCE_S:
        time.sleep(1)
        with suppress(httpx.HTTPError):
            before, stored = stored, recorded_tasks(api, flow_run)
            seen_at = time.monotonic()
            if stored > before:
                control.send(Signal.PROGRESS)
    control.send(Say("The Prefect server is down, so it will not show the end of this run."))
    _leave()


def _call_flow(api: Api, opened: Future[_Run]) -> None:
    try:
        from npuflow.flows.command_flow import command_run
        from npuflow.server.private_api import run_flow, send_queued
    finally:
        gc.freeze()
        gc.enable()
        sys.setswitchinterval(0.002)
    suite, flow_run, control = opened.result()
    run_flow(
        command_run,
        flow_run,
        await_server=True,
        suite=suite,
        api=api,
        status=lambda: control.status,
        embedded=False,
    )
    control.close()
    send_queued()


def _stay_without_flow(api: Api, run: _Run, error: Exception) -> None:
    """The limits, Pause and Cancel need no engine. The flow run ends once the runner has."""
    run.control.close()
    end, flow_run = run.control.status.end, UUID(run.flow_run["id"])
    assert end
    message = (
        f"The suite ended with exit code {end.exit_code}, but its flow had failed: "
        f"{one_line(repr(error), 500)}"
    )
    with suppress(httpx.HTTPError):
        end_flow_run(api, flow_run, message)


def _leave(exit_code: int = 0) -> NoReturn:
    os._exit(exit_code)  # Prefect's exit handlers would retry a server that is down for minutes


def main() -> None:
    channel: RunnerChannel = Channel(int(sys.argv[1]))
    gc.disable()  # importing Prefect makes no garbage worth a fifth of its time
    try:
        api = Api(os.environ)
        if problem := api_problem(api):
            raise MachineError(f"Prefect at {problem}, or pass --no-prefect")
    except MachineError as error:
        channel.send(Refused(str(error).rstrip(".")))
        _leave()
    channel.send(Signal.READY)

    sys.setswitchinterval(0.0002)  # or each step of a request would wait 5 ms for the import
    opened: Future[_Run] = Future()
    threading.Thread(target=_open, args=(channel, api, opened), daemon=True).start()
    if is_local(os.environ[API_URL]):
        os.environ["no_proxy"] = "*"
    if certificate := os.environ.get("PREFECT_API_SSL_CERT_FILE"):
        os.environ["PREFECT_API_SSL_CERT_FILE"] = os.path.abspath(certificate)  # noqa: PTH100
    os.chdir("/")  # the runner has read the settings files here, and Prefect fails on a broken one
    try:
        _call_flow(api, opened)
    except Exception as error:
        traceback.print_exc()
        _stay_without_flow(api, opened.result(), error)
        _leave(1)
    _leave()


if __name__ == "__main__":
    main()
