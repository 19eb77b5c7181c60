"""Turn the start of a stage into a request for its executor, and the result into an event."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from npuflow.history.samples import Past
from npuflow.records.events import STAGE_FACTS, StageEnded, StageStarted
from npuflow.records.layout import OUTPUT_VARIABLES, WORK, file_name
from npuflow.runner.execution.case_outputs import CaseOutputs
from npuflow.sources.executor import Placement, StageRequest, StageResult
from npuflow.suites.case import DEFAULT_RUN_TIMEOUT_S, Case, Stage
from npuflow.suites.suite import Suite


@dataclass(frozen=True, slots=True)
class RunContext:
    """What the stages of a run share."""

    suite: Suite
    results: Path
    past: Mapping[str, Past]
    origin: float
    """The `time.monotonic` at which the run's clock reads 0."""
    outputs: CaseOutputs = field(default_factory=lambda: CaseOutputs({}))

    def work_dir(self, case: Case) -> Path:
        return self.results / WORK / file_name(case.work_name or case.id)

    def case_env(self, case: Case, work_dir: Path | None = None) -> dict[str, str]:
        return {
            **case.env,
            "NPUFLOW_CASE": case.repeat_of or case.name,
            "NPUFLOW_WORK_DIR": str(work_dir or self.work_dir(case)),
            "NPUFLOW_WORK_ROOT": f"{self.results}/{WORK}",
        }

    def request(
        self, case: Case, started: StageStarted, placement: Placement, retries_left: int = 0
    ) -> StageRequest:
        timeout_s, is_learned = self._limit(case, started.stage)
        log, work_dir = self.results / started.log, self.work_dir(case)
        stem = str(log).removesuffix(".log")
        outputs = {name: stem + ending for name, ending in OUTPUT_VARIABLES.items()}
        request = StageRequest(
            case=case,
            stage=started.stage,
            attempt=started.attempt,
            placement=placement,
            env={**self.case_env(case, work_dir), **outputs, **placement.env},
            timeout_s=timeout_s,
            timeout_is_learned=is_learned,
            log=log,
            work_dir=work_dir,
            retries_left=retries_left,
        )
        self.outputs.stage_starts(request)
        return request

    def event(self, request: StageRequest, result: StageResult) -> StageEnded:
        steps = tuple(replace(step, start_s=step.start_s - self.origin) for step in result.steps)
        facts = {name: getattr(result, name) for name in STAGE_FACTS}
        facts["steps"] = steps
        return StageEnded(
            at_s=steps[-1].start_s + steps[-1].duration_s,
            case=request.case.id,
            stage=request.stage,
            attempt=request.attempt,
            **facts,
        )

    def _limit(self, case: Case, stage: Stage) -> tuple[float | None, bool]:
        timeout = case.timeout(stage)
        if timeout != "auto":
            return timeout, False
        past = self.past.get(case.original_id)
        if learned_s := past and past.timeout_s(stage):
            return learned_s, True
        return (DEFAULT_RUN_TIMEOUT_S if stage is Stage.RUN else None), False
