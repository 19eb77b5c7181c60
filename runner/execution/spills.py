"""Record how long each build has waited for memory."""

from collections.abc import Sequence

from npuflow.records.events import Spilled
from npuflow.runner.results.recorder import Recorder
from npuflow.scheduling.dispatcher import Dispatcher
from npuflow.suites.case import Case


class SpillWatch:
    def __init__(self, cases: Sequence[Case], dispatcher: Dispatcher, recorder: Recorder) -> None:
        self._cases = cases
        self._dispatcher = dispatcher
        self._recorder = recorder
        self._waiting: tuple[int, float, int] | None = None

    def note(self, is_dispatching: bool) -> None:
        held = self._dispatcher.held_back if is_dispatching else None
        if self._waiting and self._waiting[0] != held:
            case, start_s, in_use_bytes = self._waiting
            self._waiting = None
            self._recorder.add(
                Spilled(
                    at_s=self._recorder.now_s(),
                    start_s=start_s,
                    case=self._cases[case].id,
                    asked_bytes=self._dispatcher.workload.memory_bytes[case],
                    in_use_bytes=in_use_bytes,
                )
            )
        if held is not None and not self._waiting:
            self._waiting = (held, self._recorder.now_s(), self._dispatcher.memory_in_use)
