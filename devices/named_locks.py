"""The names in cases' `locks`, held against every run on the host.

Names are taken in ascending order, and no run keeps a card while it waits for one. So no two runs
can wait for each other.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence

from npuflow.devices.lock_file import LockFile, NullDevice
from npuflow.devices.locks import CardLock, nested_key

LOCKS_VARIABLE = "NPUFLOW_LOCKS"

Names = tuple[str, ...]


class HostNames:
    """Every process that inherits `fds` keeps the names locked until `release`, or its end."""

    def __init__(self, priority: int, owner: str) -> None:
        self._priority, self._owner = priority, owner
        self._shared_files = (NullDevice(), LockFile("names.lock"))
        self.fds = tuple(file.fd for file in self._shared_files)
        self._locks: dict[str, CardLock] = {}
        """Only those that we hold or wait for, since a suite can have thousands."""
        self._held_for: dict[str, frozenset[str]] = {}
        self._running: set[frozenset[str]] = set()
        self._reserved: set[frozenset[str]] = set()
        """What we waited for and got, and keep until its run has a card."""

    def take(self, names: Names) -> bool:
        """For a run that can start now: all of them, or none."""
        claim = frozenset(names)
        if not self._try(claim):
            self.release(claim)
            return False
        self._reserved.discard(claim)
        self._running.add(claim)
        return True

    def release(self, names: Iterable[str]) -> None:
        claim = frozenset(names)
        self._running.discard(claim)
        for name in claim:
            if self._held_for.get(name) == claim:
                self._forget(name)

    def wait_for(self, refused: Sequence[Names]) -> list[Names]:
        """Call it often, with all that `take` turned down. It returns those that we now have."""
        got = [names for names in refused if self._try(frozenset(names))]
        self._reserved.update(map(frozenset, got))
        claims = {*map(frozenset, refused), *self._running, *self._reserved}
        next_names = set(map(self._next_of, claims))
        for name, lock in list(self._locks.items()):
            if self._held_for.get(name) in claims or name in next_names:
                lock.restore()
            else:
                self._forget(name)
        return got

    def cancel_reservations(self) -> None:
        while self._reserved:
            self.release(self._reserved.pop())

    def withdraw(self) -> None:
        """Give up all but the names of the runs that are under way."""
        self.cancel_reservations()
        self.wait_for(())

    def waits(self) -> Iterator[tuple[str, CardLock]]:
        """What we wait for, in words, each with its lock."""
        return ((f'the lock "{name}"', lock) for name, lock in self._locks.items() if not lock.held)

    def close(self) -> None:
        """Does not unlock, as with a card."""
        for lock in self._locks.values():
            lock.close()
        for file in self._shared_files:
            file.close()

    def _next_of(self, claim: frozenset[str]) -> str | None:
        return min((name for name in claim if self._held_for.get(name) != claim), default=None)

    def _try(self, claim: frozenset[str]) -> bool:
        while (name := self._next_of(claim)) is not None:
            if name not in self._locks:
                self._locks[name] = CardLock(
                    _key(name), 0, 1, self._priority, self._owner, shared_files=self._shared_files
                )
            if name in self._held_for or not self._locks[name].try_acquire():
                return False
            self._held_for[name] = claim
        return True

    def _forget(self, name: str) -> None:
        self._held_for.pop(name, None)
        lock = self._locks.pop(name)
        lock.release()
        lock.close()


def _key(name: str) -> str:
    key = f"name-{hashlib.sha256(name.encode(errors='surrogatepass')).hexdigest()[:24]}"
    is_inherited = f",{name}," in f",{os.environ.get(LOCKS_VARIABLE, '')},"
    return nested_key(key) if is_inherited else key
