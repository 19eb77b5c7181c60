"""The process that holds the flow of an `npuflow run`, on a configured or the embedded server.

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
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn
from uuid import UUID

import httpx

from npuflow.flows.backlog import mark_stored, store_backlog
from npuflow.flows.pending_runs import FAILED, PendingRun
from npuflow.flows.run_control import RunnerChannel, RunnerControl, create_flow_run
from npuflow.processes.channel import Channel
from npuflow.processes.signals import send_signal
from npuflow.runner.flow.messages import Begin, Introduce, Refused, Say, Signal, hangs_up
from npuflow.server.api import Api, api_problem, end_flow_run, recorded_tasks
from npuflow.server.embedded import embedded_server
from npuflow.server.local import START_S
from npuflow.server.settings import API_URL, is_local
from npuflow.suites.errors import MachineError
from npuflow.suites.text import one_line

_OUTAGE_PATIENCE_S = 10.0
_SHORT_RUN_S = 3.0  # storing it afterwards costs less than importing Prefect to follow it


class _OpenRun(NamedTuple):
    suite: str
    flow_run: dict[str, Any]
    control: RunnerControl


def _on_configured_server(channel: RunnerChannel, runner: Introduce) -> None:
    try:
        api = Api(os.environ)
        if problem := api_problem(api):
            raise MachineError(f"Prefect at {problem}, or pass --no-prefect")
    except MachineError as error:
        channel.send(Refused(str(error).rstrip(".")))
        return
    if is_local(os.environ[API_URL]):
        os.environ["no_proxy"] = "*"
    if certificate := os.environ.get("PREFECT_API_SSL_CERT_FILE"):
        os.environ["PREFECT_API_SSL_CERT_FILE"] = os.path.abspath(certificate)  # noqa: PTH100
    os.chdir("/")  # the runner has read the settings files here, and Prefect fails on a broken one
    _follow(channel, api, runner)
    _send_queued()


def _on_embedded_server(channel: RunnerChannel, runner: Introduce) -> None:
    folder = Path(os.environ["PREFECT_HOME"])
    os.chdir(folder)  # Prefect reads settings from the files in the working folder
    with embedded_server(folder, runner.in_background) as settings:
        os.environ.update(settings)
        api = Api(settings, START_S)
        try:
            if runner.pending and runner.lock is not None:
                with os.fdopen(runner.lock):
                    # The health check returns once the server is up.
                    is_long = not hangs_up(channel.fd, _SHORT_RUN_S) and api.get("/health")
                    if is_long and not hangs_up(channel.fd, 0):
                        mark_stored(PendingRun(runner.pending), _follow(channel, api, runner))
            gc.enable()
            store_backlog(api, folder, awaited=not runner.in_background)
            _send_queued()
        except Exception:
            traceback.print_exc()
            (folder / FAILED).touch()
        channel.hang_up()


def _follow(channel: RunnerChannel, api: Api, runner: Introduce) -> str:
    """Return the flow run's id, once the runner has ended."""
    channel.send(Signal.READY)
    sys.setswitchinterval(0.0002)  # or each step of a request would wait 5 ms for the import
    opened: Future[_OpenRun] = Future()
    threading.Thread(target=_open, args=(channel, api, runner, opened), daemon=True).start()
    try:
        try:
            from npuflow.flows.command_flow import run_command_flow
        finally:
            gc.freeze()
            gc.enable()
            sys.setswitchinterval(0.002)
        suite, flow_run, control = opened.result()
        run_command_flow(flow_run, suite, api, lambda: control.status, bool(runner.pending))
    except Exception as error:
        _stay_without_flow(api, opened.result(), error)
        raise
    control.close()
    return str(flow_run["id"])


def _open(channel: RunnerChannel, api: Api, runner: Introduce, opened: Future[_OpenRun]) -> None:
    """Make the flow run once the runner has accepted its input, and stay until its end."""
    if not isinstance(begin := channel.wait(), Begin):
        _leave()
    try:
        flow_run = create_flow_run(api, begin).json()
    except httpx.HTTPError as error:
        channel.send(Say(f"Prefect at {api.shown_url} did not take the flow run: {error}"))
        _leave()
    interrupt = partial(send_signal, runner.process, signal.SIGTERM)
    files = PendingRun(runner.pending).files if runner.pending else None
    control = RunnerControl(channel, api, UUID(flow_run["id"]), interrupt, files)
    opened.set_result(_OpenRun(begin.suite, flow_run, control))
    if not runner.pending:
        control.send(Say(f"In Prefect: {_ui_url(api)}/runs/flow-run/{flow_run['id']}"))
        control.over.wait()
        _watch_the_end(control, api, UUID(flow_run["id"]))


def _ui_url(api: Api) -> str:
    """Prefect Cloud has its UI on another host, and its paths in the singular."""
    guess = api.shown_url.removesuffix("/api").replace("/api/accounts/", "/account/")
    guess = guess.replace("//api.prefect.cloud", "//app.prefect.cloud")
    return os.environ.get("PREFECT_UI_URL") or guess.replace("/workspaces/", "/workspace/")


def _watch_the_end(control: RunnerControl, api: Api, flow_run: UUID) -> None:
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


def _stay_without_flow(api: Api, run: _OpenRun, error: Exception) -> None:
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


def _send_queued() -> None:
    if private_api := sys.modules.get("npuflow.server.private_api"):  # or else no flow has run
        private_api.send_queued()


def _leave(exit_code: int = 0) -> NoReturn:
    os._exit(exit_code)  # Prefect's exit handlers would retry a server that is down for minutes


def main() -> None:
    channel: RunnerChannel = Channel(int(sys.argv[1]))
    gc.disable()  # importing Prefect makes no garbage worth a fifth of its time
    try:
        if isinstance(runner := channel.wait(), Introduce):
            attach = _on_configured_server if API_URL in os.environ else _on_embedded_server
            attach(channel, runner)
    except Exception:
        traceback.print_exc()
        _leave(1)
    _leave()


if __name__ == "__main__":
    main()
