"""A clock for timeouts, which stands still while the run is stopped or frozen."""

import time

TICK_S = 0.1
_LONGEST_SLEEP_S = 2 * TICK_S


class Clock:
    """Read it at least every TICK_S. A longer sleep means that this process was not running.

    That catches STOP, a frozen container and a paused virtual machine, none of which gives notice.
    """

    def __init__(self) -> None:
        self.paused = False
        self._now = 0.0
        self._read_at, self._cpu_s = time.monotonic(), time.process_time()

    def now(self) -> float:
        read_at, cpu_s = time.monotonic(), time.process_time()
        if not self.paused:
            self._now += min(read_at - self._read_at, cpu_s - self._cpu_s + _LONGEST_SLEEP_S)
        self._read_at, self._cpu_s = read_at, cpu_s
        return self._now
