"""The process of `npuflow up`'s worker. It works until its parent's channel closes."""

import asyncio
import os
import shlex
import signal
import socket
import sys
from contextlib import suppress
from typing import Any

import httpx
from prefect.workers.process import ProcessJobConfiguration, ProcessWorker

from npuflow.deployments import engine
from npuflow.deployments.worker_flows import WORKER_TOKEN, stop_flows
from npuflow.flows.run_names import FLOW_NAME, name_unstarted_runs
from npuflow.processes.channel import Channel
from npuflow.server.api import current_api
from npuflow.server.dead_runs import end_dead_runs

_TIDY_EVERY_S = 30.0


class _StraightToEngine(ProcessJobConfiguration):
    """With no command, an extra process first imports the flow to prepare a workspace."""

    def prepare_for_flow_run(self, *args: Any, **kwargs: Any) -> None:
        self.command = self.command or shlex.join([sys.executable, "-P", "-m", engine.__name__])
        super().prepare_for_flow_run(*args, **kwargs)


def _tidy(gone_worker: str | None) -> None:
    with suppress(httpx.HTTPError), current_api() as api:
        end_dead_runs(api, FLOW_NAME, gone_worker)
        name_unstarted_runs(api)


async def _work(pool: str, channel: Channel[bool, str]) -> None:
    loop, closed = asyncio.get_running_loop(), asyncio.Event()

    def close() -> None:
        loop.remove_reader(channel.fd)
        closed.set()

    loop.add_reader(channel.fd, close)
    loop.add_signal_handler(signal.SIGTERM, close)
    worker = ProcessWorker(pool, name=f"npuflow up on {socket.gethostname()}")
    worker.job_configuration = _StraightToEngine
    # Before the first poll, or a night that is due would be cancelled for overlapping a dead one.
    await asyncio.to_thread(_tidy, worker.name)
    working = loop.create_task(worker.start(printer=lambda *_: channel.send(True)))
    working.add_done_callback(lambda _: close())
    while not closed.is_set():
        try:
            await asyncio.wait_for(closed.wait(), _TIDY_EVERY_S)
        except TimeoutError:
            await asyncio.to_thread(_tidy, None)
    await asyncio.to_thread(stop_flows, os.environ[WORKER_TOKEN])
    if working.done():
        working.result()


def main() -> None:
    """It is sent the name of its pool, and answers once it is working."""
    channel: Channel[bool, str] = Channel(int(sys.argv[1]))
    if pool := channel.wait():
        asyncio.run(_work(pool, channel))


if __name__ == "__main__":
    main()
