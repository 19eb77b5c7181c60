"""The process of `npuflow up`'s worker. It works until its parent's channel closes."""

import asyncio
import shlex
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import Any

import psutil
from prefect.workers.process import ProcessJobConfiguration, ProcessWorker

from npuflow.processes.channel import Channel

_STOP_S = 40.0  # for its flows to stop their commands, write their reports and tell the server


class _StraightToEngine(ProcessJobConfiguration):
    """With no command, an extra process first imports the flow to prepare a workspace."""

    def prepare_for_flow_run(self, *args: Any, **kwargs: Any) -> None:
        self.command = self.command or shlex.join([sys.executable, "-P", "-m", "prefect.engine"])
        super().prepare_for_flow_run(*args, **kwargs)


async def _work(pool: str, channel: Channel) -> None:
    loop, closed = asyncio.get_running_loop(), asyncio.Event()

    def close() -> None:
        loop.remove_reader(channel.fd)
        closed.set()

    loop.add_reader(channel.fd, close)
    loop.add_signal_handler(signal.SIGTERM, close)
    worker = ProcessWorker(pool, name=f"npuflow up on {socket.gethostname()}")
    worker.job_configuration = _StraightToEngine
    working = loop.create_task(worker.start(printer=lambda *_: channel.send({"up": True})))
    working.add_done_callback(lambda _: close())
    await closed.wait()
    await _stop_flows()
    if working.done():
        working.result()


async def _stop_flows() -> None:
    """Each flow stops its own runner, which stops its commands."""
    told: set[psutil.Process] = set()
    give_up_at = time.monotonic() + _STOP_S
    while flows := psutil.Process().children():
        for flow in flows:
            with suppress(psutil.NoSuchProcess):
                if time.monotonic() > give_up_at:
                    flow.kill()
                elif flow not in told:
                    flow.terminate()
        told.update(flows)
        await asyncio.sleep(0.1)


def main() -> None:
    channel = Channel(int(sys.argv[1]))
    if setup := channel.wait():
        asyncio.run(_work(setup["pool"], channel))


if __name__ == "__main__":
    main()
