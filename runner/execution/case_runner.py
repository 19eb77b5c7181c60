"""The live part of a run: its `prepare` commands, its journal and its pipeline."""

import gc
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from npuflow.processes.commands import Command
from npuflow.records.events import CaseEnded, Notice, RunEnded, RunResumed, Stop
from npuflow.records.layout import LOGS, PREPARE_LOG
from npuflow.records.outcomes import Outcome
from npuflow.records.record import Record
from npuflow.runner.execution.pipeline import Pipeline
from npuflow.runner.execution.resources import Resources
from npuflow.runner.flow.link import FlowLink
from npuflow.runner.options import RunOptions
from npuflow.runner.planning.plan import RunPlan
from npuflow.runner.results.code_witness import CodeWitness
from npuflow.runner.results.recorder import Listener, Recorder
from npuflow.runner.setup import RunSetup
from npuflow.sources.shell import in_shell_of
from npuflow.suites.blocking import with_skips_spread
from npuflow.suites.messages import Notify
from npuflow.suites.suite import Suite


class CaseRunner:
    def __init__(
        self, resources: Resources, options: RunOptions, flow: FlowLink, notify: Notify
    ) -> None:
        self._resources = resources
        self._options = options
        self._flow = flow
        self._notify_early = notify
        self._recorder: Recorder | None = None
        self._prepare_s = 0.0

    def prepare(self, suite: Suite, results: Path, log: Path) -> None:
        """`log` is in `results`, or will be moved there. A failure stops the run."""
        started_s = time.monotonic()
        for shell in suite.prepare:
            if self._resources.stop:
                break
            self._notify(f"Preparing: {shell}")
            command = in_shell_of(suite, Command(shell, suite.folder, log, append=True))
            if rc := self._resources.run(self._resources.cpu.run(command)).rc:
                where = results / LOGS / PREPARE_LOG
                self._resources.halt(
                    Stop(f"prepare failed with exit {rc}: {shell}; see {where}", 1)
                )
        self._prepare_s = time.monotonic() - started_s

    def run(
        self,
        setup: RunSetup,
        planned: RunPlan,
        record: Record,
        listener: Listener,
        notices: Sequence[str],
        began_s: float | None,
    ) -> Record:
        """Return the finished record. `notices` are what was said before the journal opened.

        `began_s` is when the user asked for a new run. A resumed run has none.
        """
        resources = self._resources
        gc.freeze()  # a collection over a large suite would pause a hand-off
        attach = self._flow.attach(resources.halt, self._notify, resources.pause, resources.resume)
        resources.run(resources.unless_stopped(attach))
        recorder = self._recorder = self._open(setup, record, listener, began_s)
        for message in notices:
            recorder.add(Notice(at_s=record.now_s, message=message), is_news=False)
        self._end_skipped(setup, recorder)
        recorder.flush()
        self._flow.follow(recorder.record)
        stop, code = resources.stop, CodeWitness(setup.git, recorder)
        if not stop and not self._options.dry_run:
            stop = resources.run(self._drive(setup, planned, recorder, code))
            for message in planned.known_failures.notices(recorder.record):
                recorder.notify(message)
        stop = code.conclude(stop) or recorder.fault
        at_s, finished_at = recorder.now_s(), datetime.now().astimezone()
        dirty = setup.git.dirty() is not False
        recorder.add(RunEnded(at_s=at_s, finished_at=finished_at, stop=stop, dirty=dirty))
        recorder.close()
        self._recorder = None
        resources.release()
        recorder.check_folder()
        return recorder.record

    async def _drive(
        self, setup: RunSetup, planned: RunPlan, recorder: Recorder, code: CodeWitness
    ) -> Stop | None:
        if self._resources.stop:  # a signal came while the journal was opened
            return self._resources.stop
        code.record_edits_when_found()
        pipeline = Pipeline(setup, planned, self._options, recorder, self._resources, self._flow)
        self._resources.on_stop = pipeline.stop
        return await pipeline.run()

    def _open(
        self, setup: RunSetup, record: Record, listener: Listener, began_s: float | None
    ) -> Recorder:
        now = datetime.now().astimezone()
        if began_s is not None:
            setup_s, prepare_s = time.monotonic() - began_s, self._prepare_s
            start = replace(record.start, started_at=now, setup_s=setup_s, prepare_s=prepare_s)
            record = Record(record.folder, start)
        recorder = Recorder(record, listener)
        again = tuple(case.id for case in setup.cases if record.cases[case.id].ended)
        resumed = RunResumed(at_s=record.now_s, resumed_at=now, reopened=again)
        recorder.add(resumed if began_s is None else record.start)
        return recorder

    def _end_skipped(self, setup: RunSetup, recorder: Recorder) -> None:
        for case in with_skips_spread(setup.cases):
            if reason := case.skip or ("dry-run" if self._options.dry_run else None):
                recorder.add(
                    CaseEnded(
                        at_s=recorder.record.now_s,
                        case=case.id,
                        outcome=Outcome.BLOCKED if case.blocked_by else Outcome.SKIPPED,
                        reason=reason,
                        blocked_by=case.blocked_by,
                    )
                )

    def _notify(self, message: str) -> None:
        if self._recorder:
            self._recorder.notify(message)
        else:
            self._notify_early(message)
