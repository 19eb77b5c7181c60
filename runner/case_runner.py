"""The live part of a run: its supervisors, its signals, its `prepare` commands, its pipeline."""

import asyncio
import gc
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from npuflow.processes.commands import Command, Supervisor
from npuflow.processes.signals import on_stop_signals
from npuflow.records.events import CaseEnded, Notice, Outcome, RunEnded, RunResumed, Stop
from npuflow.records.journal import JOURNAL_NAME
from npuflow.records.record import Record
from npuflow.runner.flow_link import FlowLink
from npuflow.runner.options import RunOptions
from npuflow.runner.pipeline import Pipeline
from npuflow.runner.plan import Notify, RunPlan, RunSetup
from npuflow.runner.recorder import Listener, Recorder
from npuflow.runner.results_folder import PREPARE_LOG
from npuflow.runner.slots import Slot, make_slots
from npuflow.runner.stage import LOGS


class CaseRunner:
    def __init__(
        self,
        setup: RunSetup,
        planned: RunPlan,
        options: RunOptions,
        flow: FlowLink,
        held_fds: Sequence[int],
        notify: Notify,
    ) -> None:
        self._setup = setup
        self._planned = planned
        self._options = options
        self._flow = flow
        self._held_fds = held_fds
        self._notify_early = notify
        self._recorder: Recorder | None = None
        self._pipeline: Pipeline | None = None
        self._stop: Stop | None = None
        self._stopped = asyncio.Event()
        self._loop: asyncio.AbstractEventLoop | None = None

    @contextmanager
    def taking_signals(self) -> Iterator[None]:
        """A signal stops the run. Once that is over, as its reports are written, it is ignored."""
        handlers = on_stop_signals(self._signalled)
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def run(
        self, record: Record, resumed: bool, listener: Listener, notices: Sequence[str]
    ) -> Record:
        """Return the finished record. `notices` are what was said before the journal opened."""
        gc.freeze()  # a collection over a large suite would pause a hand-off
        return asyncio.run(self._guarded(record, resumed, listener, notices))

    async def _guarded(
        self, record: Record, resumed: bool, listener: Listener, notices: Sequence[str]
    ) -> Record:
        """An error in a callback ends the run; asyncio would log it and leave the run hung."""
        loop = self._loop = asyncio.get_running_loop()
        errors: list[BaseException] = []
        main = loop.create_task(self._run(record, resumed, listener, notices))

        def fail(_: object, context: dict[str, Any]) -> None:
            errors.append(context.get("exception") or RuntimeError(context["message"]))
            main.cancel()

        loop.set_exception_handler(fail)
        try:
            return await main
        except asyncio.CancelledError:
            raise errors[0] from None

    async def _run(
        self, record: Record, resumed: bool, listener: Listener, notices: Sequence[str]
    ) -> Record:
        setup, options = self._setup, self._options
        self._cpu = Supervisor(setup.environ, exclusive=False, held_fds=self._held_fds)
        slots = make_slots(
            () if options.dry_run else setup.cards,
            setup.pools.slots,
            options.priority,
            f"npuflow run {setup.suite.name}",
            setup.environ,
            self._held_fds,
        )
        supervisors = [self._cpu, *(slot.supervisor for slot in slots)]
        try:
            for supervisor in supervisors:
                supervisor.connect()
            if not options.dry_run and not any(case.stages for case in record.cases.values()):
                await self._prepare(record.folder)
            if self._stop:
                self._stopped.set()
            attached = asyncio.create_task(self._flow.attach(self._halt, self._notify))
            stopped = asyncio.create_task(self._stopped.wait())
            await asyncio.wait((attached, stopped), return_when=asyncio.FIRST_COMPLETED)
            return await self._record(self._open(record, resumed, listener, notices), slots)
        finally:
            self._loop = self._pipeline = None
            for supervisor in supervisors:
                supervisor.hang_up()
            for supervisor in supervisors:
                supervisor.wait()
            for slot in slots:
                slot.lock.close()

    async def _prepare(self, results: Path) -> None:
        suite, log = self._setup.suite, results / LOGS / PREPARE_LOG
        for shell in suite.prepare:
            if self._stop:
                return
            self._notify(f"Preparing: {shell}")
            if rc := (await self._cpu.run(Command(shell, suite.folder, log, append=True))).rc:
                self._halt(Stop(f"prepare failed with exit {rc}: {shell}; see {log}", 1))

    def _open(
        self, record: Record, resumed: bool, listener: Listener, notices: Sequence[str]
    ) -> Recorder:
        now = datetime.now().astimezone()
        if not resumed:
            record = Record(record.folder, replace(record.start, started_at=now))
        recorder = self._recorder = Recorder(record, listener)
        offset = (record.folder / JOURNAL_NAME).stat().st_size
        at_s = record.now_s
        recorder.add(RunResumed(at_s=at_s, resumed_at=now) if resumed else record.start)
        for message in notices:
            recorder.add(Notice(at_s=at_s, message=message), is_news=False)
        skipped = dict(self._planned.skipped)
        if self._options.dry_run:
            skipped |= dict.fromkeys(record.start.order, "dry-run")
        for case, reason in skipped.items():
            outcome = Outcome.BLOCKED if reason.startswith("prerequisite ") else Outcome.SKIPPED
            recorder.add(CaseEnded(at_s=at_s, case=case, outcome=outcome, reason=reason))
        recorder.flush()
        self._flow.follow(record.folder, offset)
        return recorder

    async def _record(self, recorder: Recorder, slots: Sequence[Slot]) -> Record:
        stop = self._stop
        if not stop and not self._options.dry_run:
            self._pipeline = Pipeline(
                self._setup,
                self._planned,
                self._options,
                recorder,
                slots,
                self._cpu,
                self._flow,
            )
            stop = await self._pipeline.run()
        finished_at = datetime.now().astimezone()
        recorder.add(
            RunEnded(at_s=recorder.now_s(), finished_at=finished_at, stop=stop or recorder.fault)
        )
        recorder.close()
        self._recorder = None
        return recorder.record

    def _signalled(self, number: int, _: object) -> None:
        why = Stop(f"stopped by {signal.Signals(number).name}", 128 + number)
        if self._loop:
            self._loop.call_soon_threadsafe(self._halt, why)
        else:
            self._stop = self._stop or why

    def _halt(self, why: Stop) -> None:
        if self._pipeline:
            self._pipeline.stop(why)
        elif self._loop:
            self._stop = self._stop or why
            self._stopped.set()
            self._cpu.stop_all()

    def _notify(self, message: str) -> None:
        if self._recorder:
            self._recorder.notify(message)
        else:
            self._notify_early(message)
