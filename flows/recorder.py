"""The background process that stores pending runs in the embedded server, and then exits.

It holds no card and none of a command's pipes. A run stays pending until the server has all of it,
so the next recorder begins again whatever a killed one has left.
"""

import fcntl
import gc
import os
import select
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any
from uuid import UUID

from npuflow.flows.pending_runs import PendingRun
from npuflow.flows.recorder_link import FAILED, SOCKET, Handover, start_recorder
from npuflow.flows.run_control import (
    KILLED,
    RunControl,
    RunnerChannel,
    RunnerStatus,
    create_flow_run,
)
from npuflow.processes.channel import Channel
from npuflow.runner.flow.messages import Begin, Signal
from npuflow.server.api import Api
from npuflow.server.limits import free_stranded_limits
from npuflow.server.local import DATABASE, LocalServer, embedded_server, yield_the_cpu
from npuflow.server.settings import API_URL

_LOOK_EVERY_S = 0.2
_LINGER_S = 3.0  # the next run of a series then finds the server up
_TIMEOUT_S = 300.0  # busy builds leave us and the server little of the CPU
_MOST_FAILURES = 3


class _Recorder:
    def __init__(self, folder: Path, api: Api) -> None:
        self.tried: set[Path] = set()
        self._folder = folder
        self._api = api
        self._flow_runs: dict[str, UUID] = {}
        self._threads: list[threading.Thread] = []
        self._backlog = threading.Semaphore(2)  # more writers than this only collide in SQLite

    def serve(self, listener: socket.socket, server: LocalServer) -> None:
        """Return when there has been nothing to do for a while, or the server has died."""
        busy_at_s = time.monotonic()
        while time.monotonic() - busy_at_s < _LINGER_S and server.process.poll() is None:
            is_called = select.select([listener], [], [], _LOOK_EVERY_S)[0]
            # A runner calls only once its run is pending, so this makes the caller's flow run.
            for run in PendingRun.all_in(self._folder):
                if run.folder not in self.tried:
                    self.tried.add(run.folder)
                    self._guarded(self._open, run)
            if is_called:
                self._start(self._control, listener.accept()[0])
            self._threads = [thread for thread in self._threads if thread.is_alive()]
            if self._threads:
                busy_at_s = time.monotonic()

    def _open(self, run: PendingRun) -> None:
        begin = run.read()[0]
        created = create_flow_run(self._api, begin)
        if created.status_code == 200:
            self._delete(created.json()["id"])
            created = create_flow_run(self._api, begin)
        self._flow_runs[begin.key] = UUID(created.json()["id"])
        self._start(self._guarded, self._record, run, begin, created.json())

    def _delete(self, flow_run: str) -> None:
        """What a killed recorder stored of a run would be there twice."""
        query = {"artifacts": {"flow_run_id": {"any_": [flow_run]}}}
        for artifact in self._api.post("/artifacts/filter", json=query).json():
            self._api.delete(f"/artifacts/{artifact['id']}")
        self._api.delete(f"/flow_runs/{flow_run}")

    def _record(self, run: PendingRun, begin: Begin, flow_run: dict[str, Any]) -> None:
        from prefect.logging.handlers import APILogHandler

        from npuflow.flows.command_flow import command_run
        from npuflow.server.private_api import run_flow, set_flow_run_times

        def status() -> RunnerStatus:
            is_running = run.is_running()  # first, since it says its end before it unlocks
            _, journal, end = run.read()
            return RunnerStatus(journal, run.files, end or (None if is_running else KILLED))

        with nullcontext() if run.is_running() else self._backlog:
            run_flow(
                command_run,
                flow_run,
                await_server=False,
                suite=begin.suite,
                api=self._api,
                status=status,
                embedded=True,
            )
        APILogHandler().flush()
        database = self._folder / DATABASE
        set_flow_run_times(database, UUID(flow_run["id"]), begin.at, run.ended_at)
        (self._folder / FAILED).unlink(missing_ok=True)
        run.remove()

    def _control(self, connection: socket.socket) -> None:
        with connection:
            channel: RunnerChannel = Channel(connection.fileno())
            begin = channel.wait()
            if isinstance(begin, Begin) and begin.key in self._flow_runs:
                control = RunControl(channel, self._api, self._flow_runs[begin.key])
                control.send(Signal.READY)
                control.close()

    def _guarded(self, work: Callable[..., None], run: PendingRun, *args: Any) -> None:
        """One run that cannot be stored must not hold up the others, nor be tried for ever."""
        try:
            work(run, *args)
        except Exception:
            traceback.print_exc()
            with suppress(OSError):
                (self._folder / FAILED).touch()
                if run.count_failure() >= _MOST_FAILURES:
                    run.remove()

    def _start(self, work: Callable[..., None], *args: Any) -> None:
        self._threads.append(threading.Thread(target=work, args=args, daemon=True))
        self._threads[-1].start()


def _exit_if_removed(lock: int) -> None:
    """Whoever deletes NPUFLOW_HOME wants no record in it. The server ends with us."""
    while os.fstat(lock).st_nlink:
        time.sleep(_LOOK_EVERY_S)
    os._exit(0)


def _record_all(folder: Path, handover: Handover) -> set[Path]:
    """Return the runs that it has tried."""
    with embedded_server() as server, socket.socket(fileno=handover.listener) as listener:
        if handover.in_background:
            time.sleep(0.1)  # Linux refuses two changes of a session's niceness within this time
            yield_the_cpu(server.process.pid)
        os.environ.update(
            {API_URL: server.api_url, "PREFECT_API_AUTH_STRING": server.password or ""}
        )
        # Prefect's engines take seconds to import, which the server spends starting.
        import npuflow.flows.command_flow  # noqa: F401
        from npuflow.server.private_api import send_queued

        gc.freeze()
        gc.enable()
        server.wait_until_up()
        with Api(os.environ, _TIMEOUT_S) as api:
            free_stranded_limits(api)
            recorder = _Recorder(folder, api)
            recorder.serve(listener, server)
        (folder / SOCKET).unlink(missing_ok=True)
        if server.process.poll() is None:
            send_queued()
        return recorder.tried


def main() -> None:
    channel: Channel[None, Handover] = Channel(int(sys.argv[1]))
    if not (handover := channel.wait()):
        return
    folder = Path(os.environ["PREFECT_HOME"])
    os.chdir(folder)  # Prefect reads settings from the files in the working folder
    gc.disable()  # importing Prefect makes no garbage worth a fifth of its time
    threading.Thread(target=_exit_if_removed, args=(handover.lock,), daemon=True).start()
    try:
        tried = _record_all(folder, handover)
        # A run that came as we were leaving found the lock taken, and counts on us.
        fcntl.flock(handover.lock, fcntl.LOCK_UN)
        if any(run.folder not in tried for run in PendingRun.all_in(folder)):
            start_recorder(handover.in_background)
    except Exception:
        traceback.print_exc()
        (folder / FAILED).touch()
    os._exit(0)  # tearing down Prefect's modules takes a second


if __name__ == "__main__":
    main()
