"""Host-wide locks on cards, names and suites' folders. Only `FolderLock.acquire` blocks."""

import hashlib
import os
import pwd
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

from npuflow.devices.lock_file import LockFile, LockRange, NullDevice, is_open_in_a_parent, text_of
from npuflow.devices.settings import seconds_from
from npuflow.devices.wait_queue import Waiter, WaitQueue
from npuflow.suites.errors import InputError
from npuflow.suites.frozen import frozen

TURN_S = 30.0
PATIENCE_S = 480.0
"""Ten minutes, less the default limit of the run that may just have begun."""

_VERSION = 1
_OWNER_BYTES = 512
_NOTE_BYTES = 1024
# A card's lock file has, for each slot, its last holder and then its note.
_HOLDER = struct.Struct(f"<Bqqdqq{_OWNER_BYTES}s")
_ENTRY_BYTES = _HOLDER.size + _NOTE_BYTES
_RESTORE_S = 0.25  # for the holder of a file that was removed to lock the new one first


@frozen()
class Holder:
    slot: int
    slots: int
    priority: int
    held_s: float
    uid: int
    pid: int
    """In the holder's own container, if it is in one."""
    owner: str

    def __str__(self) -> str:
        user = str(self.uid)
        with suppress(KeyError):
            user = pwd.getpwuid(self.uid).pw_name
        return f"{self.owner} (user {user}, process {self.pid})"


