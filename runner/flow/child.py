"""The runner that a flow starts, as its child: check out the ref, then run the suite."""

import os
import signal
import sys
import threading
from contextlib import ExitStack, suppress

from npuflow.processes.channel import Channel
from npuflow.processes.descendants import descendant
from npuflow.processes.signals import send_signal
from npuflow.records.events import Stop
from npuflow.records.record import Record
from npuflow.runner.flow.link import FlowChannel, FlowLink
from npuflow.runner.flow.messages import Order, Say, hangs_up
from npuflow.runner.flow.outline import CANCELLED
from npuflow.runner.git.checkout import check_out, repository_of
from npuflow.runner.git.state import branch_of_ref
from npuflow.runner.results.recorder import Listener
from npuflow.runner.run import run_suite
from npuflow.suites.errors import NpuflowError


class _ParentFlow(FlowLink):
    def _lost(self) -> None:
        self._stop(Stop("its Prefect flow was killed", 128 + 9))


def _run(order: Order, channel: FlowChannel, flow: _ParentFlow, reading: ExitStack) -> Record:
    def notify(message: str) -> None:
        channel.send(Say(message))

    suite, options = order.suite, order.options
    if order.ref:
        assert options.results
        checked_out = check_out(suite, order.ref, options.results, notify)
        # The worktree is detached, so git cannot tell the runner its branch.
        branch = options.branch or branch_of_ref(repository_of(suite), order.ref)
        suite, options = checked_out, options.model_copy(update={"branch": branch})
    return run_suite(suite, options, flow, Listener(), notify, reading).record


def _stop_if_orphaned(channel: FlowChannel, flow: _ParentFlow) -> None:
    """The link sees to this too, but only once the fetch and `prepare` are behind it."""
    hangs_up(channel.fd)
    if not flow.is_attached:
        send_signal(descendant(os.getpid()), signal.SIGTERM)


def main() -> None:
    channel: FlowChannel = Channel(int(sys.argv[1]))
    flow = _ParentFlow(channel)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # until the run installs its own
    with suppress(KeyboardInterrupt), ExitStack() as reading:
        try:
            if isinstance(order := channel.wait(), Order):
                threading.Thread(
                    target=_stop_if_orphaned, args=(channel, flow), daemon=True
                ).start()
                record = _run(order, channel, flow, reading)
                flow.end(record.exit_code, record=record)
        except NpuflowError as error:
            flow.end(error.exit_code, str(error))
        except KeyboardInterrupt:
            flow.end(CANCELLED.exit_code, "Stopped before its first case.")
        hangs_up(channel.fd)  # the flow still reads the results folder, whose lock we hold


if __name__ == "__main__":
    main()
