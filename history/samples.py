"""What one run showed of one case, and what the history concludes from several such samples."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import NamedTuple

from npuflow.records.events import Status
from npuflow.scheduling.workload import Estimate
from npuflow.suites.case import STAGES, Stage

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
    timeouts_s: Seconds = (None, None, None)
    usual: Estimate | None = None
    """The estimate, unless it had to be borrowed from an unrelated branch."""
    usual_metrics: Mapping[str, float] = {}
    last_status: Status | None = None
    failing_since: str | None = None
    last_good: str | None = None
    flaky_rate: float | None = None
    failed_recently: bool = False

    def timeout_s(self, stage: Stage) -> float | None:
        """The limit for `timeout: auto`; None until the stage has passed once."""
        return self.timeouts_s[STAGES.index(stage)]


def limit_s(passes_s: Sequence[float]) -> float:
    """Newest first. Generous, as ending a healthy case costs more than waiting on a hung one."""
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
