"""The sequence of builds that goes on while the first tests already run.

Cases are held until their targets are built, so most build stages take no time. A few cases of each
build are released when it starts. Their stages last until their targets are built, and so show the
build in the record.
"""

import asyncio
import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from npuflow.records.events import Doubt, Ending, StepResult, Stop
from npuflow.records.logs import first_error, log_excerpt
from npuflow.sources.ctest.builder import Builder, BuildFailure
from npuflow.sources.ctest.project import CTestTree
from npuflow.sources.ctest.targets import Needs
from npuflow.sources.executor import RunControl, StageRequest, StageResult
from npuflow.suites.case import Case
from npuflow.suites.errors import InputError, NpuflowError

Done = Callable[[StageResult], None]

_WHOLE_LOG_BYTES = 2**16


class BuildSequence:
    def __init__(self, project: CTestTree, builder: Builder, run: RunControl) -> None:
        self._project = project
        self._catalog = project.catalog
        self._builder = builder
        self._run = run
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[str, Case] = {}
        """The cases whose targets are not built yet, in the planned order."""
        self._retries: list[str] = []
        self._stages: dict[str, tuple[StageRequest, Done]] = {}
        """The build stages that have started and not ended."""
        self._ending = 0
        self._to_show: list[str] = []
        self._showing: set[str] = set()
        self._most_shown = max(1, builder.jobs - 1)  # one worker stays free for the short stages
        self._done_early: set[str] = set()
        """The targets that are complete although their build goes on."""
        self._first_done_s = math.inf
        self._unexpanded: set[str] = set()
        self._linked: dict[str, None] = {}
        self._logs: dict[str, Path] = {}
        self._unclaimed_s: dict[str, float] = {}
        """Each target's part of the build time, until a case's stage has reported it."""
        self._reported: set[str] = set()
        self._testing: set[str] = set()
        self._arrived = 0
        """How many tests became ready since the last build ended."""
        self._idle_since_s = time.monotonic()
        self._idle_s = 0.0
        """For how long no test was ready or running, since the last build ended."""
        self._wanted = asyncio.Event()
        self._is_stopped = False

    def begin(self, cases: Sequence[Case]) -> list[str]:
        """Return the ids of the cases that start held."""
        self._waiting = {case.id: case for case in cases if case.build}
        self._unexpanded = {self._target_of(c) for c in self._waiting.values() if c.placeholder}
        steps = self._steps(self._builder.pending(self._told(self._waiting.values())))
        jobs = self._builder.jobs
        self._size = jobs
        # Each build ends with idle cores, and the last one's tests run alone. This balances them.
        self._usual_size = jobs * max(1, round(math.sqrt(steps / jobs) / 2))
        if not all(case.needs for case in self._waiting.values()):
            self._wanted.set()
            return list(self._waiting)
        # The first build stage to start shows that what the entry needs has passed.
        first = self._shown(self._next_targets())[: self._most_shown] or list(self._waiting)[:1]
        self._showing.update(first)
        return [name for name in self._waiting if name not in first]

    async def drive(self) -> None:
        try:
            while True:
                await self._wanted.wait()
                self._wanted.clear()
                while self._waiting or self._retries:
                    await self._build(self._next_targets())
        except NpuflowError as error:
            self._stop_for(error)

    def start(self, request: StageRequest, done: Done) -> None:
        case = request.case
        self._stages[case.id] = request, done
        self._wanted.set()
        if self._is_stopped or case.id not in self._waiting:
            self._end_soon(case.id)

    def release_after_whole_build(self, case: Case) -> None:
        if self._builder.is_whole:
            self._run.release(case.id)
        else:
            self._retries.append(case.id)
            self._wanted.set()
        self._test_ended(case)

    def case_ended(self, case: Case) -> None:
        if self._waiting.pop(case.id, None):  # something that it needs did not pass
            if case.placeholder:
                self._unexpanded.discard(self._target_of(case))
            self._wanted.set()
        self._test_ended(case)

    def stop(self) -> None:
        self._is_stopped = True
        for name in self._stages:
            self._end_soon(name)

    def _stop_for(self, error: NpuflowError) -> None:
        self._run.stop(Stop(str(error).rstrip("."), error.exit_code))

    def _test_ended(self, case: Case) -> None:
        self._count_idle_time()
        self._testing.discard(case.id)
        self._showing.discard(case.id)

    def _count_idle_time(self) -> None:
        since_s, self._idle_since_s = self._idle_since_s, time.monotonic()
        self._idle_s += 0 if self._testing else self._idle_since_s - since_s

    def _needs(self, case: Case) -> Needs:
        return self._catalog[case].needs

    def _target_of(self, placeholder: Case) -> str:
        return self._needs(placeholder).targets[0]

    def _told(self, cases: Iterable[Case]) -> list[str]:
        return [target for case in cases for target in self._needs(case).targets]

    def _steps(self, names: Iterable[str]) -> int:
        return sum(self._builder.targets[name].steps for name in names)

    def _next_targets(self) -> list[str]:
        """Those of the next few cases. Cases that wait for the whole build come last."""
        builder = self._builder
        chosen = builder.pending(builder.first)
        known, steps = builder.tried.union(chosen), self._steps(chosen)
        for case in self._waiting.values():
            if steps >= self._size:
                break
            if not (needs := self._needs(case)).whole_build:
                more = builder.targets.with_dependencies(needs.targets, known)
                chosen += more
                known.update(more)
                steps += self._steps(more)
        if chosen or any(self._is_built(case, known) for case in self._waiting.values()):
            return chosen
        return builder.pending((*sorted(builder.default), *self._told(self._waiting.values())))

    def _is_built(self, case: Case, built: set[str]) -> bool:
        needs = self._needs(case)
        if case.placeholder and self._target_of(case) in self._linked:
            return built >= self._unexpanded
        return built.issuperset(needs.targets) and (
            not needs.whole_build or built >= self._builder.default
        )

    def _shown(self, targets: Sequence[str]) -> list[str]:
        """One case for each set of targets, among those that wait for just this build."""
        built = self._builder.tried.union(targets)
        ready = (case for case in self._waiting.values() if self._is_built(case, built))
        firsts: dict[Needs, str] = {}
        for case in ready:
            firsts.setdefault(self._needs(case), case.id)
        return list(firsts.values())

    async def _build(self, targets: list[str]) -> None:
        builder, started_s = self._builder, time.monotonic()
        self._to_show = self._shown(targets)
        self._loop.call_soon(self._show)
        self._done_early, self._first_done_s = set(), math.inf
        call = await builder.build(targets, partial(self._programs_linked, started_s))
        self._adapt(started_s)
        if call and targets:
            self._share_time(set(targets), started_s, min(builder.jobs, len(targets)), call.log)
        if listed := self._unexpanded.intersection(targets) - builder.failures.keys():
            await self._list_tests_of(listed)
        self._report_failures()

        self._to_show = []
        for case in [c for c in self._waiting.values() if self._is_built(c, builder.tried)]:
            del self._waiting[case.id]
            self._let_go(case)
        while builder.is_whole and self._retries:
            self._run.release(self._retries.pop(0))

    def _programs_linked(self, started_s: float, names: Sequence[str], log: Path) -> None:
        """Their tests need not wait for the rest of the build."""
        builder = self._builder
        done = self._done_early.union(builder.targets.with_dependencies(names, builder.tried))
        if done == self._done_early:
            return
        self._share_time(done, started_s, min(builder.jobs, self._steps(done)), log)
        self._done_early = done
        self._first_done_s = min(self._first_done_s, time.monotonic())
        built = builder.tried | done
        for case in [c for c in self._waiting.values() if self._is_built(c, built)]:
            needs = self._needs(case)
            has_failed = not builder.failures.keys().isdisjoint(needs.targets)
            if not (case.placeholder or needs.whole_build or has_failed):
                del self._waiting[case.id]
                self._let_go(case)

    def _share_time(self, done: set[str], started_s: float, workers: int, log: Path) -> None:
        """Give the targets that were just completed their part of the build's time so far."""
        step_s = (time.monotonic() - started_s) * workers / self._steps(done)
        for name in done - self._done_early:
            self._unclaimed_s[name] = step_s * self._steps([name])
            self._logs[name] = log

    def _adapt(self, started_s: float) -> None:
        """Small builds pay only while testing and building take about as long as each other.

        They pay less if the build tool links its first programs early, which not all do.
        """
        self._count_idle_time()
        took_s = time.monotonic() - started_s
        arrived, idle_s, self._arrived, self._idle_s = self._arrived, self._idle_s, 0, 0.0
        if not arrived or self._size < self._usual_size:
            self._size = max(self._size, self._usual_size)
        elif idle_s > 0.75 * took_s:
            self._size *= 3
        elif self._first_done_s - started_s < 0.6 * took_s:
            self._size = max(self._size, min(2 * self._size, 3 * self._usual_size))
        elif len(self._testing) >= arrived:
            self._size *= 2

    async def _list_tests_of(self, targets: set[str]) -> None:
        project = self._project
        try:
            await project.list_again()
        except InputError as error:
            # Discovery may run the program only now. Removing it lets later listings pass.
            await self._builder.fail(targets, project.tools.failed_call(str(error)))
            return
        self._linked |= dict.fromkeys(filter(project.links_to_others, sorted(targets)))
        if self._linked and project.host.sharded:
            self._run.fail(
                "discovered tests have fixtures or DEPENDS, which another shard may hold. "
                "Build the tree first, and run the shards with --no-build"
            )

    def _report_failures(self) -> None:
        """A failure that no case will show must not pass in silence."""
        failures = self._builder.failures
        if failures.keys() <= self._reported:
            return
        told = set(self._builder.targets.with_dependencies(self._told(self._waiting.values())))
        for name, failure in failures.items():
            if name in self._reported or failure.target in told:
                continue
            if failure.target == name:
                self._run.notify(f'The target "{name}" did not build: {_cause(failure)}')
            if name in self._builder.first:
                self._run.fail(
                    f'the target "{name}" did not build, so a test may have read a file '
                    "that an earlier build of it left"
                )
        self._reported.update(failures)

    def _let_go(self, case: Case) -> None:
        self._showing.discard(case.id)
        if case.id in self._stages:
            self._end_soon(case.id)
        else:
            self._run.release(case.id)

    def _show(self) -> None:
        """Start long stages last. Otherwise they take every worker."""
        while not self._ending and self._to_show and len(self._showing) < self._most_shown:
            if (name := self._to_show.pop(0)) in self._waiting and name not in self._showing:
                self._showing.add(name)
                self._run.release(name)

    def _end_soon(self, name: str) -> None:
        self._ending += 1
        self._loop.call_soon(self._end, name)

    def _end(self, name: str) -> None:
        if stage := self._stages.pop(name, None):
            request, done = stage
            result = self._result(request)
            if request.case.placeholder and result.ending is Ending.PASSED:
                done(replace(result, ending=Ending.SKIPPED, doubt=Doubt.EARLY_START))
                self._expand(request.case)
            else:
                if result.ending is Ending.PASSED:
                    self._count_idle_time()
                    self._testing.add(name)
                    self._arrived += 1
                done(result)
        self._ending -= 1
        self._loop.call_soon(self._show)

    def _expand(self, placeholder: Case) -> None:
        """Tests with edges between their targets are all added at once."""
        target = self._target_of(placeholder)
        try:
            cases = self._project.discovered_cases(
                self._linked if target in self._linked else [target]
            )
        except InputError as error:
            self._stop_for(error)
            return
        self._unexpanded.discard(target)
        # Another shard may have the selected tests.
        if not (self._unexpanded or self._catalog.has_tests or self._project.host.sharded):
            self._stop_for(InputError(f"No test is left to run: {self._project.why_empty()}"))
            return
        cases = [replace(case, after=(*case.after, *placeholder.after)) for case in cases]
        self._run.add_cases(placeholder.id, cases)
        for case in cases:
            if case.skip or self._is_built(case, self._builder.tried):
                self._let_go(case)
            else:
                self._waiting[case.id] = case
                self._wanted.set()

    def _result(self, request: StageRequest) -> StageResult:
        """The step takes the time of the targets that no earlier case has claimed."""
        case, now_s = request.case, time.monotonic()
        step = StepResult("build", case.build[0].command, 0, start_s=now_s, duration_s=0.0)
        if self._is_stopped:
            return StageResult(Ending.INTERRUPTED, (step,), "interrupted", logged=False)
        needs, builder = self._needs(case), self._builder
        failure = next(filter(None, map(builder.failures.get, needs.targets)), None)
        claimed = []
        if self._unclaimed_s and (failure or not case.placeholder):
            wanted = (*needs.targets, *(builder.default if needs.whole_build else ()))
            own = builder.targets.with_dependencies(wanted)
            claimed = [name for name in own if name in self._unclaimed_s]
        spent_s = sum(map(self._unclaimed_s.pop, claimed))
        step = replace(step, start_s=now_s - spent_s, duration_s=spent_s)
        if not failure:
            logged = bool(claimed) and _copy_log(self._logs[claimed[0]], request)
            return StageResult(Ending.PASSED, (step,), logged=logged)
        finished = failure.call.finished
        return StageResult(
            Ending.TIMED_OUT if finished.timed_out else Ending.FAILED,
            (replace(step, rc=finished.rc, timed_out=finished.timed_out),),
            reason="timeout" if finished.timed_out else "nonzero rc",
            detail=f'the target "{failure.target}" did not build: {_cause(failure)}',
            logged=_copy_log(failure.call.log, request),
        )


def _cause(failure: BuildFailure) -> str:
    call = failure.call
    if call.finished.timed_out:
        return "it passed the build's time limit"
    return first_error(call.log) or log_excerpt(call.log, lines=1)


def _copy_log(log: Path, request: StageRequest) -> bool:
    """Many cases may get a copy, so a long log is cut to its first error and its end."""
    with suppress(OSError):
        if log.stat().st_size <= _WHOLE_LOG_BYTES:
            return bool(request.log.write_bytes(log.read_bytes()))
        excerpt = log_excerpt(log, lines=400, limit_bytes=_WHOLE_LOG_BYTES)
        return bool(request.log.write_text(f"{excerpt}\n", encoding="utf-8"))
    return False
