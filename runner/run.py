"""One run of a suite on this host, from the options to the reports."""

import itertools
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from npuflow.devices.locks import FolderLock
from npuflow.processes.commands import start_fork_server
from npuflow.records.journal import JOURNAL_NAME, read_record
from npuflow.records.layout import LOGS, PREPARE_LOG, WORK
from npuflow.records.record import Record
from npuflow.reports.writer import write_reports
from npuflow.runner.execution.case_runner import CaseRunner
from npuflow.runner.execution.resources import Resources
from npuflow.runner.flow.link import FlowLink
from npuflow.runner.options import RunOptions
from npuflow.runner.planning.plan import plan_cases
from npuflow.runner.results.folder import removing_empty_work_dirs, results_folder, set_aside
from npuflow.runner.results.recorder import Listener
from npuflow.runner.results.start_event import start_event
from npuflow.runner.selection.listing import with_entries_listed
from npuflow.runner.selection.repeat import for_repeats, with_repeats
from npuflow.runner.selection.resume import (
    check_unchanged,
    earlier_run,
    failures_of,
    rest_of,
    with_kept,
)
from npuflow.runner.selection.shards import after_earlier, share_of
from npuflow.runner.setup import RunSetup, fitted, set_up
from npuflow.suites.errors import MachineError
from npuflow.suites.fingerprint import suite_fingerprint
from npuflow.suites.messages import Notify
from npuflow.suites.suite import Suite

if TYPE_CHECKING:
    from npuflow.reports.explanation import Explanation

# The user's wait for a process's first run began before the imports, which are all CPU time.
_BEGINNINGS = itertools.chain([time.monotonic() - time.process_time()], iter(time.monotonic, None))


@dataclass(frozen=True, slots=True)
class RunResult:
    record: Record
    explanation: "Explanation"


def run_suite(
    target: Path | Suite,
    options: RunOptions,
    flow: FlowLink,
    listener: Listener,
    notify: Notify,
    reading: ExitStack | None = None,
    adjust: Callable[[RunSetup], RunSetup] = lambda setup: setup,
) -> RunResult:
    """`notify` hears what is said before and after the journal's time; `listener`, its events.

    No other run gets the results folder until `reading` closes, for the flow reads it after us.
    `adjust` may change the cases, once they are selected.
    """
    with ExitStack() as held:
        return _HostRun(options, flow, notify, held, reading or held).carry_out(
            target, listener, adjust
        )


