"""One case's line in a timing file, and how a list of steps becomes one."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import BaseModel, Field

from npuflow.history.samples import Seconds
from npuflow.records.outcomes import Outcome
from npuflow.scheduling.workload import BUILD, RUN, VERIFY
from npuflow.suites.case import Variant
from npuflow.suites.frozen import frozen

MAX_SECONDS = 1e9
Time = Annotated[float, Field(ge=0, lt=MAX_SECONDS, allow_inf_nan=False)]

_STAGE_OF_KIND = {"clean": BUILD, "build": BUILD, "run": RUN, "verify": VERIFY}
_OUTCOME_OF_STATUS = {
    "": Outcome.PASSED,
    "pass": Outcome.PASSED,
    "skip": Outcome.SKIPPED,
    **{outcome.value: outcome for outcome in Outcome},
}


@frozen()
class TimingRow:
    name: str
    variant: Variant | None
    outcome: Outcome
    seconds: Seconds


class TimedStep(BaseModel, defer_build=True):
    """With the names that it has in a report.json."""

    kind: str
    duration_s: Time
    wait_s: Time | None = None
    npu_slot: bool = False


def variant_of(arch: str | None, mode: str | None) -> Variant | None:
    return Variant(arch, mode) if arch and mode else None


def outcome_of(status: str) -> Outcome:
    """From one of our outcomes, or presmoke's status. A table with neither holds passes."""
    return _OUTCOME_OF_STATUS.get(status.lower(), Outcome.FAILED)


def stage_seconds(steps: Sequence[TimedStep], duration_s: float | None) -> list[float | None]:
    """Early presmoke had more kinds of step, and counted the wait for the card as run time."""
    # The case's duration has the wait once, so steps that leave no room for it must include it.
    claimed_s = sum(step.duration_s + (step.wait_s or 0) for step in steps)
    includes_wait = duration_s is not None and claimed_s > duration_s + 0.005
    seconds: list[float | None] = [None, None, None]
    for step in steps:
        by_position = BUILD if seconds[RUN] is None else VERIFY
        stage = RUN if step.npu_slot else _STAGE_OF_KIND.get(step.kind, by_position)
        wait_s = step.wait_s or 0
        if not includes_wait or wait_s > step.duration_s:
            wait_s = 0
        seconds[stage] = round((seconds[stage] or 0) + step.duration_s - wait_s, 6)
    return seconds


def passed_only(seconds: Seconds, outcome: Outcome, failed_stage: int | None = None) -> Seconds:
    """Of a case that did not pass, only a build that it got beyond.

    A run that exited 0 and then failed to verify may have hung until the driver gave up.
    """
    if outcome.status == "PASS" or outcome is Outcome.XPASSED:
        return seconds
    if failed_stage is None:
        failed_stage = max((stage for stage, spent in enumerate(seconds) if spent), default=BUILD)
    return [seconds[BUILD] if failed_stage > BUILD else None, None, None]
