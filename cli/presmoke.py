"""`npuflow presmoke`: a run, between presmoke's variables and its files and closing line."""

import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, CycloptsError, Parameter

from npuflow.cli.options import notify
from npuflow.cli.presmoke_cards import Cards, choose_cards
from npuflow.cli.presmoke_request import (
    card_request,
    complaint,
    find_root,
    folders_among,
    new_out_root,
    refuse_beside_presmoke,
    variable,
    with_variables,
)
from npuflow.cli.run import shown_run
from npuflow.devices.locks import FolderLock
from npuflow.flows.presmoke_host import cann_home, cann_script
from npuflow.flows.presmoke_options import PresmokeOptions
from npuflow.reports.presmoke_attempts import Attempts
from npuflow.reports.presmoke_folders import Places, clear, clear_state, write_status
from npuflow.reports.presmoke_writing import Circumstances, write_outputs, write_refusal
from npuflow.suites.errors import InputError, MachineError, NpuflowError

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _Stopped(BaseException):
    """A signal came while no run was there to take it."""

    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.exit_code = 128 + number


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
        exit_code = _Call(stack).verdict(parser, arguments)
    with suppress(OSError):
        sys.stdout.flush()
    with suppress(OSError):
        word, stream = ("failed", sys.stderr) if exit_code else ("success", sys.stdout)
        print(f"execute samples {word}", file=stream, flush=True)
    return exit_code


