"""Carry out the stages of pytest's tests, so that only a guilty test fails."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from npuflow.records.events import Ending, Outcome, Stop
from npuflow.sources.executor import Executor, RunControl, StageRequest, StageResult
from npuflow.sources.pytest.assignment import Assignment
from npuflow.sources.pytest.attempt import INTERRUPTED, Attempt, Verdict
from npuflow.sources.pytest.cases import DEFAULT_TIMEOUT_S
from npuflow.sources.pytest.collected import Collected
from npuflow.sources.pytest.junit_file import copy_junit
from npuflow.sources.pytest.last_failed import update_last_failed
from npuflow.sources.pytest.pool import Pool, SessionEnd, Worker
from npuflow.sources.pytest.rechecks import Rechecks
from npuflow.sources.pytest.session_ends import SessionEnds
from npuflow.sources.pytest.work_folders import WorkFolders
from npuflow.sources.source import Host
from npuflow.suites.case import Case, Stage
from npuflow.suites.entry import Entry

_SKIPPED_BY_PYTEST = (Outcome.SKIPPED, Outcome.XFAILED)


class PytestExecutor(Executor):
    def __init__(self, entry: Entry, host: Host) -> None:
        self.pool = Pool(entry, host)
        self.collected = Collected()
        self._entry = entry
        self._host = host
        self._rechecks = Rechecks()
        self._folders = WorkFolders()
        self._has_failed: dict[str, bool] = {}
        self._properties: dict[str, Sequence[Sequence[str]]] = {}
        self._doubted: dict[str, Verdict] = {}
        """The failures that may be a victim's, until the case has had a fresh process."""
        self._failures = 0
        self._can_precompile = True
        self._is_stopping = False

    def begin(self, cases: Sequence[Case], run: RunControl) -> None:
        self._run = run
        self._ends = SessionEnds(self._entry.name, run)
        self.pool.on_session_end = self._session_ended
        tests = self.collected.tests
        turns = {name: turn for turn, name in enumerate(dict.fromkeys(c.sequence for c in cases))}
        places = {test_id: place for place, test_id in enumerate(tests)}
        cases = sorted(cases, key=lambda case: (turns[case.sequence], places[case.original_id]))
        self._builds, self._runs = (
            Assignment(stage, cases, tests, self._entry.settings, self.pool)
            for stage in (Stage.BUILD, Stage.RUN)
        )
        self._is_whole_suite = {case.original_id for case in cases} >= self.collected.runnable

    def start(self, request: StageRequest, done: Callable[[StageResult], None]) -> None:
        stage = self._builds if request.stage is Stage.BUILD else self._runs
        stage.running += 1
        self.pool.spawn(self._carry_out(stage, request, done))

    def case_ended(self, case: Case, outcome: Outcome) -> None:
        for stage in (self._builds, self._runs):
            stage.backlog.remove(case)
        node_id, has_failed = (
            self.collected.tests[case.original_id].node_id,
            outcome.status == "FAIL",
        )
        if has_failed or outcome.status == "PASS" or outcome in _SKIPPED_BY_PYTEST:
            self._has_failed[node_id] = has_failed or self._has_failed.get(node_id, False)
        if has_failed:
            self._failures += 1
            if self._failures == self.collected.options.max_failures:
                self._run.stop(Stop(f"pytest's --maxfail={self._failures} was reached", 1))
        if self._runs.is_over:
            self._ends.blame_run(has_failures=bool(self._failures))

    def stop(self) -> None:
        self._is_stopping = True

    async def leave(self, slot: int) -> None:
        await self.pool.end_idle(lambda worker: slot in worker.setting.slots)

    async def close(self) -> None:
        self._is_stopping = True
        await self.pool.end_idle()
        self._folders.remove_empty()

    def reports_written(self, results: Path) -> None:
        if cache := self.collected.options.cache:
            update_last_failed(Path(cache), self._has_failed)
        if junit := self.collected.options.junit:
            copy_junit(results / "junit.xml", Path(junit), self._properties)

    async def _carry_out(
        self, stage: Assignment, request: StageRequest, done: Callable[[StageResult], None]
    ) -> None:
        case, suite, is_build = request.case, self._host.suite, stage is self._builds
        markers = () if is_build else suite.fatal_markers
        attempt = Attempt(request, self.collected.tests[case.original_id], markers)
        stage.backlog.remove(case)
        try:
            self._folders.make(request)
            verdict = await (self._precompile(attempt) if is_build else self._test(attempt))
            if stage.running == 1 and not stage.backlog and not self._is_stopping:
                await self.pool.end_idle(lambda worker: worker.setting.precompiles == is_build)
                verdict = verdict if is_build else await self._wrap_up(attempt, verdict)
        except OSError as error:
            fault = f"cannot use {error.filename or 'a file'}: {error.strerror}"
            verdict = replace(INTERRUPTED, machine_fault=fault)
        stage.running -= 1
        self._folders.give_back(request.work_dir)
        if verdict.properties:
            self._properties[case.id] = verdict.properties
        if stop := verdict.stop and f"pytest stopped its session: {verdict.stop}":
            self._run.fail(stop)
        done(attempt.result(verdict))
        if stop:
            self._run.stop(Stop(stop, 1))

    async def _wrap_up(self, attempt: Attempt, verdict: Verdict) -> Verdict:
        """The entry's last test waits for the end of every session, which may still fail it."""
        if self.collected.options.coverage and not self._is_stopping:
            setting, placement = self._runs.setting(attempt.request), attempt.request.placement
            await self._ends.report_coverage(
                self.pool, setting, placement, is_whole_suite=self._is_whole_suite
            )
        if self._is_stopping and not verdict.has_failed:
            return INTERRUPTED
        return self._ends.blame(attempt, verdict)

    async def _precompile(self, attempt: Attempt) -> Verdict:
        if not self._can_precompile:
            return Verdict(Ending.PASSED)
        worker = await self._builds.take(attempt.request)
        verdict = await self._run_in(worker, self._builds, attempt)
        await self._builds.put_back(worker, is_ruined=verdict.ruined_worker)
        if verdict.ending is Ending.INTERRUPTED:
            return verdict
        if not worker.process.greeting and self._can_precompile:
            self._can_precompile = False
            self._run.notify(
                "Nothing is compiled ahead, because pytest does not start with the variables of "
                f"`precompile` and no card. See {attempt.request.log}."
            )
        return Verdict(Ending.PASSED, start_s=verdict.start_s, duration_s=verdict.duration_s)

    async def _test(self, attempt: Attempt) -> Verdict:
        test, request = attempt.test, attempt.request
        if test.error:
            attempt.say(test.output)
            return Verdict(Ending.FAILED, test.error, Outcome.FAILED, rc=2)
        first = self._doubted.pop(request.case.id, None)
        worker = await self._runs.take(request, fresh=first is not None)
        if not self._is_stopping:
            self._runs.start_spare(request, len(self._host.cards))
        follows_error = worker.has_just_raised
        verdict = await self._run_in(worker, self._runs, attempt)
        if not verdict.has_run and worker.files is not None and worker.process.greeting:
            attempt.say("npuflow: trying a process that collects the whole suite.")
            worker = await self._runs.widen(worker, request)
            verdict = await self._run_in(worker, self._runs, attempt)
        # The worker's failures include this one. With the worker lost, an import is due anyway.
        if verdict.has_failed and verdict.has_run and len(worker.failures) > 1:
            is_assertion = not (verdict.raised or follows_error)
            message = verdict.message
            if verdict.ruined_worker or self._rechecks.is_due(message, test.function, is_assertion):
                culprit = [str(name) for name in worker.failures if name != request.case.id][-1]
                attempt.say(f"npuflow: this process had already failed in {culprit}.")
                self._doubted[request.case.id] = verdict
                await self._runs.put_back(worker, is_ruined=True)
                return replace(verdict, culprit=culprit)
        if first and verdict.ending is Ending.PASSED:
            self._rechecks.found_victim(first.message)
            self._ends.doubt(first.shared_error)
        self._ends.note(verdict)
        await self._runs.put_back(worker, is_ruined=verdict.ruined_worker)
        return replace(verdict, outcome=Outcome.FAILED) if verdict.shared_error else verdict

    async def _run_in(self, worker: Worker, stage: Assignment, attempt: Attempt) -> Verdict:
        request, process = attempt.request, worker.process
        is_ready = not self._is_stopping and await process.until_ready()
        if self._is_stopping:
            return INTERRUPTED
        if not is_ready:
            return await attempt.not_started(process)
        upcoming = stage.backlog.expected_after(request.case)
        limit_s = request.timeout_s or (DEFAULT_TIMEOUT_S if stage is self._builds else None)
        tests = self.collected.tests
        verdict = await attempt.run(
            process, tests[upcoming.original_id] if upcoming else None, limit_s
        )
        if verdict.has_run:
            worker.last, worker.limit_s, worker.expects = request.case, limit_s, upcoming
            if verdict.has_failed or (verdict.outcome is Outcome.XFAILED and verdict.raised):
                worker.failures[request.case.id] = request.case.name
                worker.has_just_raised = verdict.raised
        if self._is_stopping and process.finished and not process.timed_out:
            return replace(INTERRUPTED, start_s=verdict.start_s, duration_s=verdict.duration_s)
        return verdict

    def _session_ended(self, worker: Worker, end: SessionEnd) -> None:
        if not self._is_stopping and not worker.setting.precompiles:
            self._ends.add(worker, end)
