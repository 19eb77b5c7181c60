"""Give a run on the command line its flow, in a process of its own: `flows.local_flow`."""

import os
import select
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from npuflow.processes.children import end_child, start_child
from npuflow.processes.descendants import descendant
from npuflow.runner.flow.messages import Introduce, Say, Signal
from npuflow.server.settings import API_URL, read_settings
from npuflow.suites.errors import NpuflowError
from npuflow.suites.messages import Notify

if TYPE_CHECKING:
    from npuflow.runner.flow.link import FlowChannel, FlowLink

_SILENCE_S = 60.0  # the flow speaks every few seconds for as long as it makes progress


@contextmanager
def local_flow(notify: Notify, awaited: bool) -> Iterator["FlowLink"]:
    """If `awaited`, the block ends only when Prefect has the whole run."""
    settings = read_settings(notify)
    if settings.get(API_URL):
        # A CI job, or a container whose first process we are, kills what we leave running.
        link = _configured(settings, awaited or "CI" in os.environ or os.getpid() == 1, notify)
    else:
        link = _embedded(awaited, notify)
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
def _configured(settings: dict[str, str], awaited: bool, notify: Notify) -> Iterator["FlowLink"]:
    """The block ends no sooner than the flow run has its final state."""
    with tempfile.NamedTemporaryFile(prefix="npuflow-prefect-") as output:
        process, channel = start_child(
            "npuflow.flows.local_flow", environ=os.environ | settings, output=output.file
        )
        scratch = Path(tempfile.mkdtemp(prefix="npuflow-prefect-"))
        channel.send(Introduce(descendant(os.getpid()), scratch=scratch))
        # These load while that process checks the server.
        from npuflow.flows.outliving_link import OutlivingLink
        from npuflow.records.logs import log_tail

        flow, goes_on = OutlivingLink(channel, scratch), False
        try:
            yield flow
        finally:
            try:
                until = Signal.CONCLUDED if flow.has_copy and not awaited else None
                goes_on = bool(flow.begun) and _hear_out(channel, notify, _SILENCE_S, until)
            finally:
                if not goes_on:
                    if end_child(process, channel, 0) > 0:
                        notify(f"The Prefect flow's process failed:\n{log_tail(Path(output.name))}")
                    shutil.rmtree(scratch, ignore_errors=True)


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


def _hear_out(
    channel: "FlowChannel", notify: Notify, silence_s: float | None, until: Signal | None = None
) -> bool:
    """Listen until the flow's process ends. Return True if `until` comes first."""
    while not channel.closed:
        if not select.select([channel.fd], [], [], silence_s)[0]:
            notify("Prefect has stopped answering, so it may not show the end of this run.")
            break
        for message in channel.receive():
            if message is until:
                return True
            if isinstance(message, Say):
                notify(message.message)
    return False
