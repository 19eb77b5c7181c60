"""Give a run on the command line a flow on the configured server, in a process of its own."""

import select
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from npuflow.processes.children import end_child, start_child
from npuflow.runner.flow.messages import Say
from npuflow.suites.errors import NpuflowError
from npuflow.suites.messages import Notify

if TYPE_CHECKING:
    from npuflow.runner.flow.link import FlowChannel, FlowLink

_SILENCE_S = 60.0  # the flow speaks every few seconds for as long as it makes progress


@contextmanager
def local_flow(environ: Mapping[str, str], notify: Notify) -> Iterator["FlowLink"]:
    """The block ends when the flow run has its final state."""
    with tempfile.NamedTemporaryFile(prefix="npuflow-prefect-") as output:
        process: subprocess.Popen[bytes]
        channel: FlowChannel
        process, channel = start_child(
            "npuflow.flows.local_flow", environ=environ, output=output.file
        )
        from npuflow.runner.flow.link import ChannelFlowLink  # while that process checks the server

        flow = ChannelFlowLink(channel)
        try:
            with ended_on_error(flow):
                yield flow
        finally:
            try:
                if flow.begun:
                    _hear_out(channel, notify)
            finally:
                if end_child(process, channel, 0) > 0:
                    from npuflow.records.logs import log_tail

                    notify(f"The Prefect flow's process failed:\n{log_tail(Path(output.name))}")


@contextmanager
def ended_on_error(flow: "FlowLink") -> Iterator[None]:
    """Tell the flow why the block has failed, since no journal will."""
    try:
        yield
    except NpuflowError as error:
        flow.end(error.exit_code, str(error))
        raise
    except KeyboardInterrupt:
        flow.end(128 + 2, "Stopped before its first case.")
        raise
    except BaseException as error:
        flow.end(getattr(error, "exit_code", 1), f"Its runner failed: {error!r}")
        raise


def _hear_out(channel: "FlowChannel", notify: Notify) -> None:
    while not channel.closed:
        if not select.select([channel.fd], [], [], _SILENCE_S)[0]:
            notify("Prefect has stopped answering, so it may not show the end of this run.")
            return
        for message in channel.receive():
            if isinstance(message, Say):
                notify(message.message)
