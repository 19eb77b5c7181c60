"""What one run showed of one case, and what the history concludes from several such samples."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import NamedTuple

from npuflow.records.outcomes import Status
from npuflow.scheduling.workload import Estimate
from npuflow.suites.case import STAGES, Stage

MICROSECONDS = 1e6
RECENT = 5
"""How many passes make an estimate."""
LATELY = 10
"""How many passes make a time limit, and how many results count as recent."""

Seconds = Sequence[float | None]
"""By stage; None for one that did not pass."""


class Sample(NamedTuple):
    run_id: str
    at_epoch_s: float
    outcome: str
    seconds: Seconds
    memory_bytes: int = 0
    metrics: Mapping[str, float] | None = None


class Past(NamedTuple):
    """Fields that `PlannedCase` has too mean the same there."""

    estimate: Estimate | None = None
    """None if no stage has passed yet."""
    passes_us: Sequence[Sequence[int]] = ((), (), ())
    """By stage, the times of its latest passes, newest first."""
    usual: Estimate | None = None
    """The estimate, unless it had to be borrowed from an unrelated branch."""
    usual_metrics: Mapping[str, float] = {}
    last_status: Status | None = None
    failing_since: str | None = None
    last_good: str | None = None
    flaky_rate: float | None = None
    failed_recently: bool = False
    last_bad: str | None = None
    """If it is failing, the commit of its latest failure."""
    last_run_epoch_s: float | None = None
    """When it last had any result, on any branch. Long ago, this and `estimate` may be all."""

    def timeout_s(self, stage: Stage) -> float | None:
        """The limit for `timeout: auto`; None until the stage has passed once.

        It is generous, as ending a healthy case costs more than waiting on a hung one.
        """
        if not (passes_s := [us / MICROSECONDS for us in self.passes_us[STAGES.index(stage)]]):
            return None
        slack_s = 30 / min(len(passes_s), 3)
        return float(round(max(10 * median(passes_s[:RECENT]), 2 * max(passes_s)) + slack_s))


def telling(samples: Sequence[Sample]) -> list[Sample]:
    """Of all samples, oldest first, the latest and those that the estimate comes from."""
    passes = {
        run_id
        for stage in range(len(STAGES))
        for run_id in [s.run_id for s in samples if s.seconds[stage] is not None][-RECENT:]
    }
    return [s for s in samples[:-LATELY] if s.run_id in passes] + list(samples[-LATELY:])
