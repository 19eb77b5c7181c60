"""After a deployed run, find the commits that caused its new failures, and post the answers."""

import threading
from contextlib import suppress
from pathlib import Path
from uuid import UUID

import httpx
from prefect import get_run_logger
from prefect.runtime import flow_run

from npuflow.flows.run_control import wanted_state
from npuflow.flows.runner_process import current_page
from npuflow.records.record import Record
from npuflow.runner.bisect.new_failures import bisect_new_failures
from npuflow.runner.options import RunOptions
from npuflow.server.api import current_api
from npuflow.tasks.threads import start_thread, until_done


def post_bisection(suite: Path, record: Record, options: RunOptions, limit_s: float) -> None:
    """`suite` is in the user's clone. Nothing here changes the run's verdict."""
    logger, stopped = get_run_logger(), threading.Event()

    def bisect() -> None:
        if answers := bisect_new_failures(
            suite, record, options, limit_s, lambda text: logger.info("%s", text), stopped.is_set
        ):
            about = "The commits that caused this run's new failures."
            with suppress(httpx.HTTPError), current_api() as api:
                current_page(api).post(record.start.suite, "bisect", "markdown", answers, about)

    start_thread(_stop_when_unwanted, stopped)
    until_done(bisect, stopped.set)
    stopped.set()


def _stop_when_unwanted(stopped: threading.Event) -> None:
    """Pause ends the search too, since its trials use the cards."""
    with current_api() as api:
        while not stopped.wait(2):
            with suppress(httpx.HTTPError):
                state = wanted_state(api, UUID(flow_run.id))
                if not state or state["type"] == "PAUSED":
                    stopped.set()
