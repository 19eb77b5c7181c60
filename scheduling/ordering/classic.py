"""presmoke's five build orders, with edges where presmoke has the names of cases."""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from statistics import median

from npuflow.scheduling.ordering.classic_model import ClassicModel, Score, microseconds
from npuflow.scheduling.ordering.dependency_violations import delay_dependents
from npuflow.scheduling.topological_order import required_order
from npuflow.scheduling.workload import Estimate, Workload


class ClassicOrders:
    """Every sort is stable, so ties keep the suite's order."""

    def __init__(
        self,
        workload: Workload,
        jobs: int,
        timings: Mapping[str, Estimate],
        listed: Sequence[str] = (),
        frontload_count: int = 1,
    ) -> None:
        self._workload = workload
        self._jobs = jobs
        self._timings = timings
        self._listed = listed
        self._frontload_count = frontload_count
        self._cases = range(len(workload))
        self._prerequisites = workload.prerequisites

    def order(self, strategy: str) -> list[int]:
        first: Sequence[int] = ()
        if strategy == "npu-idle-min" and self._timings:
            return self._least_idle()
        if strategy == "fixed":
            number = {case_id: case for case, case_id in enumerate(self._workload.ids)}
            first = [number[case_id] for case_id in self._listed if case_id in number]
        elif strategy == "build-desc":
            first = self._longest_known_builds
        elif strategy == "frontload-build-desc":
            first = self._longest_known_builds[: self._frontload_count]
        return required_order(self._then_the_rest(first), self._prerequisites)

    def score(self, order: Sequence[int]) -> Score:
        """What presmoke's model of a run makes of a build order."""
        return self._model.score(order)

    def candidates(self) -> Iterator[Sequence[int]]:
        """What `npu-idle-min` starts from, before edges are looked at."""
        build, run, verify = self._model.build_us, self._model.run_us, self._model.verify_us
        longest = self._descending(build)
        shortest = sorted(self._cases, key=build.__getitem__)
        yield self._cases
        yield longest
        yield shortest
        yield self._descending(run)
        yield self._descending(verify)
        yield self._descending([r + v for r, v in zip(run, verify, strict=True)])
        yield self._then_the_rest(longest[: self._jobs])
        for long_count in range(1, min(self._jobs, len(longest))):
            yield _alternate(longest, long_count, shortest, self._jobs - long_count)

    def _least_idle(self) -> list[int]:
        ids, build_us = self._workload.ids, self._model.build_us
        orders = (required_order(order, self._prerequisites) for order in self.candidates())
        if any(self._workload.needs):
            orders = (
                delay_dependents(order, self._workload, self._prerequisites, build_us, self._jobs)
                for order in orders
            )
        best: list[list[int]] = []
        least = None
        for order in orders:
            score = self.score(order)
            if least is None or score < least:
                best, least = [], score
            if score == least:
                best.append(order)
        return min(best, key=lambda order: [ids[case] for case in order])

    @cached_property
    def _model(self) -> ClassicModel:
        """A case with no timing gets, for each stage, the median of the positive known times."""
        known = {
            case_id: [microseconds(s) for s in (timing.build_s, timing.run_s, timing.verify_s)]
            for case_id, timing in self._timings.items()
        }
        usual = [
            round(median([times[stage] for times in known.values() if times[stage] > 0] or [0]))
            for stage in range(3)
        ]
        rows = [known.get(case_id, usual) for case_id in self._workload.ids]
        # Arrays are small enough to stay in the cache, as each candidate reads them at random.
        build_us, run_us, verify_us = (array("q", (row[s] for row in rows)) for s in range(3))
        return ClassicModel(build_us, run_us, verify_us, self._workload.needs, self._jobs)

    @cached_property
    def _longest_known_builds(self) -> list[int]:
        timings = (self._timings.get(case_id) for case_id in self._workload.ids)
        return self._descending([microseconds(t.build_s) if t else 0 for t in timings])

    def _descending(self, values: Sequence[int]) -> list[int]:
        return sorted(self._cases, key=values.__getitem__, reverse=True)

    def _then_the_rest(self, first: Iterable[int]) -> list[int]:
        return list(dict.fromkeys((*first, *self._cases)))


def _alternate(
    longest: Sequence[int], long_count: int, shortest: Sequence[int], short_count: int
) -> list[int]:
    taken: dict[int, None] = {}
    turns = ((iter(longest), long_count), (iter(shortest), short_count))
    while len(taken) < len(longest):
        for source, count in turns:
            full = len(taken) + count
            for case in source:
                taken[case] = None
                if len(taken) == full:
                    break
    return list(taken)
