"""Drive the dispatcher with real commands, on one event loop."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from functools import partial

from npuflow.devices.named_locks import LOCKS_VARIABLE
from npuflow.history.estimates import fill_estimates
from npuflow.processes.supervised import KILL_S
from npuflow.records.events import CaseEnded, CasesAdded, RunFailed, StageStarted, Stop
from npuflow.records.layout import log_name
from npuflow.records.outcomes import Outcome
from npuflow.runner.cards.gathering import WaitNotices
from npuflow.runner.cards.sharing import CardSharing
from npuflow.runner.cards.slots import POLL_S, Slot, placement_on
from npuflow.runner.execution.batches import Batcher, RunningBatch
from npuflow.runner.execution.card_watch import CardWatch
from npuflow.runner.execution.case_outputs import CaseOutputs
from npuflow.runner.execution.cleanup import Cleanup
from npuflow.runner.execution.deadline import Deadline
from npuflow.runner.execution.resources import Resources
from npuflow.runner.execution.result_tracker import ResultTracker
from npuflow.runner.execution.spills import SpillWatch
from npuflow.runner.execution.stage import RunContext
from npuflow.runner.flow.link import FlowLink
from npuflow.runner.options import RunOptions
from npuflow.runner.planning.plan import RunPlan
from npuflow.runner.planning.plan_search import finish_plan
from npuflow.runner.results.recorder import Recorder
from npuflow.runner.results.start_event import planned_case
from npuflow.runner.selection.resume import pins_of
from npuflow.runner.setup import RunSetup
from npuflow.scheduling.dispatcher import Dispatcher
from npuflow.scheduling.workload import NO_SLOT
from npuflow.sources.executor import Done, Executor, Placement, StageRequest, StageResult
from npuflow.sources.shell import ShellExecutor
from npuflow.suites.blocking import with_skips_spread
from npuflow.suites.case import STAGES, Case, Stage
from npuflow.suites.errors import InputError, MachineError, NpuflowError

_PAUSED = "Paused. No new stage starts, and each card is released when its run has ended."


class Pipeline:
    """Whatever happens leads to `_advance`, which starts what it can, then writes it down.

    The executors know it as their `RunControl`.
    """

    def __init__(
        self,
        setup: RunSetup,
        planned: RunPlan,
        options: RunOptions,
        recorder: Recorder,
        resources: Resources,
        flow: FlowLink,
    ) -> None:
        record = recorder.record
        self.results = record.folder
        self._setup = setup
        self._planned = planned
        self._recorder = recorder
        self._resources = resources
        self._names = resources.names
        self._cpu = Placement(resources.cpu)
        self._loop = asyncio.get_running_loop()
        outputs = CaseOutputs(planned.baseline, planned.known_failures)
        self._context = RunContext(
            setup.suite, record.folder, planned.past, recorder.origin, outputs
        )
        self._cases = list(planned.cases)
        self._deadline = Deadline(recorder, self._cases)
        self._numbers = {case.id: number for number, case in enumerate(self._cases)}
        self._attempts = [len(record.cases[case.id].attempts) for case in self._cases]
        self._running = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._search: asyncio.Task[None] | None = None
        self._stop: Stop | None = None
        self._limit: tuple[int, Stop] | None = None
        self._is_waking = False
        self._over = asyncio.Event()
        self._wait_notices = WaitNotices(recorder.notify)

        self._executors: dict[str | None, Executor] = {None: ShellExecutor(setup.suite)}
        self._executors.update(setup.executors.items())
        ordered = [self._cases[number] for number in planned.plan.order]
        for entry, executor in self._executors.items():
            executor.begin([case for case in ordered if case.entry == entry], self)
        pins = pins_of(record, setup.card_ids)
        self._dispatcher = Dispatcher(
            planned.workload, setup.pools, planned.plan, pins, self._take_names
        )
        self._sharing = CardSharing(self._cases, self._dispatcher.cards, setup.pools)
        self._cleanup = Cleanup(self._cases, self._context, resources.cpu, setup.pools.jobs)
        self._tracker = ResultTracker(
            setup, self._cases, options, self._dispatcher, recorder, self._case_ended, pins
        )
        self._policy = self._tracker.policy
        self._batcher = Batcher(
            self._cases, self._attempts, self._dispatcher, self._tracker, self._context
        )
        self._spills = SpillWatch(self._cases, self._dispatcher, recorder)
        self._cards = CardWatch(
            resources,
            setup.pools.slots,
            self._dispatcher.cards,
            self._sharing,
            self._policy,
            self._context,
            recorder,
            flow,
            wake=self._wake,
            spawn=self._spawn,
            is_stopped=lambda: bool(self._stop),
        )
        self._keeper = self._cards.keeper

    async def run(self) -> Stop | None:
        """Return why the run stopped early, if it did."""
        self._resources.on_pause = self._set_paused
        self._set_paused(self._resources.is_paused)
        if self._setup.device != "host":
            for number in range(len(self._setup.cards)):
                self._cards.check_at_start(number)
        self._search = self._spawn(finish_plan(self._planned, self._dispatcher, self._recorder))
        self._poll()
        await self._over.wait()
        self._cards.close()
        self._tracker.close()
        self._recorder.flush()
        await self._resources.close_executors()
        self._names.withdraw()
        await self._keeper.release_all()
        await asyncio.wait([self._search])  # so a whole run's journal always has the same plan
        self._recorder.flush()
        await self._cleanup.finish()
        return self._stop or self._deadline.conclude()

    def stop(self, why: Stop) -> None:
        """End every command. The first reason counts, and none once all the work is done."""
        if self._has_work_left:
            self._stop = self._stop or why
        self._cleanup.stopping = True
        if self._search and not self._search.cancelling():
            self._search.cancel()
        for executor in self._executors.values():
            executor.stop()
        for supervisor in self._resources.supervisors:
            supervisor.stop_all()
        self._wake()

    @property
    def _has_work_left(self) -> bool:
        executors = self._executors.values()
        return bool(self._dispatcher.unfinished) or any(each.is_busy for each in executors)

    def stop_after(self, failures: int, why: Stop) -> None:
        if not self._limit or failures < self._limit[0]:
            self._limit = failures, why

    def _add_cases(self, placeholder: str, cases: Sequence[Case]) -> None:
        number, first = self._numbers[placeholder], len(self._cases)
        try:
            admitted = with_skips_spread(self._setup.admit(cases))
            known = self._recorder.record.cases
            if taken := [c.id for c in admitted if c.id in known and c.id != placeholder]:
                raise InputError(f'another case is already named "{taken[0]}"')
            added = [case for case in admitted if not case.skip]
            estimates = fill_estimates(added, self._planned.timings)
            blocked = self._dispatcher.extend(number, added, estimates)
        except (InputError, ValueError) as error:
            self._stop_for(InputError(f'the tests of "{placeholder}" cannot run: {error}'))
            return
        self._cases += added
        self._numbers.update((case.id, n) for n, case in enumerate(added, first))
        self._attempts += [0] * len(added)
        self._cleanup.expect(added)
        self._cleanup.case_ended(self._cases[number], passed=False)

        at_s, past = self._recorder.now_s(), self._planned.past
        planned = (planned_case(c, estimates.get(c.id), past.get(c.original_id)) for c in admitted)
        self._recorder.add(CasesAdded(at_s=at_s, placeholder=placeholder, cases=tuple(planned)))
        for case in admitted:
            if case.skip:
                outcome = Outcome.BLOCKED if case.blocked_by else Outcome.SKIPPED
                ended = CaseEnded(at_s=at_s, case=case.id, outcome=outcome, reason=case.skip)
                self._recorder.add(replace(ended, blocked_by=case.blocked_by))
        self._tracker.cases_added(blocked)

    def fail(self, reason: str) -> None:
        self._recorder.add(RunFailed(at_s=self._recorder.now_s(), reason=reason))

    def notify(self, message: str) -> None:
        self._recorder.notify(message)

    def show(self, text: str) -> None:
        self._recorder.listener.show(text)

    def _set_paused(self, paused: bool) -> None:
        if paused != self._keeper.paused and not self._over.is_set():
            self._keeper.paused = paused
            self.notify(_PAUSED if paused else "Resumed.")
            self._wake()

    def _case_ended(self, case: Case, outcome: Outcome) -> None:
        self._cleanup.case_ended(case, outcome is Outcome.PASSED)
        self._executors[case.entry].case_ended(case, outcome)

    def _wake(self) -> None:
        if not self._is_waking:
            self._is_waking = True
            self._loop.call_soon(self._woken)

    def _woken(self) -> None:
        self._is_waking = False
        self._advance()

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.remove(task)
            if not task.cancelled():
                self._with_locks(task.result)
                self._wake()

        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(ended)
        return task

    def _with_locks(self, action: Callable[[], object]) -> None:
        """A lock file that cannot be used, as on a full disk, stops the run with its reports."""
        try:
            action()
        except MachineError as error:
            self._stop_for(error)

    def _stop_for(self, error: NpuflowError) -> None:
        self.stop(Stop(str(error).rstrip("."), error.exit_code))

    def _take_names(self, names: tuple[str, ...]) -> bool:
        try:
            return self._names.take(names)
        except MachineError as error:
            self._loop.call_soon(self._stop_for, error)  # after this round's stages have started
            return False

    def _poll(self) -> None:
        if not self._over.is_set():
            if not self._stop:
                self._with_locks(self._poll_locks)
            self._advance()
            self._loop.call_later(POLL_S, self._poll)

    def _poll_locks(self) -> None:
        self._cards.poll()
        if self._keeper.paused:
            self._names.withdraw()
            return
        for names in self._names.wait_for(self._dispatcher.locks.refused):
            self._dispatcher.locks.reopen(names)
        self._wait_notices.tell([*self._keeper.waits(), *self._names.waits()])

    def _advance(self) -> None:
        if self._over.is_set():
            return
        for card in self._tracker.record_decisions(self._limit and self._limit[0]):
            self._keeper.request_probe(card)
        is_winding_down = self._limit and self._tracker.failures >= self._limit[0]
        is_busy = self._running or self._keeper.probing or self._policy.held_failures
        if self._limit and is_winding_down and self._dispatcher.unfinished and not is_busy:
            self._stop = self._stop or self._limit[1]
        if not self._stop and (why := self._tracker.reason_to_stop() or self._recorder.fault):
            self.stop(why)
        if not self._stop:
            self._deadline.check()
            if not (self._keeper.paused or is_winding_down):
                for case, stage, slot in self._dispatcher.starts(time.monotonic()):
                    if self._deadline.leaves_out(self._cases[case]):
                        self._pass_over(case, STAGES[stage])
                    else:
                        self._start(case, STAGES[stage], on_cards=slot != NO_SLOT)
            self._with_locks(self._keeper.tend)
            if not (self._running or self._keeper.paused or self._keeper.has_work()):
                self._with_locks(self._at_rest)
        self._spills.note(is_dispatching=not (self._stop or self._keeper.paused))
        self._recorder.flush()
        is_idle = not self._running and not self._keeper.probing
        if is_idle and (self._stop or not self._has_work_left or self._deadline.is_over()):
            self._over.set()

    def _pass_over(self, number: int, stage: Stage) -> None:
        """Hand its turn to the cases that are still to finish."""
        if self._cases[number].locks and stage is Stage.RUN:
            self._with_locks(partial(self._names.release, self._cases[number].locks))
        self._dispatcher.stage_ended(number, passed=False)
        self._dispatcher.case_ended(number, passed=False)
        self._wake()

    def _at_rest(self) -> None:
        """Nothing is under way, and nothing waits for a card."""
        self._names.cancel_reservations()
        if self._policy.decisions or self._policy.settle():
            self._wake()
        elif not self._dispatcher.locks.refused and (why := self._tracker.too_few_cards()):
            self.stop(why)

    def _start(self, number: int, stage: Stage, on_cards: bool) -> None:
        case, placement, slots = self._cases[number], self._cpu, []
        own: list[Slot] = []
        if on_cards:
            cards = self._dispatcher.cards
            slots = [self._keeper.slots[slot] for slot in cards.slots_of(number)]
            own = [self._keeper.slots[slot] for slot in cards.worker_slots_of(number)]
            placement = placement_on(own, slots)
            self._keeper.occupy(slots)
        if case.locks and stage is Stage.RUN:
            env = {**placement.env, LOCKS_VARIABLE: ",".join(case.locks)}
            placement = replace(placement, env=env)
        self._running += 1
        executor = self._executors[case.entry]
        for slot in own:
            slot.executors[executor] += 1
        begin = partial(self._begin_stage, stage, placement, slots)
        if any(len(slot.executors) > (slot in own) for slot in slots):
            start = partial(executor.start, *begin(number, time.monotonic()))
            self._spawn(self._start_once_others_left(slots, own, executor, start))
            return
        if stage is Stage.RUN and (numbers := self._batcher.members(number, placement)):
            cases, index = [self._cases[each] for each in numbers], self._index_of(placement)
            on_end = partial(self._vacate, executor, placement, slots)
            batch = RunningBatch(self._batcher, numbers, cases, placement, index, begin, on_end)
            if executor.start_batch(batch):
                return
            self._dispatcher.close_batch(number)
        executor.start(*begin(number, time.monotonic()))

    def _begin_stage(
        self, stage: Stage, placement: Placement, slots: Sequence[Slot], number: int, at_s: float
    ) -> tuple[StageRequest, Done]:
        """`at_s` is by `time.monotonic`."""
        case = self._cases[number]
        if slots:
            self._policy.run_started(number)
        attempt = self._attempts[number] = self._attempts[number] + (stage is case.stages[0])
        started = StageStarted(
            at_s=at_s - self._recorder.origin,
            case=case.id,
            stage=stage,
            attempt=attempt,
            log=log_name(case.id, stage, attempt),
            card=placement.env["NPUFLOW_CARD"] if slots else None,
            slot=self._index_of(placement),
        )
        self._recorder.add(started)
        request = self._context.request(case, started, placement, self._policy.retries_left(number))
        return request, partial(self._stage_ended, number, slots, request)

    def _index_of(self, placement: Placement) -> int:
        return placement.slots[0] % self._setup.pools.slots if placement.slots else 0

    async def _start_once_others_left(
        self,
        slots: Sequence[Slot],
        own: Sequence[Slot],
        executor: Executor,
        start: Callable[[], None],
    ) -> None:
        await asyncio.gather(*(s.end_idle_processes(executor if s in own else None) for s in slots))
        start()
        if self._stop:
            self.stop(self._stop)

    def _stage_ended(
        self, number: int, slots: Sequence[Slot], request: StageRequest, result: StageResult
    ) -> None:
        case = request.case
        if case.sequence and request.stage is Stage.RUN:
            self._batcher.run_took(request.placement, result.steps[-1].duration_s)
        result = self._context.outputs.judged(request, result)
        self._sharing.measured(case, result.device_memory_bytes)
        if result.machine_fault:
            self.stop(Stop(result.machine_fault, MachineError.exit_code))
        if result.survivors:
            self._survived(case, slots)
        event, culprit = self._context.event(request, result), self._numbers.get(result.culprit)
        if result.cases is None:
            self._recorder.add(self._policy.stage_ended(number, event, result.outcome, culprit))
        else:
            self._recorder.add(replace(event, inconclusive=True))
            self._add_cases(case.id, result.cases)
        if case.locks and request.stage is Stage.RUN:
            self._with_locks(partial(self._names.release, case.locks))
        self._vacate(self._executors[case.entry], request.placement, slots)

    def _vacate(self, executor: Executor, placement: Placement, slots: Sequence[Slot]) -> None:
        self._running -= 1
        for slot in slots:
            if slot.number in placement.slots:
                slot.executors[executor] -= 1
        self._with_locks(partial(self._keeper.vacate, slots))
        self._advance()

    def _survived(self, case: Case, slots: Sequence[Slot]) -> None:
        what = f'a process of "{case.id}" survived KILL for {KILL_S:g} s'
        for slot in slots:
            slot.wedged = True
            self._policy.quarantine(slot.card_number, what)
        if not slots:
            self._recorder.notify(f"On the CPU, {what}.")
