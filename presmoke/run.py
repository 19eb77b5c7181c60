"""One call of `npuflow presmoke`: the main run, those on `RETRY_CARDS`, and the files."""

import signal
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from npuflow.presmoke.cards import Cards, choose_cards
from npuflow.presmoke.options import PresmokeOptions
from npuflow.presmoke.output.attempts import Attempts
from npuflow.presmoke.output.folders import OutputFolders
from npuflow.presmoke.output.writer import RunDetails, write_outputs
from npuflow.presmoke.output_lock import OutputLock, explaining_folder_errors, set_up_state
from npuflow.presmoke.variables import (
    card_request,
    find_root,
    new_out_root,
    refuse_beside_presmoke,
    variable,
    with_variables,
)
from npuflow.processes.signals import Stopped, on_stop_signals, raise_stopped
from npuflow.records.record import Record
from npuflow.sources.presmoke.host import cann_script
from npuflow.suites.errors import InputError, NpuflowError
from npuflow.suites.messages import Notify

RunTree = Callable[[Path, PresmokeOptions], AbstractContextManager[Record]]
"""Carries out one run. Leaving its block waits until Prefect has recorded that run."""

_AS_A_RETRY = {
    "schedule": "auto",
    **dict.fromkeys(("schedule_file", "export_schedule", "max_failures", "shard", "budget")),
    **dict.fromkeys(("strict_schedule", "empty_vendors", "resume", "rerun_failed"), False),
    **{name: list[str]() for name in ("filter", "exclude")},
}


def run_presmoke(
    flags: PresmokeOptions,
    lock: OutputLock,
    run_tree: RunTree,
    notify: Notify,
    reported: Callable[[Path], None],
) -> int:
    """Return the exit code. `reported` gets the final report as soon as it is written."""
    flags = lock.acquire(flags)
    options, root = with_variables(flags), find_root()
    if not lock.outputs:
        if options.resume or options.rerun_failed:
            raise InputError("--resume and --rerun-failed need that run's folder in OUT_ROOT.")
        with explaining_folder_errors():
            lock.acquire(flags, new_out_root(root, str(options.arch)))
    assert lock.outputs
    if flags.strict_schedule and not options.strict_schedule:
        notify("--strict-schedule has no effect with a filter, or without --schedule fixed.")
    if options.empty_vendors and _is_filtered(options):
        notify("--empty-vendors has no effect with a filter, as in presmoke.")
        options = options.model_copy(update={"empty_vendors": False})
    outputs = replace(lock.outputs, report_format=options.report_format)
    if not options.dry_run:
        refuse_beside_presmoke(root)
        set_up_state(outputs, options.resume)
        if (named := variable("ASCEND_HOME_DIR")) and not cann_script():
            notify(f"{named} has no set_env.sh, so cases get this environment as it is.")
    cards = choose_cards(root, options, card_request(), notify)
    presmokes_cards = _cards_presmoke_would_use(options, cards)
    _compare_jobs(options, len(presmokes_cards), notify)
    started_s, before = time.monotonic(), cards.snapshot()
    with ExitStack() as runs:

        def run(**changes: Any) -> Record:
            return runs.enter_context(run_tree(root, options.model_copy(update=changes)))

        attempts = _run_with_retries(run, cards, outputs, notify)
        on_stop_signals(signal.SIG_IGN)  # the verdict stands, and its files are moments away
        details = RunDetails(
            cards=presmokes_cards,
            logical=cards.logical,
            asked=options.model_dump(),
            elapsed_s=time.monotonic() - started_s,
            smi=(before, cards.snapshot()),
        )
        write_outputs(outputs, attempts, details)
        reported(outputs.out_root / "FINAL_REPORT.md")
        with suppress(Stopped):  # only the wait for Prefect is cut short
            on_stop_signals(raise_stopped)
            runs.close()
        on_stop_signals(signal.SIG_IGN)
    return attempts.exit_code


def _run_with_retries(
    run: Callable[..., Record], cards: Cards, outputs: OutputFolders, notify: Notify
) -> Attempts:
    """The run, and then one on each retry card for as long as a timeout stands."""
    attempts = Attempts()
    attempts.add(run(results=outputs.run_folder(), cards=",".join(cards.main)))
    for number, card in enumerate(cards.retry, start=1):
        if attempts.stop or not (again := attempts.to_retry()):
            break
        try:
            notify(f"Retrying what timed out on card {cards.logical[card]}.")
            results = outputs.run_folder(number)
            attempts.add(run(results=results, cards=card, exact_filter=again, **_AS_A_RETRY))
        except (NpuflowError, Stopped) as error:
            notify(f"The retry ended early: {error}")
            attempts.abandon(str(error), error.exit_code)
    return attempts


def _is_filtered(options: PresmokeOptions) -> bool:
    """Such a run may need the packages that the cases which it leaves out have installed."""
    filters = (options.filter, options.exact_filter, options.tag, options.changed_since)
    return any(filters) or bool(options.budget) or options.rerun_failed


def _cards_presmoke_would_use(options: PresmokeOptions, cards: Cards) -> tuple[str, ...]:
    """Where presmoke would use one card, callers look in one folder, though we use them all."""
    partial = any([*options.filter, *options.exact_filter, *options.exclude])
    whole = options.modes == "npu" and options.stages == "all" and not (partial or options.dry_run)
    return cards.main if whole else cards.main[:1]


def _compare_jobs(options: PresmokeOptions, cards: int, notify: Notify) -> None:
    one_process_a_card = (variable("PRESMOKE_MULTI_CARD_MODE") or "fixed") == "fixed"
    if cards > 1 and options.jobs != "auto" and one_process_a_card:
        notify(
            f"JOBS={options.jobs} means {options.jobs} builds in all here, and for each card in "
            f"presmoke. On these {cards} cards, JOBS={int(options.jobs) * cards} matches presmoke."
        )
