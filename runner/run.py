"""One run of a suite on this host, from the options to the reports."""

import itertools
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from npuflow.history.device_needs import remember_device_needs
from npuflow.processes.commands import start_fork_server
from npuflow.records.journal import JOURNAL_NAME, read_record
from npuflow.records.layout import LOGS, PREPARE_LOG, WORK
from npuflow.records.outcomes import Status
from npuflow.records.record import Record
from npuflow.reports.writer import write_reports
from npuflow.runner.execution.case_runner import CaseRunner
from npuflow.runner.execution.resources import Resources
from npuflow.runner.flow.link import FlowLink
from npuflow.runner.options import RunOptions
from npuflow.runner.planning.plan import plan_cases
from npuflow.runner.results.folder import removing_empty_work_dirs
from npuflow.runner.results.ownership import OwnedFolder, locked, no_earlier_run
from npuflow.runner.results.recorder import Listener
from npuflow.runner.results.start_event import start_event
from npuflow.runner.selection.listing import with_entries_listed
from npuflow.runner.selection.repeat import for_repeats, with_repeats
from npuflow.runner.selection.resume import (
    check_flags,
    check_unchanged,
    failures_of,
    rest_of,
    with_kept,
)
from npuflow.runner.selection.same_code import outdated_passes
from npuflow.runner.selection.shards import after_earlier, share_of
from npuflow.runner.setup import RunSetup, fitted, set_up
from npuflow.suites.errors import MachineError
from npuflow.suites.fingerprint import suite_fingerprint
from npuflow.suites.frozen import frozen
from npuflow.suites.messages import Notify
from npuflow.suites.suite import Suite

if TYPE_CHECKING:
    from npuflow.reports.explanation import Explanation

# The user's wait for a process's first run began before the imports, which are all CPU time.
_BEGINNINGS = itertools.chain([time.monotonic() - time.process_time()], iter(time.monotonic, None))


@frozen()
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
        return _HostRun(target, options, flow, notify, held, reading or held).carry_out(
            listener, adjust
        )


