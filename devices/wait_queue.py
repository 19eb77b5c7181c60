"""Who waits for a lock: a file with one entry for each waiter.

A waiter locks its entry, so a dead one is gone at once, and stamps it at every poll, so a stopped
one is passed over. Nothing guards the file as a whole, since a stopped process could hold that.
"""

import struct
from dataclasses import astuple

from npuflow.devices.lock_file import TO_THE_END, LockFile
from npuflow.suites.frozen import frozen

SILENCE_S = 2.0
"""A waiter that has not polled for this long is passed over until it does."""

_VERSION = 1
_ENTRY = struct.Struct("<Bqqqddd")
_MAX_WAITERS = 4096


@frozen()
class Waiter:
    """Times are on the host's monotonic clock."""

    slot: int
    slots: int
    priority: int
    since_s: float
    due_s: float
    """From then on it goes first, whatever its priority."""

    def competes_with(self, slot: int, slots: int) -> bool:
        return self.slots != slots or self.slot == slot

    def rank(self, now_s: float) -> tuple[float, ...]:
        """The lowest goes first."""
        return (0, self.due_s) if now_s >= self.due_s else (1, -self.priority, self.since_s)


class WaitQueue:
    def __init__(self, key: str) -> None:
        self._file = LockFile(f"{key}.queue")
        self._entry: int | None = None

    def join(self, waiter: Waiter, now_s: float) -> None:
        """Join the queue, or show that we are still waiting."""
        self._follow_the_file()
        if self._entry is None:
            self._entry = next(filter(self._file.try_lock, range(_MAX_WAITERS)), None)
        if self._entry is not None:
            fields = _ENTRY.pack(_VERSION, *astuple(waiter), now_s)
            self._file.write(self._entry * _ENTRY.size, fields)

    def leave(self) -> None:
        if self._entry is not None:
            self._file.unlock()
            self._entry = None

    def others(self, now_s: float) -> list[Waiter]:
        self._follow_the_file()
        if not self._file.locked_by_another(0, TO_THE_END):
            return []
        table = self._file.read(0, _MAX_WAITERS * _ENTRY.size)
        entries = _ENTRY.iter_unpack(table[: len(table) - len(table) % _ENTRY.size])
        return [
            Waiter(*fields)
            for entry, (version, *fields, seen_s) in enumerate(entries)
            if version == _VERSION
            and abs(now_s - seen_s) < SILENCE_S
            and self._file.locked_by_another(entry)
        ]

    def close(self) -> None:
        self.leave()
        self._file.close()

    def _follow_the_file(self) -> None:
        if self._file.reopen_if_removed():
            self._entry = None
