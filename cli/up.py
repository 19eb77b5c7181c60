"""`npuflow up`"""

import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Any, NoReturn

from cyclopts import Parameter, validators

from npuflow.cli.deploy import DeployedFlags, DeployFlags, guide
from npuflow.cli.options import SuitePath, notify
from npuflow.deployments.options import DeployOptions
from npuflow.deployments.password import server_password
from npuflow.deployments.prefect_import import away_from_users_files, import_prefect
from npuflow.deployments.up import hosted, listen
from npuflow.processes.signals import on_stop_signals
from npuflow.runner.options import RunOptions
from npuflow.server.folder import moved_folder_notice
from npuflow.server.settings import API_URL, PASSWORD, bypassing_proxy


def up(
    suite: SuitePath = Path(),
    /,
    *,
    host: Annotated[str, Parameter(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int,
        Parameter(help="0 takes any that is free.", validator=validators.Number(gte=0, lte=65535)),
    ] = 4200,
    deploying: DeployFlags = None,
    options: DeployedFlags = None,
) -> None:
    """Start a Prefect server and a worker with the suite's deployments, until Ctrl-C.

    `run`'s options become the deployments' defaults. The server's data and its password are kept
    in NPUFLOW_HOME. To choose the password, set PREFECT_API_AUTH_STRING to USER:PASSWORD.
    """
    password = server_password()
    with listen(host, port) as listener:
        # Prefect takes seconds to import, which a refusal need not wait for.
        import_prefect(None)
        from prefect import settings

        from npuflow.deployments.registration import connected
        from npuflow.deployments.standard import standard_deployments
        from npuflow.flows.embedded_link import record_pending_runs

        standard = standard_deployments(
            suite, RunOptions(**dict(options or {})), deploying or DeployOptions(), notify
        )
        on_stop_signals(_stop)
        notify("Starting the Prefect server.")
        with hosted(listener, password.text) as running:
            os.environ.update(bypassing_proxy(os.environ, running.server.settings[API_URL]))
            ours: dict[Any, str] = {
                settings.PREFECT_API_URL: running.server.settings[API_URL],
                settings.PREFECT_API_AUTH_STRING: password.text,
            }
            with away_from_users_files(), settings.temporary_settings(ours), connected() as client:
                registered = standard.register(client)
            running.start_worker(standard.pool)
            record_pending_runs()
            if moved := moved_folder_notice():
                notify(moved)
            export = f"export {API_URL}={running.ui_url}/api {PASSWORD}={password.for_a_shell}"
            print(guide(standard, registered["nightly"], [export]), end="\n\n")
            if password.file:
                print(f"The password is in {password.file}.")
            print(f"The UI is at {running.ui_url}. Ctrl-C stops it all.", flush=True)
            running.watch()


def _stop(number: int, _frame: object) -> NoReturn:
    """Leaving the blocks above stops the flows, then the worker, then the server."""
    on_stop_signals(signal.SIG_IGN)
    notify("Stopping. Any run that is going writes its reports first.")
    sys.exit(128 + number)
