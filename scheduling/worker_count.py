"""How many runs at once help, judged by the load that the present ones make."""

from math import floor

from npuflow.suites.frozen import frozen

_CPU_AIM = 0.85
_DEVICE_FULL = 0.9
_OVERLOADED = 2.0  # threads that are ready to run, for each CPU
_MEMORY_RESERVE = 0.1


@frozen()
class Load:
    """Since the last reading."""

    cpu_busy: float
    """The share of the time in which the run's CPUs worked."""
    cpu_queue: float
    """Threads that are ready to run, for each CPU."""
    memory_free: float
    """The share of the host's memory that can still be had."""
    memory_taken: float
    """The share that has gone since the run began."""
    device_busy: float | None = None
    """That of the least busy card."""


def better_count(workers: int, load: Load, *, is_wanted: bool) -> int:
    """`is_wanted` says that every worker has a run, and that more runs wait.

    The count at most doubles, since a new worker takes a while to show its load.
    """
    is_overloaded = load.cpu_busy > _CPU_AIM and load.cpu_queue > _OVERLOADED
    if is_overloaded or load.memory_free < _MEMORY_RESERVE:
        return workers - 1
    if not is_wanted or (load.device_busy or 0) > _DEVICE_FULL:
        return workers
    growth = min(2.0, _CPU_AIM / max(load.cpu_busy, 0.01))
    if load.memory_taken > 0:  # the new workers may take half of what is left
        growth = min(growth, 1 + (load.memory_free - _MEMORY_RESERVE) / 2 / load.memory_taken)
    return max(workers, floor(workers * growth))
