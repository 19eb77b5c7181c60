"""The Prefect flow of one run on one host."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import httpx
from prefect import State, flow, tags
from prefect.context import FlowRunContext
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_UI_URL

from npuflow.flows.artifacts import announce, final_state, publish_reports
from npuflow.flows.journal_follower import JournalFollower
from npuflow.processes.channel import Channel, Message
from npuflow.records.record import KILLED, Record
from npuflow.reports.text import one_line
from npuflow.server.api import api_problem, brief_client
from npuflow.suites.errors import MachineError
from npuflow.tasks.threads import start_thread

FLOW_NAME = "npuflow"

_OUTAGE_PATIENCE_S = 10.0
_NO_LAST_WORD: Message = {"exit_code": KILLED.exit_code, "message": "Its runner was killed."}


def follow_runner(
    channel: Channel,
    suite: str,
    *,
    awaited: bool = False,
    embedded: bool = False,
    announced: bool = True,
    interrupt: Callable[[], None] | None = None,
) -> tuple[State[Any], int, Record | None]:
    """Call it in a flow. Once the runner has ended: the final state, exit code and record.

    `awaited` says that a person waits for this process, so it must not wait out an outage.
    `suite` is the name to go by if the runner never gets to read the suite's own.
    """
    context = FlowRunContext.get()
    assert context and context.flow_run
    with brief_client() as client:
        following = JournalFollower(channel, client, context.flow_run.id, interrupt)
        try:
            following.follow()
        finally:
            if awaited:
                start_thread(_watch_the_end, following)
            record = following.record
            end = following.end or _NO_LAST_WORD
            state = final_state(record, end["exit_code"], end["message"], following.cancelled)
            following.tasks.finish()
            if announced:
                name = one_line(record.start.suite, 100) if record else suite
                announce(name, record, end["exit_code"], state)
            # An embedded server ends with us, and would drop what it has not stored by then.
            _publish(following, verify_recorded=embedded)
            following.grants.await_returned()
    return state, end["exit_code"], record


def _publish(following: JournalFollower, verify_recorded: bool) -> None:
    with suppress(httpx.HTTPError):
        if following.record:
            following.progress.show(following.record)
            publish_reports(following.record)
    if verify_recorded and not following.tasks.await_recorded(following.tasks.started):
        following.send({"type": "notice", "message": "Prefect has not stored every task's state."})


def _watch_the_end(following: JournalFollower) -> None:
    """Tell the runner while we make progress, and leave once the server has gone for good."""
    done, seen_at = 0, time.monotonic()
    while time.monotonic() - seen_at < _OUTAGE_PATIENCE_S:
        time.sleep(1)
        if not api_problem():
            seen_at = time.monotonic()
        if (now_done := following.tasks.started + following.tasks.recorded) > done:
            done = now_done
            following.send({"type": "progress"})
    message = "The Prefect server is down, so it will not show the end of this run."
    following.send({"type": "notice", "message": message})
    os._exit(0)


def follow_local_run(channel: Channel, about: Message, embedded: bool) -> None:
    """Be the flow of the `npuflow run` at the other end of the channel."""
    if problem := api_problem():
        raise MachineError(f"Prefect at {problem}, or pass --no-prefect.")
    suite = one_line(about["suite"], 100)

    @flow(name=FLOW_NAME, flow_run_name=lambda: f"{suite} {time.strftime('%Y-%m-%d %H:%M:%S')}")
    def local_run(path: str) -> State[Any]:
        """A suite that was started from the command line."""
        context = FlowRunContext.get()
        if not embedded and context and context.flow_run and (ui := PREFECT_UI_URL.value()):
            channel.send(
                {
                    "type": "notice",
                    "message": f"In Prefect: {ui}/runs/flow-run/{context.flow_run.id}",
                }
            )
        return follow_runner(channel, suite, awaited=True, embedded=embedded)[0]

    with tags(suite, "command line"):
        local_run(about["path"], return_state=True)
    EventsWorker.drain_all()
    APILogWorker.drain_all()
