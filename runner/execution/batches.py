"""Send the quick cases of a sequence to their worker together, and record their passes together."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from npuflow.records.events import BatchPassed
from npuflow.records.layout import log_name
from npuflow.runner.execution.result_tracker import ResultTracker
from npuflow.runner.execution.stage import RunContext
from npuflow.scheduling.dispatcher import Dispatcher
from npuflow.sources.executor import Done, Placement, QuietPass, StageRequest
from npuflow.suites.case import Case, Stage

QUICK_S = 0.02
MOST_CASES = 256
_FIRST_CASES = 8


class Batcher:
    """A sequence gets a batch after a quick case. Its batches grow for as long as they pass."""

    def __init__(
        self,
        cases: Sequence[Case],
        attempts: Sequence[int],
        dispatcher: Dispatcher,
        tracker: ResultTracker,
        context: RunContext,
    ) -> None:
        """`cases` and their `attempts` so far are numbered as in the dispatcher."""
        self.cases = cases
        self.dispatcher = dispatcher
        self.tracker = tracker
        self.context = context
        self._attempts = attempts
        self._sizes: dict[tuple[int, ...], int] = {}
        """By placement, how many cases its next batch may have."""

    def members(self, first: int, placement: Placement) -> list[int]:
        """The batch that a case opens whose run has been dispatched. Empty if there is none."""
        if not (most := self._sizes.get(placement.slots)):
            return []
        return self.dispatcher.open_batch(first, most, QUICK_S, self._is_plain)

    def run_took(self, placement: Placement, seconds: float) -> None:
        size = self._sizes.get(placement.slots) or _FIRST_CASES
        self._sizes[placement.slots] = size if seconds < QUICK_S else 0

    def batch_ended(self, placement: Placement, passed: int, sent: int) -> None:
        size = self._sizes.get(placement.slots, 0) if passed == sent else 0
        self._sizes[placement.slots] = min(MOST_CASES, max(size, 2 * passed, 2))

    def _is_plain(self, number: int) -> bool:
        """Whether nothing but its own pass decides its result."""
        case = self.cases[number]
        is_judged = case.xfail or case.junit or case.metrics or case.cleanup or case.repeat_of
        is_known = self.context.outputs.known.entries_of(case.id)
        return not (is_judged or is_known or self._attempts[number])


@dataclass(slots=True)
class RunningBatch:
    """A `CaseBatch`. In the dispatcher, its next case is the one that runs."""

    batcher: Batcher
    numbers: Sequence[int]
    cases: Sequence[Case]
    placement: Placement
    slot: int
    """Among the slots of its card."""
    begin_single: Callable[[int, float], tuple[StageRequest, Done]]
    on_end: Callable[[], None]
    _passed: int = 0
    _since_s: float = 0.0

    def __post_init__(self) -> None:
        self._since_s = time.monotonic()

    def variables(self, case: Case) -> Mapping[str, str]:
        return self.batcher.context.stage_env(case, self.log_of(case), self.placement)

    def log_of(self, case: Case) -> str:
        return f"{self.batcher.context.results}/{log_name(case.id, Stage.RUN, 1)}"

    def passed(self, passes: Sequence[QuietPass]) -> None:
        if not passes:
            return
        batcher, first, origin = self.batcher, self._passed, self.batcher.context.origin
        self._passed += len(passes)
        self._since_s = passes[-1].start_s + passes[-1].duration_s
        sizes = tuple(each.device_memory_bytes for each in passes)
        event = BatchPassed(
            at_s=self._since_s - origin,
            card=self.placement.env["NPUFLOW_CARD"] if self.placement.cards else None,
            slot=self.slot,
            cases=tuple(case.id for case in self.cases[first : self._passed]),
            starts_s=tuple(round(each.start_s - origin, 6) for each in passes),
            durations_s=tuple(round(each.duration_s, 6) for each in passes),
            device_memory_bytes=sizes if any(sizes) else (),
        )
        batcher.tracker.batch_passed(self.numbers[first : self._passed], event)
        batcher.dispatcher.go_on_in_batch(self.numbers[first : self._passed + 1])

    def single(self) -> tuple[StageRequest, Done]:
        self._close()
        return self.begin_single(self.numbers[self._passed], self._since_s)

    def end(self) -> None:
        self._close()
        dispatcher, is_whole = self.batcher.dispatcher, self._passed == len(self.numbers)
        if is_whole:
            dispatcher.stage_ended(self.numbers[-1], passed=True)
            dispatcher.case_ended(self.numbers[-1], passed=True)
        else:
            dispatcher.put_back(self.numbers[self._passed])
        self.on_end()

    def _close(self) -> None:
        self.batcher.dispatcher.close_batch(self.numbers[min(self._passed, len(self.numbers) - 1)])
        self.batcher.batch_ended(self.placement, self._passed, len(self.numbers))
