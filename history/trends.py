"""What has lately changed in a suite's history on one branch, and in which run."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from operator import add
from typing import NamedTuple

from npuflow.history.past import Pasts
from npuflow.history.runs import Viewpoint
from npuflow.history.shifts import shift_in
from npuflow.history.table import METRICS_BIT, OUTCOME_BITS, OUTCOMES, STAGE_BITS, Row, Table
from npuflow.records.outcomes import Outcome

LATE_RUNS = 10
"""A change is news if it began in one of this many latest runs that had the case."""
SLOWER_SHARE = 0.5
SLOWER_BY_S = 1.0
"""Over all the runs since, so that a short case counts once it has stayed slow."""
DRIFT_SHARE = 0.1

_LEAST_SLOWER_MS = 100
_COMPARED_RUNS = 30


class Course(NamedTuple):
    """What a case's outcomes say. A run is named by its place in `BranchRuns.rows`."""

    outcomes: bytes
    """By run, a number of `OUTCOMES`."""
    now: str
    """failing, passing, blocked, skipped, xfailed or removed."""
    failing_since: int | None
    last_good: int | None
    flaky_since: int | None
    flaky_rate: float | None
    is_newly_failing: bool
    is_newly_flaky: bool
    has_metrics: bool


class Trend(NamedTuple):
    metric: str | None
    """None for the case's time, in seconds."""
    since: int
    before: float
    now: float


class BranchRuns:
    """The runs of the viewpoint's branch, oldest first. Use it during the transaction."""

    def __init__(self, table: Table, viewpoint: Viewpoint) -> None:
        pasts, width = Pasts(table, viewpoint), len(table.case_ids)
        self._table, self._pasts = table, pasts
        self._indexes = pasts.comparison.branch_runs[::-1]
        self.rows = [pasts.rows[index] for index in self._indexes]
        self._places = {index: place for place, index in enumerate(self._indexes)}
        full = (at for at, row in enumerate(self.rows) if _is_whole(row))
        self._last_full = max(full, default=0)
        self._milliseconds = cache(lambda at: _milliseconds(self.rows[at], width))
        self._metrics = cache(lambda at: _metrics(self.rows[at]))

    def cases(self) -> Iterator[tuple[str, int, Course]]:
        """Those that ran on the branch, with their ids and numbers."""
        course_of = cache(self._course)  # most cases have the same marks: they pass every time
        for case_id, number, marks in self._table.columns(self._pasts.rows):
            if course := course_of(marks):
                yield case_id, number, course

    def _course(self, marks: bytes) -> Course | None:
        comparison, places = self._pasts.comparison, self._places
        codes = bytes(marks[index] & OUTCOME_BITS for index in self._indexes)
        known = [(at, OUTCOMES[code]) for at, code in enumerate(codes) if code]
        if not known:
            return None
        standing = comparison.standing(marks)
        ends = standing.first_failure, standing.last_pass
        failing, good = (None if index is None else places.get(index) for index in ends)
        if failing is None and standing.last_status == "FAIL":  # as where runs have no commits
            passes = [at for at, outcome in known if outcome and outcome.status == "PASS"]
            good = max(passes, default=None)
            failures = (at for at, outcome in known if outcome and outcome.status == "FAIL")
            failing = next((at for at in failures if good is None or at > good), None)
        flaky = min((places[i] for i in comparison.flaky_runs(marks) if i in places), default=None)
        lately = known[-LATE_RUNS:][0][0]
        now = self._now(standing.last_status, known)
        is_failing = now == "failing" and failing is not None
        return Course(
            outcomes=codes,
            now=now,
            failing_since=failing if is_failing else None,
            last_good=good,
            flaky_since=flaky,
            flaky_rate=standing.flaky_rate,
            is_newly_failing=is_failing and (failing or 0) >= max(1, lately),
            is_newly_flaky=now != "removed" and flaky is not None and flaky >= lately,
            has_metrics=any(mark & METRICS_BIT for mark in marks),
        )

    def _now(self, status: str | None, known: Sequence[tuple[int, Outcome | None]]) -> str:
        if known[-1][0] < self._last_full:
            return "removed"
        latest = next((outcome for _, outcome in known[::-1] if outcome != Outcome.NOT_RUN), None)
        if latest in (Outcome.BLOCKED, Outcome.SKIPPED, Outcome.XFAILED):
            return latest.value
        return {"FAIL": "failing", "PASS": "passing"}.get(status or "", "skipped")

    def latest(self, count: int) -> range:
        return range(len(self.rows))[-count:]

    def milliseconds(self, number: int, runs: range) -> list[int]:
        """Zero stands for a run in which no stage passed."""
        return [self._milliseconds(at)[number] for at in runs]

    def metrics(self, number: int, runs: range) -> dict[str, list[float | None]]:
        by_run = [self._metrics(at).get(number, {}) for at in runs]
        names = dict.fromkeys(name for metrics in by_run for name in metrics)
        return {name: [metrics.get(name) for metrics in by_run] for name in names}

    def trends(self, number: int, course: Course) -> Iterator[Trend]:
        runs = self.latest(_COMPARED_RUNS)
        latest_ms = max(self.milliseconds(number, runs[-2:]))
        if course.now == "passing" and latest_ms >= _LEAST_SLOWER_MS:
            # A case that failed was timed only up to there.
            times = zip(runs, self.milliseconds(number, runs), strict=True)
            passes = {at: ms / 1000 for at, ms in times if ms and _passed(course.outcomes[at])}
            has_risen = latest_ms / 1000 > (1 + SLOWER_SHARE) * min(passes.values(), default=0)
            if has_risen and (trend := _trend(None, passes, SLOWER_SHARE)):
                lost_s = (trend.now - trend.before) * sum(at >= trend.since for at in passes)
                if lost_s >= SLOWER_BY_S:
                    yield trend
        if course.has_metrics and course.now != "removed":
            for name, values in self.metrics(number, runs).items():
                known = {at: v for at, v in zip(runs, values, strict=True) if v is not None}
                if trend := _trend(name, known, DRIFT_SHARE):
                    yield trend


def _is_whole(row: Row) -> bool:
    """Whether a case that it lacks is no longer in the suite."""
    run = row.run
    return run.kind == "full" and run.wall_s is not None and not (run.builds_only or run.unfinished)


def _passed(code: int) -> bool:
    outcome = OUTCOMES[code]
    return outcome is not None and outcome.status == "PASS"


def _trend(metric: str | None, by_run: Mapping[int, float], least_share: float) -> Trend | None:
    shift = shift_in(list(by_run.values()), least_share)
    return Trend(metric, list(by_run)[shift.first], shift.before, shift.now) if shift else None


def _milliseconds(row: Row, width: int) -> Sequence[int]:
    """By case number, the time of the stages that passed."""
    kinds = set(row.marks)
    total: Sequence[int] = [0] * width
    for stage, bit in enumerate(STAGE_BITS):
        if any(mark & bit for mark in kinds):
            own = row.microseconds(stage)
            total = [*map(add, total, own), *total[len(own) :]]
    return array("q", (-(-microseconds // 1000) for microseconds in total))


def _metrics(row: Row) -> Mapping[int, Mapping[str, float]]:
    return row.metrics if max(row.marks, default=0) & METRICS_BIT else {}
