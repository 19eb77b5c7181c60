"""`npuflow presmoke`: a run, between presmoke's variables and its files and closing line."""

import signal
import sys
import traceback
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import App, CycloptsError, Parameter

from npuflow.cli.options import NoPrefect, notify
from npuflow.cli.run import shown_run
from npuflow.presmoke.options import PresmokeOptions
from npuflow.presmoke.output.writer import write_refusal
from npuflow.presmoke.output_lock import OutputLock
from npuflow.presmoke.run import run_presmoke
from npuflow.presmoke.variables import complaint, folders_among
from npuflow.processes.signals import Stopped, on_stop_signals, raise_stopped
from npuflow.suites.errors import InputError, MachineError, NpuflowError
from npuflow.suites.text import for_terminal


def _flags(
    *,
    options: Annotated[PresmokeOptions | None, Parameter(name="*")] = None,
    no_prefect: NoPrefect = False,
    verbose: Annotated[bool, Parameter(alias="-v", help="Accepted, and changes nothing.")] = False,
) -> tuple[PresmokeOptions, bool]:
    """Stand in for asc-devkit's scripts/run_presmoke.sh and `python3 -m presmoke`.

    Run it in the checkout, or set PROJECT_ROOT. It reads the script's variables, such as ARCH,
    MODES, NPU_CARDS, RETRY_CARDS and OUT_ROOT; a flag wins over its variable. It ends with the line
    "execute samples success" or "execute samples failed".
    """
    return options or PresmokeOptions(), no_prefect


# The arguments pass through unparsed, so that a bad flag too ends in the closing line.
presmoke = App(help="Stand in for asc-devkit's presmoke.", help_flags=(), version_flags=())


@presmoke.default
def _presmoke(*arguments: Annotated[str, Parameter(allow_leading_hyphen=True)]) -> int:
    parser = App(
        name="npuflow presmoke",
        default_command=_flags,
        default_parameter=Parameter(negative=()),
        version_flags=(),
        result_action="return_value",
    )
    if "--help" in arguments or "-h" in arguments:
        parser.help_print([])
        return 0
    with ExitStack() as stack:
        exit_code = _verdict(OutputLock(stack, notify), parser, arguments)
    with suppress(OSError):
        sys.stdout.flush()
    with suppress(OSError):
        word, stream = ("failed", sys.stderr) if exit_code else ("success", sys.stdout)
        print(f"execute samples {word}", file=stream, flush=True)
    return exit_code


def _verdict(lock: OutputLock, parser: App, arguments: tuple[str, ...]) -> int:
    try:
        on_stop_signals(raise_stopped)
        try:
            flags, no_prefect = parser(list(arguments), exit_on_error=False, print_error=False)
        except CycloptsError as error:
            lock.acquire(folders_among(arguments))
            raise InputError(f"{complaint(error)} See `npuflow presmoke --help`.") from None
        run_tree = partial(shown_run, no_prefect=no_prefect)
        return run_presmoke(flags, lock, run_tree, notify, _show_report)
    except (NpuflowError, Stopped) as error:
        reason, exit_code = str(error), error.exit_code
    except OSError as error:
        reason = f"{error.filename or 'The results'}: {error.strerror}. Fix that, and rerun."
        exit_code = MachineError.exit_code
    except Exception:
        reason, exit_code = traceback.format_exc(), 1
    on_stop_signals(signal.SIG_IGN)
    with suppress(OSError):
        print(for_terminal(reason), file=sys.stderr)
    with suppress(OSError):
        if lock.outputs:
            write_refusal(lock.outputs, reason, exit_code)
    return exit_code


def _show_report(path: Path) -> None:
    with suppress(OSError):
        print(for_terminal(f"Presmoke's report: {path}"))
