"""The names that runs hold: against each other, and through the driver against the whole host."""

from collections.abc import Callable

from npuflow.scheduling.workload import SERIAL

Names = tuple[str, ...]
TakeLocks = Callable[[Names], bool]
"""Takes all of the names at once and says True, or takes none. It must not wait."""


class NamedLocks:
    def __init__(self, take: TakeLocks | None) -> None:
        self.runs = 0
        """How many are under way, with or without a lock."""
        self.exclusive = False
        """Whether a serial run is under way."""
        self._take = take
        self._held: set[str] = set()
        self._refused: dict[Names, None] = {}

    @property
    def refused(self) -> list[Names]:
        """What `take` turned down. The cases that asked for these wait until `reopen`."""
        return list(self._refused)

    def reopen(self, names: Names) -> None:
        self._refused.pop(names, None)

    def block(self, names: Names) -> bool:
        """Whether a run that needs `names` must wait."""
        if not self._held.isdisjoint(names) or _on_host(names) in self._refused:
            return True
        return SERIAL in names and self.runs > 0

    def acquire(self, names: Names) -> bool:
        """For a run that has all else that it needs, and is not blocked."""
        if self._take and (on_host := _on_host(names)) and not self._take(on_host):
            self._refused[on_host] = None
            return False
        self._held.update(names)
        self.exclusive = SERIAL in names
        return True

    def release(self, names: Names) -> None:
        self._held.difference_update(names)
        self.exclusive = False


def _on_host(names: Names) -> Names:
    return tuple(name for name in names if name != SERIAL)
