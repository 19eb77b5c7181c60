"""Give a run on the command line its flow, in a process of its own: `flows.local_flow`."""

import os
import select
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from npuflow.processes.children import end_child, start_child
from npuflow.processes.descendants import descendant
from npuflow.runner.flow.messages import Introduce, Say
from npuflow.server.settings import API_URL, read_settings
from npuflow.suites.errors import NpuflowError
from npuflow.suites.messages import Notify

if TYPE_CHECKING:
    from npuflow.runner.flow.link import FlowChannel, FlowLink

_SILENCE_S = 60.0  # the flow speaks every few seconds for as long as it makes progress


@contextmanager
def local_flow(notify: Notify, awaited: bool) -> Iterator["FlowLink"]:
    """With a configured server, or if `awaited`, the block ends when Prefect has the whole run."""
    settings = read_settings(notify)
    link = _configured(settings, notify) if settings.get(API_URL) else _embedded(awaited, notify)
    with link as flow:
        try:
            yield flow
        # No journal will tell the flow why the block has failed.
        except NpuflowError as error:
            flow.end(error.exit_code, str(error))
            raise
        except KeyboardInterrupt:
            flow.end(128 + 2, "Stopped before its first case.")
            raise
        except BaseException as error:
            flow.end(getattr(error, "exit_code", 1), f"Its runner failed: {error!r}")
            raise


@contextmanager
def _configured(settings: dict[str, str], notify: Notify) -> Iterator["FlowLink"]:
    with tempfile.NamedTemporaryFile(prefix="npuflow-prefect-") as output:
        process, channel = start_child(
            "npuflow.flows.local_flow", environ=os.environ | settings, output=output.file
        )
        channel.send(Introduce(descendant(os.getpid())))
        from npuflow.runner.flow.link import FlowLink  # while that process checks the server

        flow = FlowLink(channel)
        try:
            yield flow
        finally:
            try:
                if flow.begun:
                    _hear_out(channel, notify, _SILENCE_S)
            finally:
                if end_child(process, channel, 0) > 0:
                    from npuflow.records.logs import log_tail

                    notify(f"The Prefect flow's process failed:\n{log_tail(Path(output.name))}")


@contextmanager
def _embedded(awaited: bool, notify: Notify) -> Iterator["FlowLink"]:
    from npuflow.flows.embedded_link import EmbeddedLink

    yield (flow := EmbeddedLink(notify, awaited))
    if flow.channel and flow.pending:
        flow.channel.hang_up()
        if awaited:
            _hear_out(flow.channel, notify, silence_s=None)
            if flow.pending.folder.exists():
                logs = flow.pending.server_folder
                notify(f"Prefect could not store this run. See the logs in {logs}.")


def _hear_out(channel: "FlowChannel", notify: Notify, silence_s: float | None) -> None:
    while not channel.closed:
        if not select.select([channel.fd], [], [], silence_s)[0]:
            notify("Prefect has stopped answering, so it may not show the end of this run.")
            return
        for message in channel.receive():
            if isinstance(message, Say):
                notify(message.message)
