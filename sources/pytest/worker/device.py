"""What a session knows of its cards. It never imports a framework, and never starts a device."""

from __future__ import annotations

import gc
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterator, Mapping

_RUNTIMES = ("torch.cuda", "torch_npu.npu")
_DEVICE_FILE = re.compile(r"/dev/(?!null|zero|full|tty|pts/|ptmx|u?random|shm/|mqueue/|console)")
_SMALL_BYTES = 64 * 2**20


def _runtimes() -> Iterator[Any]:
    for name in _RUNTIMES:
        package, _, attribute = name.partition(".")
        if package in sys.modules:
            yield getattr(sys.modules[package], attribute, None)


def _started_runtimes() -> list[Any]:
    """A suite that runs without the framework may have put a bare stand-in or a mock there."""
    return [each for each in _runtimes() if getattr(each, "is_initialized", bool)() is True]


def _devices_of(runtime: Any) -> range:
    return range(runtime.device_count())


def synchronize() -> None:
    """Wait for the kernels that a test has launched, so that their errors are that test's."""
    for runtime in _started_runtimes():
        runtime.synchronize()
        if hasattr(runtime, "memory_reserved") and runtime.device_count() > 1:
            for device in filter(runtime.memory_reserved, _devices_of(runtime)):
                runtime.synchronize(device)


def is_touched() -> bool:
    """Whether this process may hold memory on a card, through whatever framework."""
    for fd in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if _DEVICE_FILE.match(os.readlink(fd)):
                return True
    return bool(_started_runtimes())


def may_hold_much() -> bool:
    """Of a process that has touched a card. Only PyTorch tells how much it holds."""
    with suppress(Exception):
        return not any(_runtimes()) or _most("memory_reserved") > 16 * _SMALL_BYTES
    return True


def sees_no_card() -> bool:
    with suppress(Exception):
        counts = [runtime.device_count() for runtime in _runtimes()]
        return bool(counts) and not any(counts)
    return False


class MemoryGauge:
    """Measures each test's peak on its fullest card, and gives back the cache that it grew."""

    def __init__(self) -> None:
        self._before = 0

    def start(self) -> None:
        with suppress(Exception):
            self._before = _most("memory_reserved")
            for runtime in _started_runtimes():
                for device in filter(runtime.max_memory_reserved, _devices_of(runtime)):
                    runtime.reset_peak_memory_stats(device)

    def stop(self) -> int | None:
        """None if the device has not been started, or does not tell."""
        if not _started_runtimes():
            return None
        with suppress(Exception):
            peak = _most("max_memory_reserved")
            if _most("memory_reserved") > self._before + _SMALL_BYTES:
                _empty_cache()
            if _most("memory_reserved") > self._before + _SMALL_BYTES:
                for name in ("last_exc", "last_type", "last_value", "last_traceback"):
                    vars(sys).pop(name, None)  # pytest keeps a failed test's frames there
                gc.collect()
                _empty_cache()
            return peak
        return None


def _most(statistic: str) -> int:
    runtimes = _started_runtimes()
    return max((getattr(r, statistic)(n) for r in runtimes for n in _devices_of(r)), default=0)


def _empty_cache() -> None:
    for runtime in _started_runtimes():
        runtime.empty_cache()


class CardVariables:
    """Watches the variables that name the visible cards.

    While `is_guarding`, a suite that picks its card from its worker's id gets the card that we
    locked. The runtime reads the variables once, so to set them back afterwards would be too late.
    """

    def __init__(self, cards: Mapping[str, str]) -> None:
        self.is_guarding = True
        self.was_read = False
        plain: Any = type(os.environ)

        listed: set[str] = set()

        def list_all(environ: Any) -> Any:
            """To copy all variables is not to look at these."""
            listed.update(cards)
            return plain.__iter__(environ)

        def read(environ: Any, name: str) -> Any:
            if name in cards:
                self.was_read = self.was_read or name not in listed
                listed.discard(name)
            return plain.__getitem__(environ, name)

        def write(environ: Any, name: str, value: str) -> None:
            # The suite may still hide some of our cards.
            ours = {"", "-1", *cards.get(name, "").split(",")}
            if self.is_guarding and name in cards and not set(str(value).split(",")) <= ours:
                value = cards[name]
            plain.__setitem__(environ, name, value)

        methods = {"__getitem__": read, "__setitem__": write, "__reduce__": _as_dict}
        methods["__iter__"] = list_all
        os.environ.__class__ = type(plain.__name__, (plain,), methods)


def _as_dict(environ: Any) -> tuple[Any, ...]:
    return dict, (dict(environ),)
