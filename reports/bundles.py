"""Join the short runs of a very large suite, so that its timeline is quick to analyse and draw.

A bundle is one case that stands for runs which followed each other on one slot. It ends when the
last of them did, and it is as long as all of them together. So every sum stays exact.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

from npuflow.records.outcomes import StepResult
from npuflow.records.record import CaseRecord, Record
from npuflow.reports.results import command_times
from npuflow.suites.case import Stage

MOST_APART = 10_000
"""The cases of a larger run are bundled."""

_BUNDLES = 4000
_LEAST_IN_A_LANE = 200
_LONG_WAIT_S = 0.05
_constraints = attrgetter(
    "needs", "after", "group", "cards", "needs_whole_cards", "locks", "serial", "cpu_slots"
)


@dataclass(slots=True, eq=False)
class _Bundle:
    case: CaseRecord
    """The first that failed, or else the first."""
    constraints: object
    start_s: float
    end_s: float
    busy_s: float = 0.0
    peak_bytes: int = 0
    device_bytes: int = 0
    size: int = 0

    def add(self, case: CaseRecord, start_s: float, end_s: float) -> None:
        stage = case.stages[0]
        if stage.ending == "failed" and not self.case.stages[0].failed:
            self.case = case
        self.end_s = end_s
        self.busy_s += end_s - start_s
        self.size += 1
        if stage.device_memory_bytes > self.device_bytes:
            self.device_bytes = stage.device_memory_bytes
        for step in stage.steps:
            if step.peak_bytes > self.peak_bytes:
                self.peak_bytes = step.peak_bytes

    def as_case(self) -> CaseRecord:
        if self.size == 1:
            return self.case
        start_s = max(self.start_s, self.end_s - self.busy_s)
        step = StepResult(Stage.RUN, "", 0, start_s, self.busy_s, peak_bytes=self.peak_bytes)
        stage = replace(self.case.stages[0], start_s=start_s, end_s=self.end_s, steps=(step,))
        stage.device_memory_bytes = self.device_bytes
        ended = self.case.ended and replace(self.case.ended, at_s=self.end_s)
        return CaseRecord(self.case.case, [stage], ended=ended)


def bundled(record: Record) -> tuple[list[CaseRecord], dict[str, int]]:
    """The cases that started, and by id how many runs each bundle among them stands for."""
    edges = {case.needs + case.after for case in record.start.cases}
    waited_for = {name for names in edges for name in names}
    apart, runs = [], []
    for name, case in record.cases.items():
        if len(case.stages) == 1 and name not in waited_for and _is_ordinary(case):
            runs.append(case)
        elif case.stages:
            apart.append(case)
            runs += (CaseRecord(case.case, [s]) for s in case.stages if s.stage is Stage.RUN)
    runs.sort(key=lambda case: case.stages[0].start_s)
    pools = record.start.pools
    in_a_lane = max(_LEAST_IN_A_LANE, _BUNDLES // (pools.cards * pools.slots or pools.cpu_slots))
    bundles = list(_joined(runs, longest_s=record.now_s / in_a_lane))
    sizes = {bundle.case.case.id: bundle.size for bundle in bundles if bundle.size > 1}
    return apart + [bundle.as_case() for bundle in bundles], sizes


def _is_ordinary(case: CaseRecord) -> bool:
    """All the idle time within a bundle counts as hand-offs."""
    (stage,) = case.stages
    if not case.ended or stage.stage != "run" or "," in (stage.card or ""):
        return False
    if stage.worker_start_s > _LONG_WAIT_S:
        return False
    if stage.ending == "failed":
        return stage.end_s - command_times(stage)[1] < _LONG_WAIT_S
    return stage.ending in ("passed", "skipped")


def _joined(runs: Sequence[CaseRecord], longest_s: float) -> Iterator[_Bundle]:
    """`runs` are in order of start. One with no result stays apart, and ends its cards' bundles."""
    growing: dict[str, dict[int, list[_Bundle]]] = defaultdict(lambda: defaultdict(list))
    for case in runs:
        (stage,) = case.stages
        if not case.ended:
            for card in stage.cards or [""]:
                growing.pop(card, None)
            continue
        start_s, end_s = command_times(stage)
        # Runs on the CPU, and shares of a card, overlap in one slot.
        lane, constraints = growing[stage.card or ""][stage.slot], _constraints(case.case)
        for bundle in tuple(lane):
            if bundle.end_s <= start_s:
                if bundle.constraints == constraints and end_s - bundle.start_s <= longest_s:
                    bundle.add(case, start_s, end_s)
                    break
                lane.remove(bundle)
        else:
            lane.append(bundle := _Bundle(case, constraints, start_s, end_s))
            bundle.add(case, start_s, end_s)
            yield bundle
