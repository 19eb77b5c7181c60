"""The process that holds the flow of an `npuflow run`, on a configured or the embedded server.

It checks the server, takes the cards' limits and ends the flow run over plain HTTP. Only the tasks
need Prefect, so the command does not wait for its import.
"""

import gc
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn
from uuid import UUID

import httpx

from npuflow.flows.run_control import (
    COMMAND_LINE,
    RunnerChannel,
    RunnerControl,
    RunnerStatus,
    conclude,
    create_flow_run,
)
from npuflow.flows.run_page import RunPage
from npuflow.processes.channel import Channel
from npuflow.processes.signals import send_signal
from npuflow.runner.flow.messages import (
    RESULTS_LINK,
    Begin,
    Introduce,
    Refused,
    Say,
    Signal,
    hangs_up,
)
from npuflow.server.api import Api, api_problem, recorded_tasks
from npuflow.server.embedded import embedded_server
from npuflow.server.local import START_S
from npuflow.server.settings import API_URL, is_local
from npuflow.suites.errors import MachineError
from npuflow.suites.text import one_line

_OUTAGE_PATIENCE_S = 10.0
_FIRST_BUILDS_S = 0.5  # Prefect's import would take the CPU from their start
_SHORT_RUN_S = 3.0  # storing it afterwards costs less than importing Prefect to follow it


class _OpenRun(NamedTuple):
    flow_run: dict[str, Any]
    control: RunnerControl
    page: RunPage
    concluded: threading.Event

    def status(self) -> RunnerStatus:
        """The command waits for the final state, so the last tasks and artifacts come after it."""
        if self.control.over.is_set():
            self.concluded.wait()
        return self.control.status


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
    # Not at the top: with a configured server, the first builds wait for our imports.
    from npuflow.flows.backlog import mark_stored, store_backlog
    from npuflow.flows.pending_runs import FAILED, PendingRun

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
    flow_run, control, page, concluded = run = _open(channel, api, runner)
    threading.Thread(target=_see_to_the_end_or_leave, args=(run, runner), daemon=True).start()
    control.under_way.wait()
    if control.over.wait(_FIRST_BUILDS_S):
        concluded.wait()
    sys.setswitchinterval(0.0002)  # or each step of a request would wait 5 ms for the import
    try:
        try:
            from npuflow.flows.command_flow import run_command_flow
        finally:
            gc.freeze()
            gc.enable()
            sys.setswitchinterval(0.002)
        run_command_flow(flow_run, page, run.status)
    except Exception as error:  # the limits, Pause, Cancel and the verdict need no engine
        control.send(Say(f"Prefect may lack this run's tasks: {one_line(repr(error), 500)}"))
        raise
    finally:
        concluded.wait()
    return str(flow_run["id"])


def _open(channel: RunnerChannel, api: Api, runner: Introduce) -> _OpenRun:
    """Make the flow run once the runner has accepted its input."""
    if not isinstance(begin := channel.wait(), Begin):
        _leave(runner)
    try:
        flow_run = _created(api, begin)
    except httpx.HTTPError as error:
        channel.send(Say(f"Prefect at {api.shown_url} did not take the flow run: {error}"))
        _leave(runner)
    interrupt = partial(send_signal, runner.process, signal.SIGTERM)
    folder = runner.pending or runner.scratch
    run_id, files = UUID(flow_run["id"]), folder / RESULTS_LINK if folder else None
    control = RunnerControl(channel, api, run_id, interrupt, files)
    if not runner.pending:
        control.send(Say(f"In Prefect: {api.ui_url}/runs/flow-run/{run_id}"))
    page = RunPage(api, run_id, COMMAND_LINE, is_embedded=bool(runner.pending))
    return _OpenRun(flow_run, control, page, threading.Event())


def _created(api: Api, begin: Begin) -> dict[str, Any]:
    """The server answered a moment ago, so one slow request must not cost the run its record."""
    for _ in range(2):
        with suppress(httpx.TimeoutException):
            return dict(create_flow_run(api, begin).json())
    return dict(create_flow_run(api, begin).json())


def _see_to_the_end_or_leave(run: _OpenRun, runner: Introduce) -> None:
    try:
        _see_to_the_end(run, runner)
    except Exception:  # or the runner would wait for a thread that has died
        traceback.print_exc()
        _leave(runner, 1)


def _see_to_the_end(run: _OpenRun, runner: Introduce) -> None:
    """End the flow run, and then say so while the server stores tasks. Leave if it has gone."""
    _, control, page, concluded = run
    control.under_way.wait()
    if control.status.journal:
        with suppress(httpx.HTTPError):
            page.introduce(control.status.journal)
    control.over.wait()
    stored, seen_at = 0, time.monotonic()
    while time.monotonic() - seen_at < _OUTAGE_PATIENCE_S:
        with suppress(httpx.HTTPError):
            if not concluded.is_set():
                conclude(page, control.status)
                control.close()
                control.send(Signal.CONCLUDED)
                concluded.set()
            if runner.pending:
                return
            before, stored = stored, recorded_tasks(page.api, page.flow_run)
            seen_at = time.monotonic()
            if stored > before:
                control.send(Signal.PROGRESS)
        time.sleep(1)
    control.send(Say("The Prefect server is down, so it will not show the end of this run."))
    _leave(runner)


def _send_queued() -> None:
    if private_api := sys.modules.get("npuflow.server.private_api"):  # or else no flow has run
        private_api.send_queued()


def _leave(runner: Introduce, exit_code: int = 0) -> NoReturn:
    if runner.scratch:
        shutil.rmtree(runner.scratch, ignore_errors=True)
    os._exit(exit_code)  # Prefect's exit handlers would retry a server that is down for minutes


def main() -> None:
    channel: RunnerChannel = Channel(int(sys.argv[1]))
    gc.disable()  # importing Prefect makes no garbage worth a fifth of its time
    if not isinstance(runner := channel.wait(), Introduce):
        return
    try:
        attach = _on_configured_server if API_URL in os.environ else _on_embedded_server
        attach(channel, runner)
    except Exception:
        traceback.print_exc()
        _leave(runner, 1)
    _leave(runner)


if __name__ == "__main__":
    main()
