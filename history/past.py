"""Conclude each case's `Past` from a suite's table."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

from npuflow.history.comparison import Comparison, is_pass, latest_with
from npuflow.history.estimates import PartialEstimate
from npuflow.history.runs import Viewpoint, usual_metrics
from npuflow.history.samples import RECENT, Past, limit_s
from npuflow.history.table import METRICS_BIT, MICROSECONDS, STAGE_BITS, Column, Table
from npuflow.scheduling.workload import Estimate

_NO_METRICS: dict[str, float] = {}


class Pasts:
    """A bisect's runs are left out, since they say nothing of the present."""

    def __init__(self, table: Table, viewpoint: Viewpoint) -> None:
        self._table = table
        self.rows = [row for row in table.rows() if row.run.kind != "bisect"]
        self.comparison = Comparison([row.run for row in self.rows], viewpoint)

    def __iter__(self) -> Iterator[tuple[Column, Past]]:
        reader = cache(self._reader)  # most cases have the same marks: they pass every time
        for column in self._table.columns(self.rows):
            yield column, reader(column.marks)(column.number)

    def _reader(self, marks: bytes) -> Callable[[int], Past]:
        """From the number of a case with these marks to its past."""
        rows, comparison = self.rows, self.comparison
        status, first, last, flaky_rate, failed_recently = comparison.standing(marks)
        since, good = (None if end is None else rows[end].run.commit for end in (first, last))
        stages, memories = [], list[Sequence[int]]()
        has_passed, is_usual = False, True
        for stage, bit in enumerate(STAGE_BITS):
            if anywhere := latest_with(marks, bit):
                usual = comparison.usual(marks, bit)
                is_usual &= bool(usual)
                has_passed = has_passed or any(
                    is_pass(marks[index]) and not rows[index].run.builds_only for index in anywhere
                )
                recent = [rows[index].microseconds(stage) for index in usual or anywhere[:RECENT]]
                stages.append((stage, recent, [rows[i].microseconds(stage) for i in anywhere]))
                if stage == 0:
                    memories = [rows[index].memory_bytes() for index in anywhere]
        measured = latest_with(marks, METRICS_BIT) and comparison.usual(marks, METRICS_BIT)
        metrics = [rows[index].metrics for index in measured]
        kind = Estimate if has_passed else PartialEstimate

        def past_of(number: int) -> Past:
            seconds, limits = [0.0, 0.0, 0.0], list[float | None]((None, None, None))
            for stage, recent, latest in stages:
                # Of two middle values the lower, since an outlier is nearly always a slow one.
                times = sorted([run[number] for run in recent])
                seconds[stage] = times[(len(times) - 1) // 2] / MICROSECONDS
                limits[stage] = limit_s([run[number] / MICROSECONDS for run in latest])
            # The highest of late: a build that had little to do says nothing of a full one.
            peaks = memories and [peak for run in memories if (peak := run[number])][:RECENT]
            build_s, run_s, verify_s = seconds
            estimate = (
                kind(build_s, run_s, verify_s, max(peaks) if peaks else 0) if stages else None
            )
            return Past(
                estimate,
                tuple(limits),
                estimate if is_usual else None,
                usual_metrics(run[number] for run in metrics) if metrics else _NO_METRICS,
                status,
                since,
                good,
                flaky_rate,
                failed_recently,
            )

        return past_of
