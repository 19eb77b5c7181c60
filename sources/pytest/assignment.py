"""Give each test of one stage its worker: a warm one, a spare or a new one."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice

from npuflow.sources.executor import Placement, StageRequest
from npuflow.sources.pytest.backlog import Backlog, Unit
from npuflow.sources.pytest.collected import Collected
from npuflow.sources.pytest.pool import Pool, Setting, Worker
from npuflow.sources.pytest.settings import PytestEntry
from npuflow.suites.case import Case, Stage


class Assignment:
    def __init__(
        self,
        stage: Stage,
        cases: Sequence[Case],
        collected: Collected,
        settings: PytestEntry,
        pool: Pool,
    ) -> None:
        self._precompile = settings.precompile if stage is Stage.BUILD else None
        self._isolate = settings.isolate
        self._collected = collected
        self._tests = tests = collected.tests
        self._pool = pool
        self.backlog = Backlog([case for case in cases if case.steps(stage)], self._unit_of)
        self._collects_all = False
        self._files: defaultdict[str | None, set[str]] = defaultdict(set)
        for case in cases:
            self._files[case.sequence].add(tests[case.original_id].path)

    def setting(self, request: StageRequest) -> Setting:
        if self._precompile:
            env = {**request.case.env, **self._precompile.env}
            return Setting(request.placement.slots, env, precompiles=True)
        return Setting(request.placement.slots, request.case.env)

    async def take(self, request: StageRequest) -> Worker:
        """The worker is busy until `put_back`, and holds no fixture that the test must not find."""
        case, setting = request.case, self.setting(request)
        while fits := [worker for worker in self._pool.idle(setting) if self._fits(worker, case)]:
            worker = max(fits, key=lambda each: _affinity(each, case))
            worker.is_busy = True
            if worker.expects and worker.expects.original_id != case.original_id:
                await self._pool.tear_down(worker, self._tests[case.original_id].key)
                worker.expects = case  # even if that turns out to need more cards
            if not worker.process.finished:
                await self._pool.end_idle(lambda other: self._is_in_the_way(other, request))
                return worker
            await self._pool.end(worker)
        return await self.start(request, collects_little=self._unit_of(case) is not None)

    def ready_for(self, case: Case, placement: Placement) -> Worker | None:
        """An idle worker that has kept its fixtures for this very test."""
        idle = (w for w in self._pool.workers if not (w.is_busy or w.ending or w.process.finished))
        fitting = (w for w in idle if w.expects is case and w.setting.slots == placement.slots)
        return next((w for w in fitting if self.can_go_on(w, case)), None)

    def can_go_on(self, worker: Worker, case: Case) -> bool:
        is_plain = self._unit_of(case) is None and not self._tests[case.id].error
        return is_plain and case.env == worker.setting.env and self._fits(worker, case)

    async def start(self, request: StageRequest, *, collects_little: bool) -> Worker:
        """A new worker. With `collects_little`, it has only the files of the test's sequence."""
        await self._pool.end_idle(lambda other: self._is_in_the_way(other, request))
        return self._start(request, self._files_of([request.case]) if collects_little else None)

    async def put_back(self, worker: Worker, *, is_ruined: bool) -> None:
        worker.is_busy = False
        if is_ruined or (worker.last and self._unit_of(worker.last) and not worker.expects):
            await self._pool.end(worker, is_trusted=not is_ruined)

    def start_spare(self, request: StageRequest, card_count: int) -> None:
        """Have the next fresh process import while this test runs."""
        if self._collected.is_crowded or self._pool.all_cards:
            return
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

    async def collect_all(self, worker: Worker, request: StageRequest) -> Worker:
        """Replace a worker that found other tests in its few files than the whole suite has there.

        A plugin that keeps one part of all the tests does that.
        """
        self._collects_all = True
        await self._pool.end(worker, is_trusted=False)
        return self._start(request, None)

    def _start(self, request: StageRequest, files: frozenset[str] | None) -> Worker:
        files = None if self._collects_all else files
        return self._pool.start(self.setting(request), request.placement, files)

    def _fits(self, worker: Worker, case: Case) -> bool:
        unit, last = self._unit_of(case), worker.last
        if worker.files is not None and (unit is None or self._files_of([case]) - worker.files):
            return False
        if (wide := self._pool.all_cards) and 0 < len(worker.process.placement.cards) < len(
            wide.cards
        ):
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

    def _is_in_the_way(self, worker: Worker, request: StageRequest) -> bool:
        """An idle worker keeps its device memory, which the test on its cards may need."""
        slots, last = request.placement.slots, worker.last
        if worker.setting.precompiles or self._precompile or worker.number is None:
            return False
        if worker.setting.slots != slots and set(slots).isdisjoint(worker.setting.slots):
            return False
        if self._collected.is_crowded or self._pool.all_cards:
            return True
        if worker.setting.slots != slots:
            return bool(last) or self._collected.found["reads_worker_id"]
        if not last:
            return False
        is_other_file = last.sequence != request.case.sequence
        return bool(self._unit_of(last)) and is_other_file and not self._is_amid_file(worker)

    def _unit_of(self, case: Case) -> Unit:
        if self._precompile or self._collected.is_one_session:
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
