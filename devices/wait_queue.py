"""Who waits for a card: a file with one seat for each waiter.

A waiter locks its seat, so a dead one is gone at once, and stamps it at every poll, so a stopped
one is passed over. Nothing guards the file as a whole, since a stopped process could hold that.
"""

import struct
from dataclasses import astuple, dataclass

from npuflow.devices.lock_file import TO_THE_END, LockFile

SILENCE_S = 2.0
"""A waiter that has not polled for this long is passed over until it does."""

_VERSION = 1
_SEAT = struct.Struct("<Bqqqddd")
_SEATS = 4096


@dataclass(frozen=True, slots=True)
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
    def __init__(self, card_key: str) -> None:
        self._file = LockFile(f"{card_key}.queue")
        self._seat: int | None = None

    def sit(self, waiter: Waiter, now_s: float) -> None:
        """Take a seat, or show that we are still in ours."""
        if self._seat is None:
            self._seat = next(filter(self._file.try_lock, range(_SEATS)), None)
        if self._seat is not None:
            self._file.write(self._seat * _SEAT.size, _SEAT.pack(_VERSION, *astuple(waiter), now_s))

    def leave(self) -> None:
        if self._seat is not None:
            self._file.unlock()
            self._seat = None

    def others(self, now_s: float) -> list[Waiter]:
        if self._file.reopen_if_removed():
            self._seat = None
        if not self._file.locked_by_another(0, TO_THE_END):
            return []
        table = self._file.read(0, _SEATS * _SEAT.size)
        seats = _SEAT.iter_unpack(table[: len(table) - len(table) % _SEAT.size])
        return [
            Waiter(*fields)
            for seat, (version, *fields, seen_s) in enumerate(seats)
            if version == _VERSION
            and abs(now_s - seen_s) < SILENCE_S
            and self._file.locked_by_another(seat)
        ]

    def close(self) -> None:
        self.leave()
        self._file.close()
