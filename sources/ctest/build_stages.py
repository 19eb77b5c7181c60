"""The build stages of a tree's cases, and what the build means for the verdict."""

import asyncio
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from npuflow.records.events import Stop
from npuflow.records.layout import LOGS, file_name
from npuflow.records.logs import log_excerpt
from npuflow.records.outcomes import Ending, StepResult
from npuflow.sources.ctest.build_loop import BuildLoop
from npuflow.sources.ctest.project import CTestTree
from npuflow.sources.ctest.targets import Needs
from npuflow.sources.executor import RunControl, StageRequest, StageResult
from npuflow.suites.case import Case
from npuflow.suites.errors import InputError, NpuflowError

_WHOLE_LOG_BYTES = 2**16


class BuildStages:
    def __init__(self, project: CTestTree, cases: Sequence[Case], run: RunControl) -> None:
        assert project.builder
        self.loop = BuildLoop(project, [project.catalog[case].needs for case in cases])
        self._project = project
        self._builder = project.builder
        self._run = run
        self._task: asyncio.Task[None] | None = None
        self._too_early: set[str] = set()
        """The cases that have missed a file, and so now wait for the whole build."""
        self._shown: set[str] = set()
        """The targets whose failure is that of a case."""
        placeholders = (project.catalog[case] for case in cases if case.placeholder)
        project.unexpanded &= {name for each in placeholders for name in each.needs.targets}
        if not cases and project.host.earlier:  # the earlier run may have ended in its last build
            self._start()

    @property
    def is_busy(self) -> bool:
        return bool(self._task and not self._task.done())

    async def stage(self, request: StageRequest) -> StageResult:
        """The first one shows that all that the entry `needs` has passed, and starts the loop."""
        case, builder, started_s = request.case, self._builder, time.monotonic()
        self._start()
        is_ready = await self._wait_for(case)
        duration_s = time.monotonic() - started_s
        step = StepResult("build", case.build[0].command, 0, started_s, duration_s)
        targets = self._project.catalog[case].needs.targets
        if failure := next(filter(None, map(builder.failures.get, targets)), None):
            self._shown.add(failure.target)
            finished = failure.call.finished
            return StageResult(
                ending=Ending.TIMED_OUT if finished.timed_out else Ending.FAILED,
                steps=(replace(step, rc=finished.rc, timed_out=finished.timed_out),),
                reason="timeout" if finished.timed_out else "nonzero rc",
                detail=str(failure),
                logged=_copy_log(failure.call.log, request.log),
            )
        cases = self._discovered_by(case, targets[0]) if is_ready and case.placeholder else None
        if not is_ready or (case.placeholder and cases is None):
            ending = Ending.INTERRUPTED
            return StageResult(ending=ending, steps=(step,), reason="interrupted", logged=False)
        logs = [
            builder.logs.pop(name) for name in targets if cases is None and name in builder.logs
        ]
        logged = bool(logs) and _copy_log(logs[0], request.log)
        return StageResult(ending=Ending.PASSED, steps=(step,), logged=logged, cases=cases)

    async def missing_for(self, case: Case) -> list[str]:
        """The names of the files that are still to be built as the case's run starts."""
        if case.id in self._too_early:  # a repeat has no build stage in which to wait
            await self._wait_for(case)
        late = map(self._builder.targets.__getitem__, self._builder.wanted - self._builder.built)
        return [Path(path).name for each in late for path in (*each.artifacts, *each.generated)]

    async def has_missed(self, request: StageRequest, ending: Ending, names: Sequence[str]) -> bool:
        """Whether the test's output, its program or its script refers to one of these files.

        A failure is forgiven on this evidence, so a mere word is not enough for that.
        """
        if not names or ending in (Ending.PASSED, Ending.INTERRUPTED):
            return False
        tools, test = self._project.tools, self._project.catalog[request.case].test
        name = "|".join(re.sub(r"[][.+*?(){}|^$\\]", r"\\\g<0>", name) for name in names)
        before = "(^|[^[:alnum:]_.-])" if ending is Ending.SKIPPED else "/"
        patterns = tools.new_path()
        patterns.write_text(
            f"{before}({name})([^[:alnum:]_./-]|$)\n"
            f"(^|[^[:alnum:]_.-])({name}): ((command )?not found|No such file)\n",
            errors="surrogateescape",
        )
        files = [str(request.log), *(str(test.cwd / word) for word in test.command)]
        command = ["grep", "-aqsE", "-D", "skip", "-f", str(patterns), *files]
        if (await tools.call(command, tools.scratch, {"LC_ALL": "C"})).finished.rc:
            return False
        self._too_early.add(request.case.id)
        return True

    def stop(self) -> None:
        self.loop.end()
        if self._task:
            self._task.cancel()

    async def close(self) -> None:
        """`cmake --build` fails on any target, whether or not a test needs it."""
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        for name, failure in self._builder.failures.items():
            if name == failure.target and name not in self._shown:
                log = self._run.results / LOGS / f"{file_name(name)}.target.log"
                _copy_log(failure.call.log, log)
                self._run.notify(f"The build's log is {log}.")
                self._run.fail(str(failure))

    def _start(self) -> None:
        if not self._task:
            self._task = asyncio.create_task(self._build())
            self._task.add_done_callback(lambda ended: ended.cancelled() or ended.result())

    async def _build(self) -> None:
        try:
            await self.loop.run()
        except NpuflowError as error:
            self._stop_for(error)

    async def _wait_for(self, case: Case) -> bool:
        project = self._project
        needs = (
            Needs(whole_build=True) if case.id in self._too_early else project.catalog[case].needs
        )
        if case.placeholder:
            return await self.loop.wait(needs, lambda: project.can_expand(needs.targets[0]))
        return await self.loop.wait(needs, lambda: self._builder.has_built(needs))

    def _discovered_by(self, placeholder: Case, target: str) -> list[Case] | None:
        """None if they cannot run, which stops the run."""
        project, is_shard = self._project, self._project.host.sharded
        if is_shard and project.links_to_others(target):
            self._run.fail(
                "discovered tests have fixtures or DEPENDS, which another shard may hold. "
                "Build the tree first, and run the shards with --no-build"
            )
        try:
            cases = project.expand(placeholder, target)
            # Another shard may have the selected tests, and a target that failed may have had them.
            if not (project.unexpanded or project.catalog.has_tests or is_shard or self._shown):
                raise InputError(f"No test is left to run: {project.why_empty()}")
        except InputError as error:
            self._stop_for(error)
            return None
        return cases

    def _stop_for(self, error: NpuflowError) -> None:
        self._run.stop(Stop(str(error).rstrip("."), error.exit_code))


def _copy_log(log: Path, copy: Path) -> bool:
    """Many cases may get a copy, so a long log is cut to its first error and its end."""
    with suppress(OSError):
        if log.stat().st_size <= _WHOLE_LOG_BYTES:
            return bool(copy.write_bytes(log.read_bytes()))
        excerpt = log_excerpt(log, lines=400, limit_bytes=_WHOLE_LOG_BYTES)
        return bool(copy.write_text(f"{excerpt}\n", encoding="utf-8"))
    return False