class _HostRun:
    """No command starts until all input has been accepted. The exception is a suite with entries,
    whose tests can be listed only after `prepare`."""

    def __init__(
        self,
        target: Path | Suite,
        options: RunOptions,
        flow: FlowLink,
        notify: Notify,
        held: ExitStack,
        reading: ExitStack,
    ) -> None:
        self._began_s = next(_BEGINNINGS)
        self._target = target
        self._flow = flow
        self._notify_only = notify
        self._held = held
        self._notices: list[str] = []
        self._has_journal = False
        self._fork_server = start_fork_server()  # it loads while the suite is read and planned
        held.callback(self._fork_server.end_if_unused)
        check_flags(options)
        options = for_repeats(options)
        with self._writing():
            self._results = OwnedFolder(target, options, reading, notify)
            held.enter_context(self._results.writing())
        self._folder, self._resumed = self._results.path, self._results.resumed
        self._held_fds = list(self._results.lock_fds)
        if self._resumed:
            options = with_kept(self._resumed, after_earlier(self._resumed, options))
        if options.schedule_report:
            timings = self._results.moved(options.schedule_report)
            options = options.model_copy(update={"schedule_report": timings})
        self._options = options

    def carry_out(self, listener: Listener, adjust: Callable[[RunSetup], RunSetup]) -> RunResult:
        setup = set_up(self._target, self._options, self._notify, count_only=self._options.dry_run)
        suite, fingerprint = setup.suite, suite_fingerprint(setup.suite)
        if not self._options.dry_run and self._folder.resolve() != suite.folder.resolve():
            lock = locked(suite.folder, suite.name, self._notify_only)
            self._held_fds += self._held.enter_context(lock)
        setup.git.look_for_edits(self._notify)
        setup, options = self._selected(setup), self._options
        setup, shard = share_of(setup, options, self._notify)
        setup = adjust(with_repeats(fitted(setup, options), options))
        self._flow.begin({"suite": suite.name, "path": str(suite.path), "cases": len(setup.cases)})
        planned = plan_cases(setup, options, self._notify)
        selected, setup = setup.cases, planned.setup

        with self._writing():
            if not suite.entries:
                self._take_resources(setup)
            self._lay_out_results(setup)
            record = self._resumed or Record(
                self._folder, start_event(setup, planned, options, fingerprint, shard=shard)
            )
            self._has_journal = True
            began_s = None if self._resumed else self._began_s
            record = self._runner.run(setup, planned, record, listener, self._notices, began_s)
            self._results.ended(record)
            if planned.history and not options.dry_run:
                remember_device_needs(planned.history, record)
                if record.left_out and not record.stop:
                    from npuflow.runner.planning.budget import remember_left_out

                    remember_left_out(planned.history, selected, planned.past)
                planned.history.add(record)
            with nullcontext() if record.stop else removing_empty_work_dirs(self._folder):
                explanation = write_reports(record, has_just_ended=True)
        return RunResult(record, explanation)

    def _selected(self, setup: RunSetup) -> RunSetup:
        """With its tests listed. After an earlier run, it has only what that one left to do."""
        resumed, results = self._resumed, self._results
        with self._writing():
            earlier_folder = results.inherit(setup.suite)
        earlier: dict[str, Status] | None = None
        outdated: set[str] = set()
        if resumed:
            check_unchanged(resumed, setup.suite)
            outdated = outdated_passes(resumed, setup.git, self._notify)
            earlier = {name: case.status for name, case in resumed.cases.items()}
        elif self._options.rerun_failed:
            if earlier_folder is None:
                raise no_earlier_run(self._options)
            if self._options.shard:
                self._options = after_earlier(read_record(earlier_folder), self._options)
            earlier = dict.fromkeys(results.unfixed, "FAIL")
        setup = self._isolated(setup)
        if setup.suite.entries:
            setup = self._listed(setup, earlier)
            if self._resources.stop and not setup.executors:
                results.stopped_before_listing()
        results.listed(setup.suite.cases)
        if resumed:
            return rest_of(resumed, setup, self._options, outdated)
        return failures_of(results.unfixed, setup) if self._options.rerun_failed else setup

    def _isolated(self, setup: RunSetup) -> RunSetup:
        if not (isolation := setup.git.isolation):
            return setup
        with self._writing():
            environ = isolation.environment(setup.environ)
            suite, cases = isolation.suite(setup.suite), isolation.cases(setup.cases)
        return replace(setup, environ=environ, suite=suite, cases=cases)

    def _listed(self, setup: RunSetup, earlier: Mapping[str, Status] | None) -> RunSetup:
        with self._writing():
            self._take_resources(setup)
            self._prepare(setup, self._resources.scratch / PREPARE_LOG)
        if self._resources.stop:
            return setup
        will_run = not self._options.dry_run
        return with_entries_listed(
            setup, self._options, self._resources, self._notify, will_run=will_run, earlier=earlier
        )

    def _take_resources(self, setup: RunSetup) -> None:
        self._results.is_used = True
        with_cards = not self._options.dry_run or bool(setup.suite.entries)
        self._resources = self._held.enter_context(
            Resources(
                setup,
                priority=self._options.priority,
                held_fds=self._held_fds,
                with_cards=with_cards,
                fork_server=self._fork_server,
            )
        )
        self._runner = CaseRunner(self._resources, self._options, self._flow, self._notify)

    def _lay_out_results(self, setup: RunSetup) -> None:
        for name in (LOGS, WORK):
            (self._folder / name).mkdir(exist_ok=True)
        log = self._folder / LOGS / PREPARE_LOG
        if not setup.suite.entries:
            self._prepare(setup, log)
        elif (early_log := self._resources.scratch / PREPARE_LOG).exists():
            shutil.copyfile(early_log, log)

    def _prepare(self, setup: RunSetup, log: Path) -> None:
        has_begun = self._resumed and any(case.stages for case in self._resumed.cases.values())
        if setup.suite.prepare and not self._options.dry_run and not has_begun:
            self._runner.prepare(setup.suite, self._folder, log)
            if not self._resumed:
                setup.git.follow_head(self._notify)
        if setup.git.isolation:  # those that `prepare` has not made
            setup.git.isolation.borrow_environments(setup.suite.folder)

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
