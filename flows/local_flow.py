"""The process that holds the Prefect flow of `npuflow run`, and an embedded server if need be."""

import gc
import os
import sys
from contextlib import ExitStack

from npuflow.processes.channel import Channel
from npuflow.server.local import embedded_server
from npuflow.suites.errors import NpuflowError


def _follow(channel: Channel) -> None:
    gc.disable()  # importing Prefect makes no garbage worth a fifth of its time
    from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

    with ExitStack() as stack:
        about = server = None
        if not PREFECT_API_URL.value():
            if not (about := channel.wait()) or about["type"] != "begin":
                return
            server = stack.enter_context(embedded_server())
            channel.send({"type": "starting"})
            stack.enter_context(
                temporary_settings(
                    {PREFECT_API_URL: server.api_url, PREFECT_API_AUTH_STRING: server.password}
                )
            )

        # Prefect's engines take seconds to import, which the server spends starting.
        from npuflow.flows.suite_flow import follow_local_run

        gc.freeze()
        gc.enable()

        if server:
            server.wait_until_up()
        if (about := about or channel.wait()) and about["type"] == "begin":
            follow_local_run(channel, about, embedded=server is not None)


def main() -> None:
    channel = Channel(int(sys.argv[1]))
    try:
        _follow(channel)
    except NpuflowError as error:
        channel.send({"type": "failed", "message": str(error).rstrip(".")})
    # Prefect's exit handlers would retry a server that is down for minutes.
    os._exit(0)


if __name__ == "__main__":
    main()
