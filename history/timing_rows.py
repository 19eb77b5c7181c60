"""One case's line in a timing file, and how a list of steps becomes one."""

from collections.abc import Sequence
from dataclasses import dataclass

from npuflow.history.samples import Seconds
from npuflow.records.events import Outcome
from npuflow.scheduling.workload import BUILD, RUN, VERIFY
from npuflow.suites.case import Variant

MAX_SECONDS = 1e9

_STAGE_OF_KIND = {"clean": BUILD, "build": BUILD, "run": RUN, "verify": VERIFY}
_OUTCOME_OF_STATUS = {
    "": Outcome.PASSED,
    "pass": Outcome.PASSED,
    "skip": Outcome.SKIPPED,
    **{outcome.value: outcome for outcome in Outcome},
}


@dataclass(frozen=True, slots=True)
class TimingRow:
    name: str
    variant: Variant | None
    outcome: Outcome
    seconds: Seconds


@dataclass(frozen=True, slots=True)
class TimedStep:
    kind: str
    seconds: float
    on_card: bool
    wait_s: float


def variant_of(arch: str | None, mode: str | None) -> Variant | None:
    return Variant(arch, mode) if arch and mode else None


def outcome_of(status: str) -> Outcome:
    """From one of our outcomes, or presmoke's status. A table with neither holds passes."""
    return _OUTCOME_OF_STATUS.get(status.lower(), Outcome.FAILED)


def stage_seconds(steps: Sequence[TimedStep], duration_s: float | None) -> list[float | None]:
    """Early presmoke had more kinds of step, and counted the wait for the card as run time."""
    # The case's duration has the wait once, so steps that leave no room for it must include it.
    claimed_s = sum(step.seconds + step.wait_s for step in steps)
    includes_wait = duration_s is not None and claimed_s > duration_s + 0.005
    seconds: list[float | None] = [None, None, None]
    for step in steps:
        by_position = BUILD if seconds[RUN] is None else VERIFY
        stage = RUN if step.on_card else _STAGE_OF_KIND.get(step.kind, by_position)
        wait_s = step.wait_s if includes_wait and step.wait_s <= step.seconds else 0
        seconds[stage] = round((seconds[stage] or 0) + step.seconds - wait_s, 6)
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
