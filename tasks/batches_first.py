"""Hold a run's first events back until its batches are known, so that no stage misses its batch."""

from dataclasses import replace

from npuflow.records.events import Event, Replanned, RunEnded, RunResumed, RunStarted


class BatchesFirst:
    """Only the tasks wait. They still get their true times, which are in the events."""

    def __init__(self) -> None:
        self._held: list[Event] | None = None

    def sort(self, events: list[Event], are_last: bool) -> list[Event]:
        """The events that may now be heard, with the final plan ahead of all stages."""
        ready: list[Event] = []
        for event in events:
            if self._held is None:
                ready.append(event)
                if isinstance(event, RunStarted) and event.awaits_batches:
                    self._held = []
            elif isinstance(event, Replanned):
                ready += [replace(event, at_s=0.0), *self._release()]
            elif isinstance(event, RunEnded | RunResumed):
                ready += [*self._release(), event]
            else:
                self._held.append(event)
        return ready + self._release() if are_last else ready

    def _release(self) -> list[Event]:
        held, self._held = self._held or [], None
        return held
