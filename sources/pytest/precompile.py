"""Run each test ahead with the variables of `precompile`. Whatever happens, that stage passes."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from npuflow.devices.card import card_env
from npuflow.records.outcomes import Ending
from npuflow.sources.executor import Placement, RunControl
from npuflow.sources.pytest.assignment import Assignment
from npuflow.sources.pytest.attempt import TestAttempt, TestVerdict
from npuflow.sources.pytest.collected import Collected
from npuflow.sources.pytest.pool import Pool
from npuflow.sources.pytest.stages import StageRunner
from npuflow.suites.case import Case, Stage
from npuflow.suites.entry import Entry


class Precompiler(StageRunner):
    def __init__(
        self, entry: Entry, cases: Sequence[Case], collected: Collected, pool: Pool, run: RunControl
    ) -> None:
        workers = Assignment(Stage.BUILD, cases, collected, entry.settings, pool)
        super().__init__(workers, collected, pool)
        self._notify = run.notify
        self._can_start = True
        self._running = 0
        wide, precompile = collected.placement, entry.settings.precompile
        self._has_cards = bool(precompile and precompile.cards and wide.cards)
        self._has_cards &= not (collected.is_crowded or pool.has_lost_a_card)
        self._shares = asyncio.LifoQueue[Placement]()
        for _ in range(int(1 / precompile.cards) if self._has_cards else 0):
            for card, slot in zip(wide.cards, wide.slots, strict=True):
                self._shares.put_nowait(
                    Placement(wide.supervisor, (card,), (slot,), card_env([card]))
                )

    def keeps(self, slot: int) -> bool:
        has_work = self._running or (self._can_start and self.workers.backlog)
        return bool(self._has_cards and has_work) and slot in self._collected.placement.slots

    async def run(self, attempt: TestAttempt) -> TestVerdict:
        self.workers.backlog.remove(attempt.request.case)
        if not self._can_start:
            return TestVerdict(Ending.PASSED)
        if not self._has_cards:
            return await self._compile(attempt)
        self._running += 1
        share = await self._shares.get()
        attempt.request = replace(attempt.request, placement=share)
        try:
            return await self._compile(attempt)
        finally:
            self._running -= 1
            self._shares.put_nowait(share)

    async def _compile(self, attempt: TestAttempt) -> TestVerdict:
        worker = await self.workers.take(attempt.request)
        verdict = await self._run_in(worker, attempt, {"by_place": True})
        is_ruined = verdict.ruins_worker or "interruption" in verdict.reply
        await self.workers.put_back(worker, is_ruined=is_ruined)
        if not self.workers.backlog and self._running <= 1:
            await self._pool.end_idle(lambda other: other.setting.precompiles)
        if verdict.ending is Ending.INTERRUPTED:
            return verdict
        if not worker.process.greeting and self._can_start:
            self._can_start = False
            self._notify(
                "Nothing is compiled ahead, because pytest does not start with the variables of "
                f"`precompile`. See {attempt.request.log}."
            )
        return TestVerdict(Ending.PASSED, start_s=verdict.start_s, duration_s=verdict.duration_s)
