"""presmoke's model of a run: one card, and builds that ignore edges.

It is not what a run does. `npu-idle-min` keeps it so that its orders stay those that users know;
every predicted time comes from the simulator. Whole microseconds make ties exact.
"""

from collections.abc import Sequence
from heapq import heapreplace
from typing import NamedTuple

from npuflow.scheduling.topological_order import Edges
from npuflow.suites.frozen import frozen


def microseconds(seconds: float) -> int:
    return round(seconds * 1_000_000)


class Score(NamedTuple):
    """Less is better, compared in this order."""

    violation_us: int
    """Over all `needs`: how long before the prerequisite's build ends the dependent's starts."""
    idle_us: int
    makespan_us: int


@frozen()
class ClassicModel:
    build_us: Sequence[int]
    run_us: Sequence[int]
    verify_us: Sequence[int]
    needs: Edges
    jobs: int

    def score(self, order: Sequence[int]) -> Score:
        built_us = self._build_ends(order)
        makespan_us = self._makespan(order, built_us)
        return Score(self._violation(order, built_us), makespan_us - sum(self.run_us), makespan_us)

    def _build_ends(self, order: Sequence[int]) -> list[int]:
        """By position in `order`."""
        workers = [0] * min(self.jobs, len(order))
        built_us = []
        for build_us in _in_order(self.build_us, order):
            built_us.append(end_us := workers[0] + build_us)
            heapreplace(workers, end_us)
        return built_us

    def _violation(self, order: Sequence[int], built_us: Sequence[int]) -> int:
        if not any(self.needs):
            return 0
        end_us = dict(zip(order, built_us, strict=True))
        return sum(
            max(0, end_us[prerequisite] - end_us[case] + self.build_us[case])
            for case, needs in enumerate(self.needs)
            for prerequisite in needs
        )

    def _makespan(self, order: Sequence[int], built_us: Sequence[int]) -> int:
        run_us, verify_us = _in_order(self.run_us, order), _in_order(self.verify_us, order)
        positions = range(len(order))
        card_us = 0
        ran_us = [0] * len(order)
        for position in sorted(positions, key=built_us.__getitem__):
            card_us = ran_us[position] = max(card_us, built_us[position]) + run_us[position]
        workers = [0] * min(self.jobs, len(order))
        for position in sorted(positions, key=ran_us.__getitem__):
            heapreplace(workers, max(workers[0], ran_us[position]) + verify_us[position])
        return max(workers, default=0)


def _in_order(values: Sequence[int], order: Sequence[int]) -> list[int]:
    return [values[case] for case in order]
