"""Conclude each case's `Past` from a suite's table."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

from npuflow.history.comparison import Comparison, is_pass, latest_with
from npuflow.history.estimates import PartialEstimate
from npuflow.history.runs import Viewpoint, usual_metrics
from npuflow.history.samples import MICROSECONDS, RECENT, Past
from npuflow.history.table import (
    LAST_RUN,
    LAST_RUN_US,
    METRICS_BIT,
    STAGE_BITS,
    Column,
    Table,
    has_result,
)
from npuflow.scheduling.workload import Estimate

_Reader = Callable[[int], Past]
_NO_METRICS: dict[str, float] = {}


class PastsById(Mapping[str, Past]):
    """Each is worked out when it is asked for, since a million of them would fill the memory."""

    def __init__(self, numbers: Mapping[str, int], readers: Sequence[_Reader]) -> None:
        self._numbers, self._readers = numbers, readers

    def __getitem__(self, case_id: str) -> Past:
        number = self._numbers[case_id]
        return self._readers[number](number)

    def __contains__(self, case_id: object) -> bool:
        return case_id in self._numbers

    def __iter__(self) -> Iterator[str]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)


class Pasts:
    """A bisect's runs are left out, since they say nothing of the present."""

    def __init__(self, table: Table, viewpoint: Viewpoint) -> None:
        self._table = table
        self.rows = [row for row in table.rows() if row.run.kind != "bisect"]
        self.comparison = Comparison([row.run for row in self.rows], viewpoint)
        self._last_run, self._last_run_us = table.facts(LAST_RUN), table.facts(LAST_RUN_US)

    def __iter__(self) -> Iterator[tuple[Column, Past]]:
        reader = cache(self._reader)  # most cases have the same marks: they pass every time
        for column in self._table.columns(self.rows):
            yield column, reader(column.marks)(column.number)

    def by_id(self) -> PastsById:
        """It reads all that it needs now, and so outlasts the transaction."""
        ids, reader = self._table.case_ids, cache(self._reader)
        last_run, last_run_us = self._last_run, self._last_run_us

        def outlasting_its_runs(number: int) -> Past:
            run_s = last_run_us[number] / MICROSECONDS
            estimate = PartialEstimate(0.0, run_s, 0.0) if run_s else None
            return Past(estimate, last_run_epoch_s=last_run[number])

        readers: list[_Reader] = [outlasting_its_runs] * len(ids)
        for _, number, marks in self._table.columns(self.rows):
            readers[number] = reader(marks)
        numbers = {
            case_id: number
            for number, case_id in enumerate(ids)
            if case_id and (last_run[number] or readers[number] is not outlasting_its_runs)
        }
        return PastsById(numbers, readers)

    def _reader(self, marks: bytes) -> _Reader:
        """From the number of a case with these marks to its past."""
        rows, comparison = self.rows, self.comparison
        status, *ends, flaky_rate, failed_recently = comparison.standing(marks)
        since, bad, good = (None if end is None else rows[end].run.commit for end in ends)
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
        with_result = (row for row, mark in zip(rows, marks, strict=True) if has_result(mark))
        ran_s = next((row.run.at_epoch_s for row in with_result if not row.run.builds_only), 0)
        last_run = self._last_run

        def past_of(number: int) -> Past:
            seconds, passes_us = [0.0, 0.0, 0.0], list[Sequence[int]](((), (), ()))
            for stage, recent, latest in stages:
                # Of two middle values the lower, since an outlier is nearly always a slow one.
                times = sorted([run[number] for run in recent])
                seconds[stage] = times[(len(times) - 1) // 2] / MICROSECONDS
                passes_us[stage] = [run[number] for run in latest]
            # The highest of late: a build that had little to do says nothing of a full one.
            peaks = memories and [peak for run in memories if (peak := run[number])][:RECENT]
            build_s, run_s, verify_s = seconds
            estimate = (
                kind(build_s, run_s, verify_s, max(peaks) if peaks else 0) if stages else None
            )
            return Past(
                estimate,
                passes_us,
                estimate if is_usual else None,
                usual_metrics(run[number] for run in metrics) if metrics else _NO_METRICS,
                status,
                since,
                good,
                flaky_rate,
                failed_recently,
                bad,
                max(ran_s, last_run[number]) or None,
            )

        return past_of
