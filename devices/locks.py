"""Host-wide locks on cards and on suites' folders. Only `FolderLock.acquire` blocks."""

import hashlib
import os
import struct
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from npuflow.devices.lock_file import TO_THE_END, LockFile, text_of
from npuflow.devices.settings import seconds_from
from npuflow.devices.wait_queue import Waiter, WaitQueue

TURN_S = 30.0
PATIENCE_S = 480.0
"""Ten minutes, less the default limit of the run that may just have begun."""

_VERSION = 1
_OWNER_BYTES = 512
_NOTE_BYTES = 1024
# A card's lock file has, for each slot, its last holder and then its note.
_HOLDER = struct.Struct(f"<Bqqdqq{_OWNER_BYTES}s")
_ENTRY_BYTES = _HOLDER.size + _NOTE_BYTES
# Slot s of n locks byte s of the nth band, and only while every other band is free.
_BAND = 1 << 24


@dataclass(frozen=True, slots=True)
class Holder:
    slot: int
    slots: int
    priority: int
    held_s: float
    uid: int
    pid: int
    """In the holder's own container, if it is in one."""
    owner: str


class CardLock:
    """One slot of one card, and our place among those who wait for it.

    Every process that inherits `fds` keeps the slot locked until `release`, or until it ends.
    """

    def __init__(
        self,
        card_key: str,
        slot: int,
        slots: int,
        priority: int,
        owner: str,
        *,
        turn_s: float | None = None,
        patience_s: float = PATIENCE_S,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._slot, self._slots, self._owner = slot, slots, owner
        self._priority = max(-(2**62), min(priority, 2**62))
        self._turn_s = (
            seconds_from(os.environ, "NPUFLOW_TURN_S", TURN_S) if turn_s is None else turn_s
        )
        self._patience_s, self._clock = patience_s, clock
        self._file = LockFile(f"{card_key}.lock")
        self._room = WaitQueue(card_key)
        self.fds: tuple[int, ...] = (self._file.fd,)
        self._waiter: Waiter | None = None
        """Our claim, from the first try until we withdraw or release."""
        self._held_since_s: float | None = None
        self._cut_short = False
        self._kept_due_s: float | None = None

    @property
    def held(self) -> bool:
        return self._held_since_s is not None

    def try_acquire(self) -> bool:
        """If False, we now count as waiting, for as long as we keep trying."""
        if self.held:
            return True
        now_s = self._clock()
        if self._waiter is None:
            due_s = now_s + self._patience_s if self._kept_due_s is None else self._kept_due_s
            self._waiter = Waiter(self._slot, self._slots, self._priority, now_s, due_s)
        rank = self._waiter.rank(now_s)
        if any(rival.rank(now_s) < rank for rival in self._rivals(now_s)) or not self._lock():
            self._room.sit(self._waiter, now_s)
            return False
        self._held_since_s, self._cut_short = now_s, False
        self._room.leave()
        owner = self._owner.encode(errors="replace")
        entry = _HOLDER.pack(
            _VERSION, self._slots, self._priority, now_s, os.getuid(), os.getpid(), owner
        )
        self._file.write(self._slot * _ENTRY_BYTES, entry)
        return True

    def withdraw(self) -> None:
        """Stop waiting, and lose our place."""
        if not self.held:
            self._room.leave()
            self._waiter = self._kept_due_s = None

    def should_yield(self, idle: bool) -> bool:
        """Whether to release the slot now, between two runs. `idle`: we have no run for it."""
        now_s = self._clock()
        self._cut_short = False
        rivals = self._rivals(now_s)
        if not rivals or self._waiter is None or self._held_since_s is None:
            return False
        if idle:
            return True
        if now_s - self._held_since_s >= self._turn_s:
            return any(r.priority >= self._priority or now_s >= r.due_s for r in rivals)
        if self._held_since_s >= self._waiter.due_s:
            return False  # we waited long for this turn, and get all of it
        self._cut_short = any(r.priority > self._priority or now_s >= r.due_s for r in rivals)
        return self._cut_short

    def release(self) -> None:
        """Unlock the slot, for the processes that inherited it too."""
        if not self.held:
            return
        self._file.unlock()
        # A scrap of a turn does not count as one, or a few gaps could put off the real one forever.
        self._kept_due_s = None
        if self._cut_short and self._waiter:
            self._kept_due_s = max(self._waiter.due_s, self._clock() + self._turn_s)
        self._waiter = self._held_since_s = None

    def close(self) -> None:
        """Does not unlock: a held slot is free once the last process that inherited it is gone."""
        self._room.close()
        self._file.close()

    @property
    def note(self) -> str:
        """A short text that stays with the slot for its next holder."""
        return text_of(self._file.read(self._slot * _ENTRY_BYTES + _HOLDER.size, _NOTE_BYTES))

    @note.setter
    def note(self, text: str) -> None:
        content = text.encode() + b"\0"
        if len(content) > _NOTE_BYTES:
            raise ValueError(f"a note must be shorter than {_NOTE_BYTES} bytes")
        self._file.write(self._slot * _ENTRY_BYTES + _HOLDER.size, content)

    def _rivals(self, now_s: float) -> list[Waiter]:
        return [w for w in self._room.others(now_s) if w.competes_with(self._slot, self._slots)]

    def _lock(self) -> bool:
        """Lock first and look second, so that of two who race, at least one sees the other."""
        file, band = self._file, self._slots * _BAND
        file.reopen_if_removed()
        if not file.try_lock(band + self._slot):
            return False
        if file.locked_by_another(0, band) or file.locked_by_another(band + _BAND, TO_THE_END):
            file.unlock()
            return False
        return True


def holders(card_key: str) -> list[Holder]:
    """Who holds each slot of a card now. Takes no lock."""
    found = []
    with closing(LockFile(f"{card_key}.lock")) as file:
        for slot in range(_BAND):
            entry = file.read(slot * _ENTRY_BYTES, _HOLDER.size)
            if len(entry) < _HOLDER.size:
                break
            version, slots, priority, since_s, uid, pid, owner = _HOLDER.unpack(entry)
            is_entry = version == _VERSION and slot < slots < _BAND
            if is_entry and file.locked_by_another(slots * _BAND + slot):
                held_s = time.monotonic() - since_s
                found.append(Holder(slot, slots, priority, held_s, uid, pid, text_of(owner)))
    return found


class FolderLock:
    """One run at a time in a suite's folder. Kept elsewhere, as that folder may be read-only."""

    def __init__(self, folder: Path, owner: str) -> None:
        digest = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()
        self._file = LockFile(f"folder-{digest[:24]}.lock")
        self._owner = owner
        self.fds: tuple[int, ...] = (self._file.fd,)

    def try_acquire(self) -> bool:
        self._file.reopen_if_removed()
        if not self._file.try_lock(0):
            return False
        self._file.write(0, self._owner.encode(errors="replace") + b"\0")
        return True

    def acquire(self, what: Path, notify: Callable[[str], None]) -> None:
        """Wait for as long as it takes, and say so."""
        if not self.try_acquire():
            notify(f"Waiting for {what}, which another run is using: {self.holder()}")
            while not self.try_acquire():
                time.sleep(0.05)

    def holder(self) -> str:
        """The owner that last acquired it."""
        return text_of(self._file.read(0, _OWNER_BYTES)) or "another run"

    def release(self) -> None:
        self._file.unlock()

    def close(self) -> None:
        """Does not unlock, as with a card."""
        self._file.close()
