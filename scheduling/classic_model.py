"""presmoke's model of a run: one card, and builds that ignore edges.

It is not what a run does. `npu-idle-min` keeps it so that its orders stay those that users know;
every predicted time comes from the simulator. Whole microseconds make ties exact.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from heapq import heapreplace
from typing import NamedTuple

from npuflow.scheduling.workload import Edges


def microseconds(seconds: float) -> int:
    return round(seconds * 1_000_000)


class Score(NamedTuple):
    """Less is better, compared in this order."""

    violation_us: int
    """Over all `needs`: how long before the prerequisite's build ends the dependent's starts."""
    idle_us: int
    makespan_us: int


@dataclass(frozen=True, slots=True)
class ClassicModel:
    build_us: Sequence[int]
    run_us: Sequence[int]
    verify_us: Sequence[int]
    needs: Edges
    jobs: int

    def score(self, order: Sequence[int]) -> Score:
        built_us = self._build_ends(order)
        violation_us = sum(
            max(0, built_us[prerequisite] - built_us[case] + self.build_us[case])
            for case, needs in enumerate(self.needs)
            for prerequisite in needs
        )
        makespan_us = self._makespan(order, built_us)
        return Score(violation_us, makespan_us - sum(self.run_us), makespan_us)

    def _build_ends(self, order: Sequence[int]) -> list[int]:
        workers = [0] * min(self.jobs, len(order))
        built_us = [0] * len(order)
        for case in order:
            built_us[case] = workers[0] + self.build_us[case]
            heapreplace(workers, built_us[case])
        return built_us

    def _makespan(self, order: Sequence[int], built_us: Sequence[int]) -> int:
        card_us = 0
        ran = []
        for position in sorted(range(len(order)), key=[built_us[c] for c in order].__getitem__):
            case = order[position]
            card_us = max(card_us, built_us[case]) + self.run_us[case]
            ran.append((card_us, position))
        workers = [0] * min(self.jobs, len(order))
        for ran_us, position in sorted(ran):
            heapreplace(workers, max(workers[0], ran_us) + self.verify_us[order[position]])
        return max(workers, default=0)
