"""Drive the dispatcher with real commands, on one event loop."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from functools import partial

from npuflow.processes.supervised import KILL_S
from npuflow.records.events import (
    Outcome,
    RunFailed,
    SlotChanged,
    SlotState,
    Spilled,
    StageStarted,
    Stop,
)
from npuflow.records.layout import log_name
from npuflow.runner.card_probe import probe, reported_fault
from npuflow.runner.case_outputs import CaseOutputs
from npuflow.runner.cleanup import Cleanup
from npuflow.runner.flow_link import FlowLink
from npuflow.runner.options import RunOptions
from npuflow.runner.plan import RunPlan
from npuflow.runner.recorder import Recorder
from npuflow.runner.resources import Resources
from npuflow.runner.result_tracker import ResultTracker
from npuflow.runner.resume import pins_of
from npuflow.runner.setup import RunSetup
from npuflow.runner.slots import POLL_S, Slot, SlotKeeper, placement_on
from npuflow.runner.stage import RunContext
from npuflow.scheduling.dispatcher import NO_SLOT, Dispatcher
from npuflow.sources.executor import Executor, Placement, StageRequest, StageResult
from npuflow.sources.shell import ShellExecutor
from npuflow.suites.case import STAGES, Case
from npuflow.suites.errors import MachineError


class Pipeline:
    """Whatever happens leads to `_advance`, which starts what it can, then writes it down."""

    def __init__(
        self,
        setup: RunSetup,
        planned: RunPlan,
        options: RunOptions,
        recorder: Recorder,
        resources: Resources,
        flow: FlowLink,
    ) -> None:
        self._setup = setup
        self._cases = planned.cases
        self._memory_bytes = planned.workload.memory_bytes
        self._recorder = recorder
        self._resources = resources
        self._cpu = Placement(resources.cpu)
        self._loop = asyncio.get_running_loop()
        record = recorder.record
        outputs = CaseOutputs(planned.baseline)
        self._context = RunContext(
            setup.suite, record.folder, planned.past, recorder.origin, outputs
        )
        self._attempts = [len(record.cases[case.id].attempts) for case in planned.cases]
        pins = pins_of(record, setup.card_ids)
        self.results = record.folder
        self._numbers = {case.id: number for number, case in enumerate(self._cases)}
        self._executors: dict[str | None, Executor] = {None: ShellExecutor(setup.suite)}
        self._executors.update(setup.executors.items())
        held = [self._numbers[case] for case in self._begin(planned)]
        self._dispatcher = Dispatcher(planned.workload, setup.pools, planned.plan, pins, held)
        self._cleanup = Cleanup(planned.cases, self._context, resources.cpu, setup.pools.jobs)
        self._results = ResultTracker(
            setup, planned, options, self._dispatcher, recorder, self._case_ended, pins
        )
        self._keeper = SlotKeeper(
            resources.slots, self._dispatcher.cards, flow, self._show, self._wake, self._leave
        )
        self._running: set[int] = set()
        self._errands: set[asyncio.Task[None]] = set()
        self._spill: tuple[int, float, int] | None = None
        self._stop: Stop | None = None
        self._over = asyncio.Event()

    async def run(self) -> Stop | None:
        """Return why the run stopped early, if it did."""
        if self._setup.device != "host":
            for number in range(len(self._setup.cards)):
                self._keeper.unchecked.add(number)
                self._errand(self._check_at_start(number))
        self._poll()
        await self._over.wait()
        await self._keeper.release_all()
        self._results.close()
        self._recorder.flush()
        await self._cleanup.finish()
        return self._stop

    def stop(self, why: Stop) -> None:
        """End every command. The first reason counts, and none once every case has its result."""
        if self._dispatcher.unfinished:
            self._stop = self._stop or why
        self._cleanup.stopping = True
        for executor in self._executors.values():
            executor.stop()
        for supervisor in self._resources.supervisors:
            supervisor.stop_all()
        self._wake()

    def hold(self, case_id: str) -> None:
        self._dispatcher.hold(self._numbers[case_id])

    def release(self, case_id: str) -> None:
        self._dispatcher.release(self._numbers[case_id])
        self._wake()

    def add_cases(self, placeholder: str, cases: Sequence[Case]) -> None:
        raise NotImplementedError

    def fail(self, reason: str) -> None:
        self._recorder.add(RunFailed(at_s=self._recorder.now_s(), reason=reason))

    def notify(self, message: str) -> None:
        self._recorder.notify(message)

    def _begin(self, planned: RunPlan) -> Iterator[str]:
        """Tell each executor of its cases. Yield those that start held."""
        ordered = [self._cases[number] for number in planned.plan.order]
        for entry, executor in self._executors.items():
            yield from executor.begin([case for case in ordered if case.entry == entry], self)

    def _case_ended(self, case: Case, outcome: Outcome) -> None:
        self._cleanup.case_ended(case, outcome is Outcome.PASSED)
        self._executors[case.entry].case_ended(case, outcome)

    async def _leave(self, slot: Slot) -> None:
        await asyncio.gather(
            *(executor.leave(slot.number) for executor in self._executors.values())
        )

    def _wake(self) -> None:
        self._loop.call_soon(self._advance)

    def _poll(self) -> None:
        if not self._over.is_set():
            if not self._stop:
                self._with_locks(self._keeper.poll)
            self._advance()
            self._loop.call_later(POLL_S, self._poll)

    def _with_locks(self, action: Callable[[], None]) -> None:
        """A lock file that cannot be used, as on a full disk, stops the run with its reports."""
        try:
            action()
        except MachineError as error:
            self.stop(Stop(str(error).rstrip("."), error.exit_code))

    def _advance(self) -> None:
        if self._over.is_set():
            return
        for card in self._results.pass_verdicts():
            self._keeper.borrow(card, lambda slot: self._errand(self._probe(slot)))
        if not self._stop and (why := self._results.reason_to_stop() or self._recorder.fault):
            self.stop(why)
        if not self._stop:
            for case, stage, slot in self._dispatcher.starts():
                self._start(case, stage, None if slot == NO_SLOT else self._keeper.slots[slot])
            self._with_locks(self._keeper.tend)
            if not self._running and not self._keeper.has_work() and self._results.settle():
                self._wake()
        self._note_spill()
        self._recorder.flush()
        probing = any(slot.busy for slot in self._keeper.slots)
        if not self._running and not probing and (self._stop or not self._dispatcher.unfinished):
            self._over.set()

    def _start(self, number: int, stage_number: int, slot: Slot | None) -> None:
        case, stage = self._cases[number], STAGES[stage_number]
        self._attempts[number] += stage is case.stages[0]
        started = StageStarted(
            at_s=time.monotonic() - self._recorder.origin,
            case=case.id,
            stage=stage,
            attempt=self._attempts[number],
            log=log_name(case.id, stage, self._attempts[number]),
            card=slot.card.id if slot else None,
            slot=slot.number % self._setup.pools.slots if slot else 0,
        )
        self._recorder.add(started)
        if slot:
            slot.busy = True
            self._results.triage.run_started(number, slot.card_number)
        self._running.add(number)
        request = self._context.request(case, started, placement_on([slot]) if slot else self._cpu)
        self._executors[case.entry].start(
            request, partial(self._stage_ended, number, slot, request)
        )

    def _stage_ended(
        self, case: int, slot: Slot | None, request: StageRequest, result: StageResult
    ) -> None:
        self._running.remove(case)
        result = self._context.outputs.judged(request, result)
        event = self._context.event(request, result)
        self._recorder.add(event)
        if result.machine_fault:
            self.stop(Stop(result.machine_fault, MachineError.exit_code))
        if result.survivors:
            self._survived(case, slot)
        self._results.stage_ended(case, event, result.outcome)
        if slot:
            self._with_locks(partial(self._keeper.vacate, slot))
        self._advance()

    def _survived(self, case: int, slot: Slot | None) -> None:
        what = f'a process of "{self._cases[case].id}" survived KILL for {KILL_S:g} s'
        if slot:
            slot.wedged = True
            self._results.triage.quarantine(slot.card_number, what)
        else:
            self._recorder.notify(f"On the CPU, {what}.")

    def _errand(self, work: Coroutine[None, None, None]) -> None:
        task = self._loop.create_task(work)
        self._errands.add(task)
        task.add_done_callback(lambda done: done.cancelled() or done.result())

    async def _check_at_start(self, card: int) -> None:
        if fault := await reported_fault(self._setup.cards[card], self._setup.environ):
            self._results.triage.quarantine(card, fault)
        self._keeper.unchecked.discard(card)
        self._advance()

    async def _probe(self, slot: Slot) -> None:
        fault = await probe(slot, self._context, self._setup.environ, self._recorder.notify)
        if fault or not self._stop:  # a probe that was cut short clears no card
            self._results.triage.probed(slot.card_number, fault)
        self._with_locks(partial(self._keeper.vacate, slot))
        self._advance()

    def _show(self, slot: Slot, state: SlotState) -> None:
        index = slot.number % self._setup.pools.slots
        at_s = self._recorder.now_s()
        self._recorder.add(SlotChanged(at_s=at_s, card=slot.card.id, slot=index, state=state))

    def _note_spill(self) -> None:
        held = None if self._stop else self._dispatcher.held_back
        if self._spill and self._spill[0] != held:
            case, start_s, in_use_bytes = self._spill
            self._spill = None
            self._recorder.add(
                Spilled(
                    at_s=self._recorder.now_s(),
                    start_s=start_s,
                    case=self._cases[case].id,
                    asked_bytes=self._memory_bytes[case],
                    in_use_bytes=in_use_bytes,
                )
            )
        if held is not None and not self._spill:
            self._spill = (held, self._recorder.now_s(), self._dispatcher.memory_in_use)
