"""Store the pending runs that no flow follows: short runs, and those whose flow was killed."""

import fcntl
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from uuid import UUID

from npuflow.flows.pending_runs import FAILED, PendingRun
from npuflow.flows.run_control import COMMAND_LINE, KILLED, RunnerStatus, conclude, create_flow_run
from npuflow.flows.run_page import RunPage
from npuflow.server.api import Api
from npuflow.server.embedded import try_lock
from npuflow.server.limits import free_stranded_limits
from npuflow.server.local import DATABASE

_WRITERS = 2  # more than this only collide in SQLite
_MOST_FAILURES = 3


def store_backlog(api: Api, folder: Path, awaited: bool) -> None:
    """One process stores them all, so a series of short runs imports Prefect once.

    Unless `awaited`, return at once if another process is next in line, for it will store ours.
    """
    with (folder / "recorder.lock").open("a") as storing:
        with (folder / "recorder.next").open("a") as next_in_line:
            if not awaited and not try_lock(next_in_line):
                return
            fcntl.flock(storing, fcntl.LOCK_EX)
        tried: set[Path] = set()
        while runs := [
            run for run in PendingRun.all_in(folder) if run.folder not in tried and run.is_left()
        ]:
            tried.update(run.folder for run in runs)
            # It takes seconds to import, which a new server spends starting.
            import npuflow.flows.command_flow  # noqa: F401

            free_stranded_limits(api)
            with ThreadPoolExecutor(_WRITERS) as writers:
                writers.map(partial(_try_to_store, api), runs)


def mark_stored(run: PendingRun, flow_run: str) -> None:
    from prefect.logging.handlers import APILogHandler

    from npuflow.server.private_api import set_flow_run_times

    APILogHandler().flush()
    set_flow_run_times(run.server_folder / DATABASE, flow_run, run.read()[0].at, run.ended_at)
    (run.server_folder / FAILED).unlink(missing_ok=True)
    run.remove()


def _try_to_store(api: Api, run: PendingRun) -> None:
    """A run that cannot be stored must not hold up the others, nor be tried for ever."""
    from npuflow.flows.command_flow import run_command_flow

    try:
        begin, journal, end = run.read()
        created = create_flow_run(api, begin)
        if created.status_code == 200:
            _delete(api, created.json()["id"])
            created = create_flow_run(api, begin)
        status = RunnerStatus(journal, run.files, end or KILLED)
        page = RunPage(api, UUID(created.json()["id"]), COMMAND_LINE, is_embedded=True)
        run_command_flow(created.json(), page, lambda: status)
        conclude(page, status)
        mark_stored(run, created.json()["id"])
    except Exception:
        traceback.print_exc()
        with suppress(OSError):
            (run.server_folder / FAILED).touch()
            if run.count_failure() >= _MOST_FAILURES:
                run.remove()


def _delete(api: Api, flow_run: str) -> None:
    """What a killed flow had stored of its run would be there twice."""
    query = {"artifacts": {"flow_run_id": {"any_": [flow_run]}}}
    for artifact in api.post("/artifacts/filter", json=query).json():
        api.delete(f"/artifacts/{artifact['id']}")
    api.delete(f"/flow_runs/{flow_run}")
