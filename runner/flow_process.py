"""Give a run that was started from the command line a Prefect flow, in a process of its own."""

import select
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from npuflow.processes.channel import Channel
from npuflow.processes.children import start_child
from npuflow.reports.logs import log_tail
from npuflow.runner.flow_link import ChannelFlowLink, FlowLink
from npuflow.suites.errors import NpuflowError
from npuflow.suites.messages import Notify

_SILENCE_S = 60.0  # the flow speaks every few seconds for as long as it makes progress


@contextmanager
def local_flow(notify: Notify) -> Iterator[FlowLink]:
    """It starts first, so that importing Prefect overlaps with reading and planning the suite."""
    with tempfile.NamedTemporaryFile(prefix="npuflow-prefect-") as output:
        process, channel = start_child("npuflow.flows.local_flow", output=output.file)
        flow = ChannelFlowLink(channel, orphan_stops=False)
        try:
            yield flow
        except NpuflowError as error:
            flow.end(error.exit_code, str(error))
            raise
        finally:
            try:
                if flow.worth_waiting_for:
                    _hear_out(channel, notify)
            finally:
                process.kill()
                if process.wait() > 0:
                    notify(f"The Prefect flow's process failed:\n{log_tail(Path(output.name))}")


def _hear_out(channel: Channel, notify: Notify) -> None:
    while not channel.closed:
        if not select.select([channel.fd], [], [], _SILENCE_S)[0]:
            notify("Prefect has stopped answering, so it may not show the end of this run.")
            return
        for message in channel.receive():
            if message["type"] == "notice":
                notify(message["message"])