class _Call:
    """However it ends, the folders that it has claimed tell of this call and of no earlier one."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._places: Places | None = None

    def verdict(self, parser: App, arguments: tuple[str, ...]) -> int:
        try:
            _on_signals(_stop)
            try:
                flags, no_prefect = parser(list(arguments), exit_on_error=False, print_error=False)
            except CycloptsError as error:
                self._claim(folders_among(arguments))
                raise InputError(f"{complaint(error)} See `npuflow presmoke --help`.") from None
            return self._carry_out(flags, no_prefect)
        except (NpuflowError, _Stopped) as error:
            reason, exit_code = str(error), error.exit_code
        except OSError as error:
            reason = f"{error.filename or 'The results'}: {error.strerror}. Mend that, and rerun."
            exit_code = MachineError.exit_code
        except Exception:
            reason, exit_code = traceback.format_exc(), 1
        _on_signals(signal.SIG_IGN)
        with suppress(OSError):
            print(reason, file=sys.stderr)
        with suppress(OSError):
            if self._places:
                write_refusal(self._places, reason, exit_code)
        return exit_code

    def _carry_out(self, flags: PresmokeOptions, no_prefect: bool) -> int:
        flags = self._claim(flags)
        options, root = with_variables(flags), find_root()
        if not self._places:
            if options.resume or options.rerun_failed:
                raise InputError("--resume and --rerun-failed need that run's folder in OUT_ROOT.")
            with _folder_named():
                self._claim(flags, new_out_root(root, str(options.arch)))
        assert self._places
        if flags.strict_schedule and not options.strict_schedule:
            notify("--strict-schedule has no effect with a filter, or without --schedule fixed.")
        places = replace(self._places, report_format=options.report_format)
        if not options.dry_run:
            refuse_beside_presmoke(root)
            _set_up_state(places, options.resume)
            if variable("ASCEND_HOME_DIR") and not cann_script():
                notify(f"{cann_home()} has no set_env.sh, so cases get this environment as it is.")
        cards = choose_cards(root, options, card_request())
        started_s, before = time.monotonic(), cards.snapshot()
        with ExitStack() as runs:
            attempts = _run(root, options, cards, places, no_prefect, runs)
            _on_signals(signal.SIG_IGN)  # the verdict stands, and its files are moments away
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
            with suppress(_Stopped):  # only the wait for Prefect is cut short
                _on_signals(_stop)
                runs.close()
            _on_signals(signal.SIG_IGN)
        return attempts.exit_code

    def _claim(self, flags: PresmokeOptions, default: Path | None = None) -> PresmokeOptions:
        """Lock the output folders, if any is named, and clear them of earlier results."""
        out_root = variable("OUT_ROOT") or flags.results or default
        if not out_root:
            return flags
        places = Places.of(Path(out_root), flags.results, flags.log_dir)
        with _folder_named():
            places.out_root.mkdir(parents=True, exist_ok=True)
        lock = FolderLock(places.out_root / "status.txt", f"presmoke, process {os.getpid()}")
        self._stack.enter_context(closing(lock))
        if not lock.try_acquire():
            notify(f"Waiting for {places.out_root}, which another run is using: {lock.holder()}")
            while not lock.try_acquire():
                time.sleep(0.05)
        flags = self._with_timings_saved(flags)
        with _folder_named():
            clear(places)
            write_status(places, None)
        self._places = places
        return flags

    def _with_timings_saved(self, flags: PresmokeOptions) -> PresmokeOptions:
        """The timings may be those of the last run in the very folder that is to be cleared."""
        if not (named := flags.schedule_report or variable("SCHEDULE_REPORT")):
            return flags
        from npuflow.records.timing_files import timing_files  # off the path to the first case

        source = Path(named)
        folders = [Path(f).resolve() for f in (variable("OUT_ROOT"), flags.results) if f]
        if not any(source.resolve().is_relative_to(folder) for folder in folders):
            return flags
        saved = Path(self._stack.enter_context(tempfile.TemporaryDirectory()), source.name or "run")
        with suppress(InputError, OSError):  # the run says what is wrong with it
            for file in timing_files(source):
                copy = saved / file.relative_to(source)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
            return flags.model_copy(update={"schedule_report": saved})
        return flags


def _run(
    root: Path,
    options: PresmokeOptions,
    cards: Cards,
    places: Places,
    no_prefect: bool,
    runs: ExitStack,
) -> Attempts:
    """The run, and then one on each retry card for as long as a timeout stands."""

    def run(**changes: Any) -> None:
        changed = options.model_copy(update=changes)
        attempts.add(runs.enter_context(shown_run(root, changed, no_prefect)))
        _on_signals(_stop)  # the run's event loop has put the default handlers back

    attempts = Attempts()
    run(results=places.own(), cards=",".join(cards.main))
    for number, card in enumerate(cards.retry, start=1):
        if attempts.stop or not (again := attempts.to_retry()):
            break
        try:
            notify(f"Retrying what timed out on card {cards.logical[card]}.")
            run(results=places.own(number), cards=card, exact_filter=again, **_AS_A_RETRY)
        except (NpuflowError, _Stopped) as error:
            notify(f"The retry ended early: {error}")
            attempts.abandon(str(error), error.exit_code)
    return attempts


_AS_A_RETRY = {
    "schedule": "auto",
    **dict.fromkeys(("schedule_file", "export_schedule", "max_failures", "shard")),
    **dict.fromkeys(("strict_schedule", "empty_vendors", "resume", "rerun_failed"), False),
    **{name: list[str]() for name in ("filter", "exclude")},
}


def _folder_cards(options: PresmokeOptions, cards: Cards) -> tuple[str, ...]:
    """Where presmoke would use one card, callers look in one folder, though we use them all."""
    partial = any([*options.filter, *options.exact_filter, *options.exclude])
    whole = options.modes == "npu" and options.stages == "all" and not (partial or options.dry_run)
    return cards.main if whole else cards.main[:1]


def _set_up_state(places: Places, resume: bool) -> None:
    """An install stamp from an earlier run would tell cases that a package is still there."""
    if not variable("PRESMOKE_SHARED_STATE_DIR"):
        os.environ["PRESMOKE_SHARED_STATE_DIR"] = str(places.state)
        if not resume:
            clear_state(places)
    with _folder_named():
        Path(os.environ["PRESMOKE_SHARED_STATE_DIR"]).mkdir(parents=True, exist_ok=True)


@contextmanager
def _folder_named() -> Iterator[None]:
    try:
        yield
    except (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError) as error:
        raise InputError(
            f"{error.filename}: {error.strerror}. Name folders where you may write, in OUT_ROOT, "
            "--results and --log-dir."
        ) from None


def _on_signals(handler: Any) -> None:
    for number in _SIGNALS:
        # Under nohup, HUP is ignored from the start and must stay so.
        if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, handler)


def _stop(number: int, _frame: object) -> None:
    raise _Stopped(number)
