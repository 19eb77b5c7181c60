"""Carry out the stages of a CTest tree's cases."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial

from npuflow.processes.commands import Command, Finished
from npuflow.records.outcomes import Doubt, Ending, Outcome, StepResult
from npuflow.sources.ctest.build_stages import BuildStages
from npuflow.sources.ctest.catalog import CatalogEntry
from npuflow.sources.ctest.launch import argv_of
from npuflow.sources.ctest.leftovers import Leftovers
from npuflow.sources.ctest.project import CTestTree
from npuflow.sources.ctest.tools import machine_fault
from npuflow.sources.ctest.verdict import CTestVerdict, not_run, run_test
from npuflow.sources.ctest.visible_cards import callers_cards
from npuflow.sources.executor import Executor, Placement, RunControl, StageRequest, StageResult
from npuflow.suites.case import Case, Stage
from npuflow.suites.errors import NpuflowError

_NOT_STARTED = 127


class CTestExecutor(Executor):
    def __init__(self, project: CTestTree) -> None:
        self._project = project
        self._catalog = project.catalog
        self._builds: BuildStages | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._failed = {n for n, status in (project.host.earlier or {}).items() if status == "FAIL"}
        """Names of cases. A resumed run does not run a failed set-up fixture again."""
        self._leftovers = Leftovers()
        self._has_tested = self._is_stopping = False

    def begin(self, cases: Sequence[Case], run: RunControl) -> None:
        self._run = run
        if self._project.builder:
            self._builds = BuildStages(self._project, cases, run)

    @property
    def is_busy(self) -> bool:
        return bool(self._builds and self._builds.is_busy)

    def start(self, request: StageRequest, done: Callable[[StageResult], None]) -> None:
        async def carry_out() -> None:
            if request.stage is Stage.BUILD and self._builds:
                done(await self._builds.stage(request))
            else:
                done(await self._test(request))

        self._spawn(carry_out())

    def variables(self, case: Case, placement: Placement) -> Mapping[str, str]:
        """With no specification, a test sees only its own cards, so a host-wide id is no use."""
        catalog = self._catalog
        if catalog.spec is None and any(card.env for card in placement.cards):
            return {}
        return catalog[case].allocation.variables(placement.cards, catalog.card_ids)

    def keeps(self, slot: int) -> bool:
        return self._leftovers.are_on(slot)

    async def leave(self, slot: int) -> None:
        await self._leftovers.end(slot)

    def case_ended(self, case: Case, outcome: Outcome) -> None:
        if outcome in (Outcome.FAILED, Outcome.TIMED_OUT, Outcome.XFAILED):
            self._failed.add(case.original_id)
        elif outcome in (Outcome.PASSED, Outcome.SKIPPED) and case.run:
            self._failed.discard(case.original_id)
        if case.placeholder:
            self._project.unexpanded -= set(self._catalog[case].needs.targets)

    def stop(self) -> None:
        self._is_stopping = True
        if self._builds:
            self._builds.stop()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._builds:
            await self._builds.close()
        if self._has_tested and not self._is_stopping:
            try:
                await self._project.run_custom(self._project.listing.after)
            except NpuflowError as error:
                self._run.fail(str(error))
        await self._leftovers.end()

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda ended: ended.cancelled() or ended.result())

    async def _test(self, request: StageRequest) -> StageResult:
        case, builds = request.case, self._builds
        listed, self._has_tested = self._catalog[case], True
        missing = await builds.missing_for(case) if builds else ()
        if final := listed.problem or self._failed_set_up(listed):
            finished, verdict = _not_started(request, final)
        else:
            finished, verdict = await self._attempt(request, listed)
        fault = machine_fault(finished, request.log.parents[1])
        if fault or (self._is_stopping and (finished.stopped or finished.rc)):
            verdict = CTestVerdict(Ending.INTERRUPTED, "interrupted", fault)
        doubt = None
        if builds and not final and await builds.has_missed(request, verdict.ending, missing):
            doubt = Doubt.EARLY_START
        elif verdict.ending is Ending.SKIPPED and self._may_lack_cards(request):
            doubt = Doubt.TOO_FEW_CARDS
        step = StepResult(
            "run",
            case.run[0].command,
            finished.rc,
            start_s=finished.started_at,
            duration_s=finished.ended_at - finished.started_at - finished.paused_s,
            timed_out=finished.timed_out,
            peak_bytes=finished.peak_bytes,
        )
        if builds:
            builds.loop.test_times_s.append(step.duration_s)
        return StageResult(
            ending=verdict.ending,
            steps=(step,),
            reason=verdict.reason,
            detail=verdict.detail,
            marker=finished.fatal_marker,
            doubt=doubt,
            cards_wanted=self._most_cards if doubt is Doubt.TOO_FEW_CARDS else 0,
            leaked=finished.leaked,
            device_memory_bytes=finished.device_bytes,
            survivors=finished.survivors,
            machine_fault=fault,
        )

    @property
    def _most_cards(self) -> int:
        return min(self._project.host.max_cards, len(self._catalog.cards))

    def _may_lack_cards(self, request: StageRequest) -> bool:
        """Whether we have hidden cards from a test that may count them."""
        case = request.case
        if not 0 < len(request.placement.cards) < self._most_cards:
            return False
        return not (self._sees_callers_cards(case) or self._catalog.has_given_cards(case))

    def _sees_callers_cards(self, case: Case) -> bool:
        """A test that gets an id from the specification chooses its card by that id."""
        listed, catalog = self._catalog[case], self._catalog
        has_id = catalog.spec is not None and listed.allocation.cards > 0 and case.uses_card
        return has_id or listed.test.name == catalog.spec_test

    def _failed_set_up(self, listed: CatalogEntry) -> str:
        failed = next((name for name in listed.set_ups if name in self._failed), None)
        return f'its set-up fixture "{failed}" failed' if failed else ""

    async def _attempt(
        self, request: StageRequest, listed: CatalogEntry
    ) -> tuple[Finished, CTestVerdict]:
        case, test, project = request.case, listed.test, self._project
        if not (program := self._catalog.program(test)):
            return _not_started(request, f"its program {test.command[0]} does not exist")
        for name in test.required_files:
            if not (test.cwd / name).exists():
                return _not_started(request, f"its required file {name} does not exist")
        with suppress(OSError):  # the log cannot be written either then, which stops the run
            request.make_work_dir()
        placement = request.placement
        variables: dict[str, str | None] = {n: None for n in listed.unset if n not in request.env}
        if self._sees_callers_cards(case):
            variables |= callers_cards(placement.cards, {**project.host.environ, **case.env})
        # A test that is discovered later may depend on any other.
        is_followed = (
            case.sequence or case.original_id in self._catalog.followed or project.unexpanded
        )
        command = Command(
            case.run[0].command,
            case.cwd,
            request.log,
            env={**request.env, **self.variables(case, placement)},
            timeout_s=request.timeout_s,
            fatal_markers=project.host.suite.fatal_markers,
            argv=argv_of(test, program, variables),
            ends_with_output=True,
            lingers=bool(placement.slots and is_followed),
        )
        async with AsyncExitStack() as held:
            if listed.builds and project.builder:
                await held.enter_async_context(project.builder.exclusive())
            if self._is_stopping:
                return _not_started(request, "the run was stopped")
            timeout_detail = request.timeout_detail if request.timeout_s else ""
            start, scratch_file = (
                partial(self._leftovers.start, placement),
                project.tools.new_path(),
            )
            is_strict = self._may_lack_cards(request) and bool(placement.cards[0].env)
            return await run_test(
                test, command, start, scratch_file, timeout_detail, is_strict=is_strict
            )


def _not_started(request: StageRequest, why: str) -> tuple[Finished, CTestVerdict]:
    verdict, now_s = not_run(why), time.monotonic()
    with suppress(OSError):
        request.log.write_text(f"{verdict.detail}\n", encoding="utf-8", errors="replace")
    return Finished(_NOT_STARTED, now_s, now_s), verdict
