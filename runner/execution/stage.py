"""Turn the start of a stage into a request for its executor, and the result into an event."""

from collections.abc import Mapping
from dataclasses import field, replace
from pathlib import Path

from npuflow.devices.out_of_memory import says_out_of_memory, skips_for_memory
from npuflow.history.samples import Past
from npuflow.records.events import StageEnded, StageStarted
from npuflow.records.layout import OUTPUT_VARIABLES, WORK, file_name
from npuflow.records.logs import last_output
from npuflow.records.outcomes import STAGE_FACTS, Ending
from npuflow.runner.execution.case_outputs import CaseOutputs
from npuflow.sources.executor import Placement, StageRequest, StageResult
from npuflow.suites.case import DEFAULT_RUN_TIMEOUT_S, Case, Stage
from npuflow.suites.frozen import frozen
from npuflow.suites.suite import Suite

_LAST_LINES = 40


@frozen()
class RunContext:
    """What the stages of a run share."""

    suite: Suite
    results: Path
    past: Mapping[str, Past]
    origin: float
    """The `time.monotonic` at which the run's clock reads 0."""
    outputs: CaseOutputs = field(default_factory=lambda: CaseOutputs({}))

    def case_env(self, case: Case) -> dict[str, str]:
        return {
            **case.env,
            "NPUFLOW_CASE": case.repeat_of or case.name,
            "NPUFLOW_WORK_DIR": f"{self.results}/{WORK}/{file_name(case.work_name or case.id)}",
            "NPUFLOW_WORK_ROOT": f"{self.results}/{WORK}",
        }

    def stage_env(self, case: Case, log: str, placement: Placement) -> dict[str, str]:
        stem = log.removesuffix(".log")
        outputs = {name: stem + ending for name, ending in OUTPUT_VARIABLES.items()}
        return {**self.case_env(case), **outputs, **placement.env}

    def request(
        self, case: Case, started: StageStarted, placement: Placement, retries_left: int = 0
    ) -> StageRequest:
        timeout_s, is_learned = self._limit(case, started.stage)
        log = self.results / started.log
        env = self.stage_env(case, str(log), placement)
        request = StageRequest(
            case=case,
            stage=started.stage,
            attempt=started.attempt,
            placement=placement,
            env=env,
            timeout_s=timeout_s,
            timeout_is_learned=is_learned,
            log=log,
            work_dir=Path(env["NPUFLOW_WORK_DIR"]),
            retries_left=retries_left,
            is_known_failure=bool(self.outputs.known.entries_of(case.id)),
        )
        self.outputs.stage_starts(request)
        return request

    def event(self, request: StageRequest, result: StageResult) -> StageEnded:
        steps = tuple(replace(step, start_s=step.start_s - self.origin) for step in result.steps)
        facts = {name: getattr(result, name) for name in STAGE_FACTS}
        facts["steps"] = steps
        if request.placement.cards and result.ending is not Ending.PASSED:
            facts["out_of_memory"] = _blames_memory(result, request.log)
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


def _blames_memory(result: StageResult, log: Path) -> bool:
    """A log that shows a test's source can hold any words, so a named error goes first."""
    if result.error:
        text = f"{result.error.type}: {result.error.message}"
        return "Assertion" not in result.error.type and says_out_of_memory(text)
    is_skip = result.ending is Ending.SKIPPED
    output = last_output(log, result, 1 if is_skip else _LAST_LINES) if result.logged else ""
    return (skips_for_memory if is_skip else says_out_of_memory)(f"{result.reason}\n{output}")
