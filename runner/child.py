"""The runner of a deployed flow, as the flow's child: check out the ref, then run the suite."""

import os
import select
import signal
import sys
import threading
from pathlib import Path

from npuflow.processes.channel import Channel, Message
from npuflow.runner.checkout import check_out
from npuflow.runner.flow_link import CANCELLED, ChannelFlowLink
from npuflow.runner.options import RunOptions
from npuflow.runner.recorder import Listener
from npuflow.runner.run import run_suite
from npuflow.suites.errors import NpuflowError


def _run(order: Message, channel: Channel, flow: ChannelFlowLink) -> int:
    def notify(message: str) -> None:
        channel.send({"type": "notice", "message": message})

    suite, options = Path(order["suite"]), RunOptions.model_validate(order["options"])
    assert options.results
    if order["ref"]:
        suite = check_out(suite, order["ref"], options.results, notify)
    return run_suite(suite, options, flow, Listener(), notify).record.exit_code


def _stop_if_orphaned(channel: Channel, flow: ChannelFlowLink) -> None:
    """The flow sees to this too, but only once the fetch and `prepare` are behind it."""
    hang_up = select.poll()
    hang_up.register(channel.fd, select.POLLRDHUP)
    hang_up.poll()
    if not flow.grants_limits:
        os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    channel = Channel(int(sys.argv[1]))
    flow = ChannelFlowLink(channel, orphan_stops=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # until the run installs its own
    try:
        if order := channel.wait():
            # The flow is silent until it has this, so `wait` has read nothing of the flow's.
            channel.send({"type": "ready"})
            threading.Thread(target=_stop_if_orphaned, args=(channel, flow), daemon=True).start()
            flow.end(_run(order, channel, flow))
    except NpuflowError as error:
        flow.end(error.exit_code, str(error))
    except KeyboardInterrupt:
        flow.end(CANCELLED.exit_code, "Stopped before its first case.")


if __name__ == "__main__":
    main()
