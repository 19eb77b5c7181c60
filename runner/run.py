"""One run of a suite on this host, from the options to the reports."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from npuflow.devices.locks import FolderLock
from npuflow.records.journal import read_record
from npuflow.records.record import Record
from npuflow.reports.explanation import Explanation, explain
from npuflow.reports.writer import write_reports
from npuflow.runner.case_runner import CaseRunner
from npuflow.runner.flow_link import FlowLink
from npuflow.runner.options import RunOptions
from npuflow.runner.plan import Notify, RunSetup, plan_cases, set_up
from npuflow.runner.recorder import Listener
from npuflow.runner.results_folder import (
    earlier_results,
    remove_empty_work_dirs,
    results_folder,
    set_aside,
)
from npuflow.runner.resume import failures_of, rest_of
from npuflow.runner.shards import after_earlier, share_of
from npuflow.runner.stage import LOGS, WORK
from npuflow.runner.start_event import commit_of, start_event
from npuflow.sources.registry import locate_suite
from npuflow.suites.case import Timeout
from npuflow.suites.errors import InputError, MachineError
from npuflow.suites.quantities import parse_seconds
from npuflow.suites.selection import suite_fingerprint


@dataclass(frozen=True, slots=True)
class RunResult:
    record: Record
    explanation: Explanation


def run_suite(
    path: Path,
    options: RunOptions,
    flow: FlowLink,
    listener: Listener,
    notify: Notify,
    reading: ExitStack | None = None,
) -> RunResult:
    """`notify` hears what is said before and after the journal's time; `listener`, its events.

    No other run gets the results folder until `reading` closes, for the flow reads it after us.
    """
    notices: list[str] = []

    def notify_and_keep(message: str) -> None:
        notices.append(message)
        notify(message)

    with ExitStack() as locks:
        earlier = _earlier_run(path, options)
        if earlier:
            options = after_earlier(earlier, options)
        if earlier and options.resume:
            options = _on_the_same_cards(earlier, options)
        setup = set_up(path, options, notify_and_keep, count_only=options.dry_run)
        suite = setup.suite
        version = suite_fingerprint(suite)
        held_fds: list[int] = []
        if not options.dry_run:
            held_fds += locks.enter_context(_locked(suite.folder, suite.name, notify))
        commit = commit_of(suite.folder)
        if earlier and options.resume:
            earlier = read_record(earlier.folder)  # its runner may have gone on while we waited
            setup = rest_of(earlier, setup, version, commit)
        elif earlier:
            setup, earlier = failures_of(earlier, setup), None
        setup, shard = share_of(setup, options, notify_and_keep)

        flow.begin({"suite": suite.name, "path": str(suite.path), "cases": len(setup.cases)})
        setup = _with_timeout(setup, options.timeout)
        planned = plan_cases(setup, options, notify_and_keep)
        with _writing():
            folder = earlier.folder if earlier else results_folder(options.results)
            if folder.resolve() != suite.folder.resolve():
                held_fds += (reading or locks).enter_context(_locked(folder, suite.name, notify))
            if not earlier:
                set_aside(folder)
            for name in (LOGS, WORK):
                (folder / name).mkdir(exist_ok=True)
            record = earlier or Record(
                folder, start_event(setup, planned, options, version, commit, shard)
            )
            case_runner = CaseRunner(setup, planned, options, flow, held_fds, notify_and_keep)
            with case_runner.taking_signals():
                record = case_runner.run(record, earlier is not None, listener, notices)
                explanation = explain(record)
                write_reports(record, explanation)
        if planned.history and not options.dry_run:
            planned.history.add(record)
        if not record.stop:
            remove_empty_work_dirs(folder)
    return RunResult(record, explanation)


def _earlier_run(path: Path, options: RunOptions) -> Record | None:
    if options.resume and options.rerun_failed:
        raise InputError("--resume and --rerun-failed exclude each other. Resume first.")
    if options.resume and options.dry_run:
        raise InputError("--resume and --dry-run exclude each other.")
    if options.resume and options.results:
        return read_record(options.results.absolute())
    if options.resume or options.rerun_failed:
        return read_record(earlier_results(options.results, locate_suite(path)))
    return None


def _on_the_same_cards(earlier: Record, options: RunOptions) -> RunOptions:
    start = earlier.start
    same = {"device": start.device, "cards": ",".join(start.cards) or None}
    if start.is_presmoke:
        same |= {name: str(start.settings[name]) for name in ("arch", "modes", "make_jobs")}
    return options.model_copy(update=same)


def _with_timeout(setup: RunSetup, text: str | None) -> RunSetup:
    if text is None:
        return setup
    timeout: Timeout = "auto" if text == "auto" else parse_seconds(text)
    presmoke = setup.suite.is_presmoke  # whose runs on the CPU have a flag of their own
    cases = [
        replace(case, run_timeout=timeout) if case.uses_card or not presmoke else case
        for case in setup.cases
    ]
    return replace(setup, cases=cases)


@contextmanager
def _locked(folder: Path, suite_name: str, notify: Notify) -> Iterator[tuple[int, ...]]:
    """Two runs in one folder would overwrite each other's builds, or results."""
    with closing(FolderLock(folder, f"{suite_name}, process {os.getpid()}")) as lock:
        lock.acquire(folder, notify)
        yield lock.fds


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MachineError(
            f"Cannot write {error.filename or 'the results'}: {error.strerror}. "
            "Once that is fixed, --resume continues the run."
        ) from error
