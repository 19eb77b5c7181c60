"""The `npuflow` command."""

import gc
import sys
import time

from cyclopts import App, CycloptsError, Parameter, UnknownOptionError

from npuflow.cli.refusal import vacate_results
from npuflow.cli.streams import wrap_standard_streams
from npuflow.processes.encoding import restart_if_ascii
from npuflow.suites.errors import InputError, NpuflowError
from npuflow.suites.text import for_terminal

# Each command's module is imported only when it is called, so that none pays for another's imports.
COMMANDS = {
    "run": "Build, run and verify a suite.",
    "pytest": "Run a pytest suite on the cards, each test as a case.",
    "ctest": "Build and run a CTest project, each test as a case.",
    "list": "Show the cases that a selection holds.",
    "debug": "Run one case on your terminal, under a debugger if you like.",
    "bisect": "Find the commit that broke a case.",
    "baseline": "Pin a run's metrics, for later runs to be compared with.",
    "plan": "Predict a run without touching a card.",
    "up": "Start a Prefect server and a worker, with the suite's deployments.",
    "deploy": "Register the suite's deployments on an existing Prefect server.",
    "fleet": "Split a suite between several hosts, through Prefect.",
    "presmoke": "Stand in for asc-devkit's presmoke.",
    "report": "Rebuild a run's reports from its journal.",
    "merge": "Join the results of shards into one report.",
    "history": "Show what fails and since when, what is flaky and what is slow.",
    "doctor": "Check the cards, their locks, the Prefect server and the history.",
    "schema": "Print the JSON Schema of npuflow.yaml.",
    "completion": "Print the script that completes commands and flags in your shell.",
}


def _version() -> str:
    from importlib.metadata import version  # off the path to the first case

    return version("npuflow")


def _default_text(value: object) -> str | None:
    return None if value is None or value is False or value in ([], ()) else str(value)


def make_app() -> App:
    app = App(
        name="npuflow",
        help="Build, run and verify accelerator test suites as Prefect flows.",
        version=_version,
        default_parameter=Parameter(negative=(), show_default=_default_text),
        result_action="return_value",
    )
    for name, summary in COMMANDS.items():
        function = "list_cases" if name == "list" else name
        app.command(f"npuflow.cli.{name}:{function}", name=name, help=summary)
    return app


def _complaint(error: CycloptsError) -> str:
    """The options are checked by pydantic, whose own report names fields and not flags."""
    from pydantic import ValidationError

    if isinstance(error, UnknownOptionError) and sys.argv[1] in ("pytest", "ctest"):
        return f"{error} Put the arguments of {sys.argv[1]} itself after --."
    if not isinstance(cause := error.__cause__, ValidationError):
        return str(error)
    lines = []
    for problem in cause.errors():
        field = next((part for part in problem["loc"] if isinstance(part, str)), "")
        flag = f"--{field.replace('_', '-')} {problem['input']}: " if field else ""
        lines.append(flag + problem["msg"].removeprefix("Value error, "))
    return "\n".join(lines)


def main() -> None:
    """A command returns its exit code, or None for 0."""
    gc.set_threshold(100_000)  # at the default, a tenth of the start is spent looking for cycles
    restart_if_ascii()
    wrap_standard_streams()
    began_epoch_s = time.time()
    try:
        sys.exit(make_app()(exit_on_error=False, print_error=False))
    except CycloptsError as error:
        print(for_terminal(_complaint(error)), file=sys.stderr)
        vacate_results(began_epoch_s)
        sys.exit(InputError.exit_code)
    except NpuflowError as error:
        print(for_terminal(str(error)), file=sys.stderr)
        vacate_results(began_epoch_s)
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        gc.freeze()  # or Python looks for cycles in all that we made, several times, as it exits
