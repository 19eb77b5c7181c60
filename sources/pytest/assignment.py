"""Give each test of one stage its worker: a warm one, a spare or a new one."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from npuflow.sources.executor import StageRequest
from npuflow.sources.pytest.backlog import Backlog, Unit
from npuflow.sources.pytest.collected import Test
from npuflow.sources.pytest.pool import Pool, SessionEnd, Setting, Tail, Worker
from npuflow.sources.pytest.source import PytestEntry
from npuflow.suites.case import Case, Stage


class Assignment:
    def __init__(
        self,
        stage: Stage,
        cases: Sequence[Case],
        tests: Mapping[str | None, Test],
        settings: PytestEntry,
        pool: Pool,
    ) -> None:
        self._precompile = settings.precompile if stage is Stage.BUILD else None
        self._isolate = settings.isolate
        self._tests = tests
        self._pool = pool
        self.backlog = Backlog([case for case in cases if case.steps(stage)], self._unit_of)
        self.running = 0
        self._collects_all = False
        self._files: defaultdict[str | None, set[str]] = defaultdict(set)
        for case in cases:
            self._files[case.sequence].add(tests[case.original_id].path)

    @property
    def is_over(self) -> bool:
        return not self.backlog and not self.running

    def setting(self, request: StageRequest) -> Setting:
        if self._precompile:
            return Setting((), {**request.case.env, **self._precompile.env}, precompiles=True)
        return Setting(request.placement.slots, request.case.env)

    async def take(self, request: StageRequest, fresh: bool = False) -> Worker:
        """The worker is busy until `put_back`, and holds no fixture that the test must not find."""
        case, setting = request.case, self.setting(request)
        while fits := [
            worker
            for worker in self._pool.idle(setting)
            if self._fits(worker, case) and not (fresh and worker.last)
        ]:
            worker = max(fits, key=lambda each: _affinity(each, case))
            worker.is_busy = True
            if await self._tear_down_for(worker, case):
                break
        else:
            files = None if self._unit_of(case) is None else self._files_of([case])
            worker = self._start(request, files)
        await self._pool.end_idle(lambda other: self._is_done(other, request))
        return worker

    async def put_back(self, worker: Worker, *, is_ruined: bool) -> None:
        worker.is_busy = False
        if is_ruined or (worker.last and self._unit_of(worker.last) and not worker.expects):
            await self._pool.end(worker, is_trusted=not is_ruined)

    def start_spare(self, request: StageRequest, card_count: int) -> None:
        """Have the next fresh process import while this test runs."""
        # Which card gets which of the next files is not known yet, so a spare collects several.
        coming = islice(self.backlog.needing_fresh_processes(request.case), 2 * max(1, card_count))
        if not (files := self._files_of(coming)):
            return
        setting = self.setting(request)
        spares = [worker for worker in self._pool.idle(setting) if not worker.last]
        if not any(spare.files is None or spare.files & files for spare in spares):
            for spare in spares:
                self._pool.end_soon(spare)
            self._start(request, files).is_busy = False

    async def widen(self, worker: Worker, request: StageRequest) -> Worker:
        """Replace a worker that found other tests in its few files than the whole suite has there.

        A plugin that keeps one part of all the tests does that.
        """
        self._collects_all = True
        await self._pool.end(worker)
        return self._start(request, None)

    def _start(self, request: StageRequest, files: frozenset[str] | None) -> Worker:
        files = None if self._collects_all else files
        return self._pool.start(self.setting(request), request.placement, files)

    def _fits(self, worker: Worker, case: Case) -> bool:
        unit, last = self._unit_of(case), worker.last
        if worker.files is not None and (unit is None or self._files_of([case]) - worker.files):
            return False
        if not last or self._precompile:
            return True
        # A retry from another file must not cost this file its fixtures and its order.
        is_taken = last.sequence != case.sequence and self._is_amid_file(worker)
        return self._unit_of(last) == unit and not is_taken

    def _is_amid_file(self, worker: Worker) -> bool:
        last, expected = worker.last, worker.expects
        if not (last and expected) or last.splittable:
            return False
        return expected in self.backlog and expected.sequence == last.sequence

    def _is_done(self, worker: Worker, request: StageRequest) -> bool:
        """An idle worker keeps its device memory, which the test on its cards may need."""
        slots, last = request.placement.slots, worker.last
        if not last or worker.setting.precompiles or self._precompile:
            return False
        if worker.setting.slots != slots:
            return not set(slots).isdisjoint(worker.setting.slots)
        is_other_file = last.sequence != request.case.sequence
        return bool(self._unit_of(last)) and is_other_file and not self._is_amid_file(worker)

    async def _tear_down_for(self, worker: Worker, case: Case) -> bool:
        """Return whether the worker is still alive."""
        process = worker.process
        if (
            worker.expects
            and worker.expects.original_id != case.original_id
            and not process.finished
        ):
            output = Tail()
            order = {"next": self._tests[case.original_id].key}
            reply = await process.ask(order, worker.limit_s, output)
            error = reply["teardown_error"] if reply else ""
            self._pool.on_session_end(worker, SessionEnd(bytes(output), error))
        if process.finished:
            await self._pool.end(worker)
        return not process.finished

    def _unit_of(self, case: Case) -> Unit:
        if self._precompile:
            return None
        if self._tests[case.original_id].isolate or (
            self._isolate == "test" and not self._tests[case.original_id].group
        ):
            return case.id
        return None if self._isolate == "none" else case.sequence

    def _files_of(self, cases: Iterable[Case]) -> frozenset[str]:
        return frozenset(path for case in cases for path in self._files[case.sequence])


def _affinity(worker: Worker, case: Case) -> tuple[bool, ...]:
    is_same_file = bool(worker.last and worker.last.sequence == case.sequence)
    is_expected = bool(worker.expects and worker.expects.id == case.id)
    return is_same_file, is_expected, worker.files is not None, bool(worker.last)