class _HostRun:
    """Nothing is written and no command starts until all input has been accepted. The exception
    is a suite with entries, whose tests can be listed only after `prepare`."""

    def __init__(
        self,
        options: RunOptions,
        flow: FlowLink,
        notify: Notify,
        held: ExitStack,
        reading: ExitStack,
    ) -> None:
        self._began_s = next(_BEGINNINGS)
        self._options = for_repeats(options)
        self._flow = flow
        self._notify_only = notify
        self._held = held
        self._reading = reading
        self._notices: list[str] = []
        self._held_fds: list[int] = []
        self._resumed: Record | None = None
        self._has_journal = False
        self._fork_server = start_fork_server()  # it loads while the suite is read and planned
        held.callback(self._fork_server.end_if_unused)

    def carry_out(
        self, target: Path | Suite, listener: Listener, adjust: Callable[[RunSetup], RunSetup]
    ) -> RunResult:
        if earlier := earlier_run(target, self._options):
            self._options = with_kept(earlier, after_earlier(earlier, self._options))
        options = self._options
        setup = set_up(target, options, self._notify, count_only=options.dry_run)
        suite = setup.suite
        version = suite_fingerprint(suite)
        if not options.dry_run:
            self._held_fds += self._held.enter_context(self._locked(suite.folder, suite))
        setup.git.check_status(self._notify)
        if earlier and options.resume:
            self._resumed = read_record(earlier.folder)  # it may have gone on while we waited
            check_unchanged(self._resumed, suite, setup.git.head.commit)

        if suite.entries:
            setup = self._listed(setup, self._resumed or earlier)
        if self._resumed:
            setup = rest_of(self._resumed, setup, options)
        elif earlier:
            setup = failures_of(earlier, setup)
        setup, shard = share_of(setup, options, self._notify)
        setup = adjust(with_repeats(fitted(setup, options), options))
        self._flow.begin({"suite": suite.name, "path": str(suite.path), "cases": len(setup.cases)})
        planned = plan_cases(setup, options, self._notify)

        with self._writing():
            if not suite.entries:
                self._take_resources(setup)
            self._lay_out_results(suite)
            record = self._resumed or Record(
                self._folder, start_event(setup, planned, options, version, shard=shard)
            )
            self._has_journal = True
            began_s = None if self._resumed else self._began_s
            record = self._runner.run(setup, planned, record, listener, self._notices, began_s)
            with nullcontext() if record.stop else removing_empty_work_dirs(self._folder):
                explanation = write_reports(record)
            for executor in () if options.dry_run else setup.executors.values():
                executor.reports_written(self._folder)
        if planned.history and not options.dry_run:
            planned.history.add(record)
        return RunResult(record, explanation)

    def _listed(self, setup: RunSetup, earlier: Record | None) -> RunSetup:
        with self._writing():
            self._take_resources(setup)
            self._prepare(setup.suite, self._resources.scratch / PREPARE_LOG)
        if self._resources.stop:
            return setup
        will_run = not self._options.dry_run
        return with_entries_listed(
            setup, self._options, self._resources, self._notify, will_run=will_run, earlier=earlier
        )

    def _take_resources(self, setup: RunSetup) -> None:
        suite, options = setup.suite, self._options
        self._folder = self._resumed.folder if self._resumed else results_folder(options.results)
        if not options.results:
            self._held.callback(_remove_if_empty, self._folder)
        if self._folder.resolve() != suite.folder.resolve():
            self._held_fds += self._reading.enter_context(self._locked(self._folder, suite))
        with_cards = not options.dry_run or bool(suite.entries)
        self._resources = self._held.enter_context(
            Resources(
                setup,
                priority=options.priority,
                held_fds=self._held_fds,
                with_cards=with_cards,
                fork_server=self._fork_server,
            )
        )
        self._runner = CaseRunner(self._resources, options, self._flow, self._notify)

    def _lay_out_results(self, suite: Suite) -> None:
        if not self._resumed:
            set_aside(self._folder)
        for name in (LOGS, WORK):
            (self._folder / name).mkdir(exist_ok=True)
        log = self._folder / LOGS / PREPARE_LOG
        if not suite.entries:
            self._prepare(suite, log)
        elif (early_log := self._resources.scratch / PREPARE_LOG).exists():
            shutil.copyfile(early_log, log)

    def _prepare(self, suite: Suite, log: Path) -> None:
        has_begun = self._resumed and any(case.stages for case in self._resumed.cases.values())
        if not self._options.dry_run and not has_begun:
            self._runner.prepare(suite, self._folder, log)

    def _notify(self, message: str) -> None:
        self._notices.append(message)
        self._notify_only(message)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            can_resume = self._has_journal and (self._folder / JOURNAL_NAME).is_file()
            fix = "--resume continues the run" if can_resume else "start the run again"
            raise MachineError(
                f"Cannot write {error.filename or 'the results'}: {error.strerror}. "
                f"Once that is fixed, {fix}."
            ) from error

    @contextmanager
    def _locked(self, folder: Path, suite: Suite) -> Iterator[tuple[int, ...]]:
        """Two runs in one folder would overwrite each other's builds, or results."""
        with closing(FolderLock(folder, f"{suite.name}, process {os.getpid()}")) as lock:
            lock.acquire(folder, self._notify_only)
            yield lock.fds


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
