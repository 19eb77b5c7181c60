"""presmoke's five build orders, with edges where presmoke has the names of cases."""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median

from npuflow.scheduling.ordering.classic_model import ClassicModel, Score, microseconds
from npuflow.scheduling.ordering.dependency_violations import delay_dependents
from npuflow.scheduling.topological_order import required_order
from npuflow.scheduling.workload import Estimate, Workload


@dataclass(frozen=True)
class ClassicOrders:
    """Every sort is stable, so ties keep the suite's order."""

    workload: Workload
    jobs: int
    timings: Mapping[str, Estimate]
    listed: Sequence[str] = ()
    frontload_count: int = 1

    def order(self, strategy: str) -> list[int]:
        first: Sequence[int] = ()
        if strategy == "npu-idle-min" and self.timings:
            return self._least_idle()
        if strategy == "fixed":
            number = {case_id: case for case, case_id in enumerate(self.workload.ids)}
            first = [number[case_id] for case_id in self.listed if case_id in number]
        elif strategy == "build-desc":
            first = self._longest_known_builds
        elif strategy == "frontload-build-desc":
            first = self._longest_known_builds[: self.frontload_count]
        return required_order(self._then_the_rest(first), self.workload.prerequisites)

    def score(self, order: Sequence[int]) -> Score:
        """What presmoke's model of a run makes of a build order."""
        return self._model.score(order)

    def candidates(self) -> Iterator[Sequence[int]]:
        """What `npu-idle-min` starts from, before edges are looked at."""
        build, run, verify = self._model.build_us, self._model.run_us, self._model.verify_us
        longest = self._descending(build)
        shortest = sorted(range(len(self.workload)), key=build.__getitem__)
        yield range(len(self.workload))
        yield longest
        yield shortest
        yield self._descending(run)
        yield self._descending(verify)
        yield self._descending([r + v for r, v in zip(run, verify, strict=True)])
        yield self._then_the_rest(longest[: self.jobs])
        for long_count in range(1, min(self.jobs, len(longest))):
            yield _alternate(longest, long_count, shortest, self.jobs - long_count)

    def _least_idle(self) -> list[int]:
        ids, build_us = self.workload.ids, self._model.build_us
        orders = (required_order(order, self.workload.prerequisites) for order in self.candidates())
        if any(self.workload.needs):
            orders = (delay_dependents(o, self.workload, build_us, self.jobs) for o in orders)
        return min(orders, key=lambda order: (self.score(order), [ids[case] for case in order]))

    @cached_property
    def _model(self) -> ClassicModel:
        """A case with no timing gets, for each stage, the median of the positive known times."""
        known = {
            case_id: [microseconds(s) for s in (timing.build_s, timing.run_s, timing.verify_s)]
            for case_id, timing in self.timings.items()
        }
        usual = [
            round(median([times[stage] for times in known.values() if times[stage] > 0] or [0]))
            for stage in range(3)
        ]
        rows = [known.get(case_id, usual) for case_id in self.workload.ids]
        # Arrays are small enough to stay in the cache, as each candidate reads them at random.
        build_us, run_us, verify_us = (array("q", (row[s] for row in rows)) for s in range(3))
        return ClassicModel(build_us, run_us, verify_us, self.workload.needs, self.jobs)

    @cached_property
    def _longest_known_builds(self) -> list[int]:
        timings = (self.timings.get(case_id) for case_id in self.workload.ids)
        return self._descending([microseconds(t.build_s) if t else 0 for t in timings])

    def _descending(self, values: Sequence[int]) -> list[int]:
        return sorted(range(len(self.workload)), key=values.__getitem__, reverse=True)

    def _then_the_rest(self, first: Iterable[int]) -> list[int]:
        return list(dict.fromkeys((*first, *range(len(self.workload)))))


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
