"""Tell the dispatcher what a run learns about sharing: the tests' needs, and the host's room."""

import time
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from statistics import median_low

from npuflow.devices.card import CardUsage
from npuflow.devices.cpus import usable_cpus
from npuflow.scheduling.card_memory import CONTEXT_BYTES
from npuflow.scheduling.card_queue import CardQueue
from npuflow.scheduling.worker_count import better_count
from npuflow.scheduling.workload import Pools
from npuflow.suites.case import Case

_READING_S = 0.5
_SIBLINGS = 3  # the latest ones, since a grid of parameters tends to grow


class CardSharing:
    def __init__(self, cases: Sequence[Case], queue: CardQueue, pools: Pools) -> None:
        """`cases` are numbered as in the dispatcher, and grow with it."""
        self._cases = cases
        self._queue = queue
        self._pools = pools
        self._peaks = defaultdict[str, deque[int]](lambda: deque(maxlen=_SIBLINGS))
        self._host = None
        self._read_at = time.monotonic()
        queue.memory.guess = self._guess
        if pools.slots_adapt:
            from npuflow.devices.host_load import HostLoad  # off the path to the first case

            self._host = HostLoad()
            queue.use_slots(min(usable_cpus(), 2 * pools.cards))

    def measured(self, case: Case, device_memory_bytes: int) -> None:
        if device_memory_bytes and self._queue.is_shared:
            self._peaks[case.function].append(device_memory_bytes)

    def poll(self, usages: Mapping[int, CardUsage], idle: Mapping[int, CardUsage]) -> None:
        """`usages` are the latest of each card, and `idle` the latest with no run on it."""
        queue = self._queue
        if not queue.is_shared or time.monotonic() < self._read_at + _READING_S:
            return
        self._read_at = time.monotonic()
        for card, usage in idle.items():
            if abs(usage.free_bytes - queue.memory.free_bytes[card]) > CONTEXT_BYTES:
                queue.set_free_memory(card, usage.free_bytes)
        if self._host:
            busy = [usages[card].busy for card in queue.standing.healthy if card in usages]
            load = self._host.read(min((b for b in busy if b is not None), default=None))
            queue.use_slots(better_count(queue.slots_in_use, load, is_wanted=queue.wants_slots))

    def _guess(self, number: int) -> int:
        peaks = self._peaks.get(self._cases[number].function)
        return median_low(peaks) if peaks else 0
