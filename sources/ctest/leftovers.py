"""Keep what a test leaves on its card for later tests, such as a fixture's server."""

import asyncio
from collections.abc import Callable

from npuflow.processes.commands import Command, Finished, Running
from npuflow.sources.executor import Placement


class Leftovers:
    def __init__(self) -> None:
        self._alive: dict[Running, tuple[Placement, asyncio.Event]] = {}

    def start(
        self, placement: Placement, command: Command, then: Callable[[Finished], None]
    ) -> Running:
        """`then` hears of the test's own end, and not of that of its leftovers."""

        def ended(finished: Finished) -> None:
            if running in self._alive:
                self._alive.pop(running)[1].set()
                return
            if finished.lingering:
                self._alive[running] = placement, asyncio.Event()
            then(finished)

        running = placement.supervisor.start(command, ended)
        return running

    def are_on(self, slot: int) -> bool:
        return any(slot in placement.slots for placement, _ in self._alive.values())

    async def end(self, slot: int | None = None) -> None:
        """End those on this slot, or else all."""
        for running, (placement, gone) in list(self._alive.items()):
            if running in self._alive and slot in (None, *placement.slots):
                running.stop()
                await gone.wait()