class Ticket:
    """One place in the queues of all cards, for a run that must gather several.

    The run keeps the cards that it has, except from a waiter who goes before the ticket. Every
    queue ranks two tickets alike, so two runs never wait for each other.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._since_s, self._lifetime_s = clock(), 2 * PATIENCE_S

    @property
    def since_s(self) -> float:
        """A card may never come free. So now and then, ever more rarely, the others go first."""
        if (now_s := self._clock()) > self._since_s + self._lifetime_s:
            self._since_s, self._lifetime_s = now_s, 2 * self._lifetime_s
        return self._since_s


class CardLock:
    """One slot of one card, and our place among those who wait for it.

    Every process that inherits `fds` keeps the slot locked until `release`, or until it ends.
    """

    def __init__(
        self,
        key: str,
        slot: int,
        slots: int,
        priority: int,
        owner: str,
        *,
        shared_files: tuple[NullDevice, LockFile] | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """A lock that is made during a run comes too late to pass on its descriptors. So it is
        also taken in `shared_files`, which were passed on."""
        self._slot, self._slots, self._owner = slot, slots, owner
        self._priority = max(-(2**62), min(priority, 2**62))
        self._turn_s = seconds_from(os.environ, "NPUFLOW_TURN_S", TURN_S)
        self._clock = clock
        self._file, self._queue = LockFile(f"{key}.lock"), WaitQueue(key)
        null, *shared = shared_files or (NullDevice(),)
        self._own_files = [self._file] if shared_files else [self._file, null]
        self._ranges = [
            null.range_for(self._file),
            *(LockRange.named(file, key) for file in shared),
            LockRange(self._file),
        ]
        self.fds = tuple(file.fd for file in self._own_files)
        self._waiter: Waiter | None = None
        """Our claim, from the first try until we withdraw or release."""
        self._held_since_s: float | None = None
        self._cut_short = self._contested = False
        self._kept_due_s: float | None = None
        self._not_before_s = float("-inf")
        self._note = ""

    @property
    def held(self) -> bool:
        return self._held_since_s is not None

    @property
    def waited_s(self) -> float:
        return self._clock() - self._waiter.since_s if self._waiter and not self.held else 0.0

    def try_acquire(self, since_s: float | None = None) -> bool:
        """If False, we now count as waiting, for as long as we keep trying.

        `since_s` is that of a `Ticket`, if the slot is wanted together with others.
        """
        if self.held:
            return True
        now_s = self._clock()
        if since_s is not None:
            self._waiter = self._waiting_since(since_s)
        elif self._waiter is None:
            self._waiter = self._waiting_since(now_s, self._kept_due_s)
        if self._file.reopen_if_removed():
            self._not_before_s = now_s + _RESTORE_S
        if now_s < self._not_before_s or self._is_behind(self._waiter, now_s) or not self._lock():
            self._queue.join(self._waiter, now_s)
            return False
        self._held_since_s, self._cut_short, self._contested = now_s, False, False
        self._queue.leave()
        self._write_holder(now_s)
        return True

    def withdraw(self) -> None:
        """Stop waiting, and lose our place."""
        if not self.held:
            self._queue.leave()
            self._waiter = self._kept_due_s = None

    def restore(self) -> None:
        """Call it often. If the file of a lock that we hold was removed, this locks a new one."""
        if self._held_since_s is not None and (self._file.reopen_if_removed() or self._contested):
            self._contested = not all(
                each.try_lock(self._slot, self._slots) for each in self._ranges
            )
            if not self._contested:
                self._write_holder(self._held_since_s)
                self.note = self._note

    def should_yield(self, idle: bool, turns: int = 1) -> bool:
        """Whether to release the slot now, between two runs. `idle`: we have no run for it."""
        now_s = self._clock()
        self._cut_short = False
        rivals = self._rivals(now_s)
        if not rivals or self._waiter is None or self._held_since_s is None:
            return self._contested
        if idle or self._contested:
            return True
        if now_s - self._held_since_s >= turns * self._turn_s:
            return any(r.priority >= self._priority or now_s >= r.due_s for r in rivals)
        if self._held_since_s >= self._waiter.due_s:
            return False  # we waited long for this turn, and get all of it
        self._cut_short = any(r.priority > self._priority or now_s >= r.due_s for r in rivals)
        return self._cut_short

    def is_outranked(self, since_s: float) -> bool:
        """Whether a waiter goes before the `Ticket` with this `since_s`."""
        return self._contested or self._is_behind(self._waiting_since(since_s), self._clock())

    def holders(self) -> list[Holder]:
        """Those who keep us from the slot."""
        return [h for h in _holders(self._file) if h.slots != self._slots or h.slot == self._slot]

    def release(self) -> None:
        """Unlock the slot, for the processes that inherited it too."""
        if not self.held:
            return
        self._unlock()
        # A scrap of a turn does not count as one, or a few gaps could put off the real one forever.
        self._kept_due_s = None
        if self._cut_short and self._waiter:
            self._kept_due_s = max(self._waiter.due_s, self._clock() + self._turn_s)
        self._waiter = self._held_since_s = None

    def close(self) -> None:
        """Does not unlock: a held slot is free once the last process that inherited it is gone."""
        self._queue.close()
        for file in self._own_files:
            file.close()

    @property
    def note(self) -> str:
        """A short text that stays with the slot for its next holder."""
        return text_of(self._file.read(self._slot * _ENTRY_BYTES + _HOLDER.size, _NOTE_BYTES))

    @note.setter
    def note(self, text: str) -> None:
        content = text.encode() + b"\0"
        if len(content) > _NOTE_BYTES:
            raise ValueError(f"a note must be shorter than {_NOTE_BYTES} bytes")
        self._note = text
        self._file.write(self._slot * _ENTRY_BYTES + _HOLDER.size, content)

    def _waiting_since(self, since_s: float, due_s: float | None = None) -> Waiter:
        due_s = since_s + PATIENCE_S if due_s is None else due_s
        return Waiter(self._slot, self._slots, self._priority, since_s, due_s)

    def _rivals(self, now_s: float) -> list[Waiter]:
        return [w for w in self._queue.others(now_s) if w.competes_with(self._slot, self._slots)]

    def _is_behind(self, waiter: Waiter, now_s: float) -> bool:
        return any(rival.rank(now_s) < waiter.rank(now_s) for rival in self._rivals(now_s))

    def _lock(self) -> bool:
        if all(each.try_lock(self._slot, self._slots) for each in self._ranges):
            return True
        self._unlock()
        return False

    def _unlock(self) -> None:
        for each in reversed(self._ranges):
            each.unlock()

    def _write_holder(self, since_s: float) -> None:
        owner = self._owner.encode(errors="replace")
        entry = _HOLDER.pack(
            _VERSION, self._slots, self._priority, since_s, os.getuid(), os.getpid(), owner
        )
        self._file.write(self._slot * _ENTRY_BYTES, entry)


def holders(card_key: str) -> list[Holder]:
    """Who holds each slot of a card now. Takes no lock."""
    with closing(LockFile(f"{card_key}.lock")) as file:
        return list(_holders(file))


def _holders(file: LockFile) -> Iterator[Holder]:
    for slot in count():
        entry = file.read(slot * _ENTRY_BYTES, _HOLDER.size)
        if len(entry) < _HOLDER.size:
            return
        version, slots, priority, since_s, uid, pid, owner = _HOLDER.unpack(entry)
        if version == _VERSION and LockRange(file).is_locked(slot, slots):
            held_s = time.monotonic() - since_s
            yield Holder(slot, slots, priority, held_s, uid, pid, text_of(owner))


def nested_key(key: str) -> str:
    """The key for a run that was started by a case, of something that was given to that case.

    The outer run holds `key` until the case ends. The runs inside it take turns under another.
    """
    while is_open_in_a_parent(f"{key}.lock"):
        key += "+nested"
    return key


class FolderLock:
    """One run at a time in a suite's folder. Kept elsewhere, as that folder may be read-only."""

    def __init__(self, folder: Path, owner: str) -> None:
        digest = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()
        self._file = LockFile(f"folder-{digest[:24]}.lock")
        self._null = NullDevice().range_for(self._file)
        self._owner = owner
        self.fds: tuple[int, ...] = (self._file.fd, self._null.file.fd)

    def try_acquire(self) -> bool:
        self._file.reopen_if_removed()
        if not (self._null.try_lock(0, 1) and self._file.try_lock(0)):
            self._null.unlock()
            return False
        self._file.write(0, self._owner.encode(errors="replace") + b"\0")
        return True

    def acquire(self, what: Path, notify: Callable[[str], None]) -> None:
        """Wait for as long as it takes, and say so."""
        if self.try_acquire():
            return
        if is_open_in_a_parent(self._file.path.name):
            raise InputError(
                f"{what} is in use by the run that started this one ({self.holder()}), so this "
                "one would wait for ever. Give the inner run a folder of its own."
            )
        notify(f"Waiting for {what}, which another run is using: {self.holder()}")
        while not self.try_acquire():
            time.sleep(0.05)

    def holder(self) -> str:
        """The owner that last acquired it."""
        return text_of(self._file.read(0, _OWNER_BYTES)) or "another run"

    def release(self) -> None:
        self._file.unlock()
        self._null.unlock()

    def close(self) -> None:
        """Does not unlock, as with a card."""
        self._file.close()
        self._null.file.close()
