"""What one run showed of one case, and what the history concludes from several such samples."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median, median_low
from typing import NamedTuple

from npuflow.records.events import Ending, Outcome, Status
from npuflow.records.record import Record, StageRecord
from npuflow.scheduling.workload import Estimate
from npuflow.suites.case import STAGES, Stage

KEPT = 10
RECENT = 5

Seconds = Sequence[float | None]
"""By stage; None for one that did not pass."""


class Sample(NamedTuple):
    run_id: str
    at_epoch_s: float
    outcome: str
    seconds: Seconds
    memory_bytes: int = 0
    metrics: Mapping[str, float] | None = None


@dataclass(frozen=True, slots=True)
class Past:
    estimate: Estimate | None
    """None if no stage has passed yet."""
    last_status: Status | None
    timeouts_s: Seconds = (None, None, None)

    def timeout_s(self, stage: Stage) -> float | None:
        """The limit for `timeout: auto`; None until the stage has passed once."""
        return self.timeouts_s[STAGES.index(stage)]


def samples_of(record: Record) -> Iterator[tuple[str, Sample]]:
    """By case id. A stage teaches its first pass, since a retry finds the build half done."""
    at_epoch_s = record.start.started_at.timestamp()
    for case_id, case in record.cases.items():
        passed: dict[Stage, StageRecord] = {}
        for attempt in case.attempts:
            # A run that exited 0 and then failed to verify may have hung until the driver gave up.
            sound = all(stage.ending is Ending.PASSED for stage in attempt)
            for stage in attempt:
                if stage.ending is Ending.PASSED and (sound or stage.stage is Stage.BUILD):
                    passed.setdefault(stage.stage, stage)
        if passed or case.ended:
            seconds = [_seconds(passed[stage]) if stage in passed else None for stage in STAGES]
            peak = passed[Stage.BUILD].peak_bytes if Stage.BUILD in passed else 0
            yield case_id, Sample(record.start.run_id, at_epoch_s, case.outcome, seconds, peak)


def _seconds(stage: StageRecord) -> float:
    return round(sum(step.duration_s for step in stage.steps) or stage.duration_s, 4)


def with_sample(samples: Sequence[Sample], new: Sample) -> list[Sample]:
    """Oldest first. However long a case keeps failing, its last passes stay."""
    merged = [sample for sample in samples if sample.run_id != new.run_id]
    merged.append(new)
    merged.sort(key=lambda sample: sample.at_epoch_s)
    teachers = {
        run_id
        for stage in range(len(STAGES))
        for run_id in [s.run_id for s in merged if s.seconds[stage] is not None][-RECENT:]
    }
    return [sample for sample in merged[:-KEPT] if sample.run_id in teachers] + merged[-KEPT:]


def passes_s(samples: Sequence[Sample], stage: int) -> list[float]:
    return [seconds for sample in samples if (seconds := sample.seconds[stage]) is not None]


def usual_s(passes: Sequence[float]) -> float | None:
    """Of two middle values the lower, since an outlier is nearly always a slow one."""
    return median_low(passes[-RECENT:]) if passes else None


def limit_s(passes: Sequence[float]) -> float | None:
    """Generous, as ending a healthy case costs more than waiting on a hung one."""
    if not passes:
        return None
    slack_s = 30 / min(len(passes), 3)
    return float(round(max(10 * median(passes[-RECENT:]), 2 * max(passes)) + slack_s))


def peak_bytes(samples: Sequence[Sample]) -> int:
    """The highest of late: a build that had little to do says nothing of a full one."""
    return max([s.memory_bytes for s in samples if s.memory_bytes][-RECENT:], default=0)


def last_status(samples: Sequence[Sample]) -> Status | None:
    ended = (s.outcome for s in reversed(samples) if s.outcome != Outcome.NOT_RUN)
    return next((Outcome(outcome).status for outcome in ended), None)


def has_passed(samples: Sequence[Sample]) -> bool:
    return any(Outcome(sample.outcome).status == "PASS" for sample in samples)
