"""`npuflow presmoke`: a run, between presmoke's variables and its files and closing line."""

import signal
import sys
import time
import traceback
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Annotated

from cyclopts import App, CycloptsError, Parameter

from npuflow.cli.options import notify
from npuflow.presmoke.cards import Cards, choose_cards
from npuflow.presmoke.options import PresmokeOptions
from npuflow.presmoke.output.writer import Circumstances, write_outputs, write_refusal
from npuflow.presmoke.output_lock import Claim, folder_named, set_up_state
from npuflow.presmoke.retries import run_with_retries
from npuflow.presmoke.variables import (
    card_request,
    complaint,
    find_root,
    folders_among,
    new_out_root,
    refuse_beside_presmoke,
    variable,
    with_variables,
)
from npuflow.processes.signals import Stopped, on_stop_signals, raise_stopped
from npuflow.sources.presmoke.host import cann_home, cann_script
from npuflow.suites.errors import InputError, MachineError, NpuflowError


def _flags(
    *,
    options: Annotated[PresmokeOptions | None, Parameter(name="*")] = None,
    no_prefect: Annotated[bool, Parameter(help="Run the same pipeline without Prefect.")] = False,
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
        exit_code = _verdict(Claim(stack), parser, arguments)
    with suppress(OSError):
        sys.stdout.flush()
    with suppress(OSError):
        word, stream = ("failed", sys.stderr) if exit_code else ("success", sys.stdout)
        print(f"execute samples {word}", file=stream, flush=True)
    return exit_code


def _verdict(claim: Claim, parser: App, arguments: tuple[str, ...]) -> int:
    try:
        on_stop_signals(raise_stopped)
        try:
            flags, no_prefect = parser(list(arguments), exit_on_error=False, print_error=False)
        except CycloptsError as error:
            claim.take(folders_among(arguments))
            raise InputError(f"{complaint(error)} See `npuflow presmoke --help`.") from None
        return _carry_out(claim, flags, no_prefect)
    except (NpuflowError, Stopped) as error:
        reason, exit_code = str(error), error.exit_code
    except OSError as error:
        reason = f"{error.filename or 'The results'}: {error.strerror}. Fix that, and rerun."
        exit_code = MachineError.exit_code
    except Exception:
        reason, exit_code = traceback.format_exc(), 1
    on_stop_signals(signal.SIG_IGN)
    with suppress(OSError):
        print(reason, file=sys.stderr)
    with suppress(OSError):
        if claim.places:
            write_refusal(claim.places, reason, exit_code)
    return exit_code


def _carry_out(claim: Claim, flags: PresmokeOptions, no_prefect: bool) -> int:
    flags = claim.take(flags)
    options, root = with_variables(flags), find_root()
    if not claim.places:
        if options.resume or options.rerun_failed:
            raise InputError("--resume and --rerun-failed need that run's folder in OUT_ROOT.")
        with folder_named():
            claim.take(flags, new_out_root(root, str(options.arch)))
    assert claim.places
    if flags.strict_schedule and not options.strict_schedule:
        notify("--strict-schedule has no effect with a filter, or without --schedule fixed.")
    places = replace(claim.places, report_format=options.report_format)
    if not options.dry_run:
        refuse_beside_presmoke(root)
        set_up_state(places, options.resume)
        if variable("ASCEND_HOME_DIR") and not cann_script():
            notify(f"{cann_home()} has no set_env.sh, so cases get this environment as it is.")
    cards = choose_cards(root, options, card_request())
    started_s, before = time.monotonic(), cards.snapshot()
    with ExitStack() as runs:
        attempts = run_with_retries(root, options, cards, places, no_prefect, runs)
        on_stop_signals(signal.SIG_IGN)  # the verdict stands, and its files are moments away
        circumstances = Circumstances(
            cards=_folder_cards(options, cards),
            logical=cards.logical,
            asked=options.model_dump(),
            elapsed_s=time.monotonic() - started_s,
            smi=(before, cards.snapshot()),
        )
        write_outputs(places, attempts, circumstances)
        with suppress(OSError):
            print(f"Presmoke's report: {places.out_root / 'FINAL_REPORT.md'}")
        with suppress(Stopped):  # only the wait for Prefect is cut short
            on_stop_signals(raise_stopped)
            runs.close()
        on_stop_signals(signal.SIG_IGN)
    return attempts.exit_code


def _folder_cards(options: PresmokeOptions, cards: Cards) -> tuple[str, ...]:
    """Where presmoke would use one card, callers look in one folder, though we use them all."""
    partial = any([*options.filter, *options.exact_filter, *options.exclude])
    whole = options.modes == "npu" and options.stages == "all" and not (partial or options.dry_run)
    return cards.main if whole else cards.main[:1]
