"""Call the cleanup steps of cases that passed, as soon as no other case can need their build."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from npuflow.processes.commands import Command, Supervisor
from npuflow.records.layout import LOGS, file_name
from npuflow.runner.execution.stage import RunContext
from npuflow.suites.case import Case

CLEANUP_TIMEOUT_S = 60.0


class Cleanup:
    """Cases that share a folder wait for each other; cases with edges to them, for the end."""

    def __init__(
        self, cases: Sequence[Case], context: RunContext, supervisor: Supervisor, jobs: int
    ) -> None:
        self.stopping = False
        self._context = context
        self._supervisor = supervisor
        self._turns = asyncio.Semaphore(jobs)
        self._wanted: set[str] = set()
        self._unfinished: Counter[Path] = Counter()
        self._waiting: dict[Path | None, list[Case]] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self.expect(cases)

    def expect(self, cases: Sequence[Case]) -> None:
        self._wanted.update(other for case in cases for other in (*case.needs, *case.after))
        self._unfinished.update(case.cwd for case in cases if not case.entry)

    def case_ended(self, case: Case, passed: bool) -> None:
        if case.entry:  # the tests of another tool have no clean-up, and no build of ours
            return
        if passed and case.cleanup:
            self._waiting.setdefault(None if case.id in self._wanted else case.cwd, []).append(case)
        self._unfinished[case.cwd] -= 1
        if not self._unfinished[case.cwd]:
            self._start(case.cwd)

    async def finish(self) -> None:
        self._start(None)
        await asyncio.gather(*self._tasks)

    def _start(self, folder: Path | None) -> None:
        for case in self._waiting.pop(folder, ()):
            self._tasks.append(asyncio.create_task(self._clean(case)))

    async def _clean(self, case: Case) -> None:
        log = self._context.results / LOGS / f"{file_name(case.id)}.cleanup.log"
        env = self._context.case_env(case)
        async with self._turns:
            for step in case.cleanup:
                if not self.stopping:
                    command = Command(step.command, case.cwd, log, True, env, CLEANUP_TIMEOUT_S)
                    await self._supervisor.run(command)
