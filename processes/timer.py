"""A timeout on the event loop that leaves out the time for which the run was stopped."""

import asyncio
from collections.abc import Callable

from npuflow.processes.clock import TICK_S, Clock


class Timer:
    """Use it in place of `loop.call_later` for anything that times a case."""

    def __init__(self, delay_s: float, expired: Callable[[], object]) -> None:
        self._delay_s = delay_s
        self._expired = expired
        self._clock = Clock()
        self._loop = asyncio.get_running_loop()
        self._handle = self._loop.call_later(min(delay_s, TICK_S), self._tick)

    def cancel(self) -> None:
        self._handle.cancel()

    def _tick(self) -> None:
        if (left_s := self._delay_s - self._clock.now()) > 0:
            self._handle = self._loop.call_later(min(left_s, TICK_S), self._tick)
        else:
            self._expired()
