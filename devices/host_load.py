"""Measure how busy this host is, within the limits of our container."""

import os
import time
from pathlib import Path

import psutil

from npuflow.devices.cpus import cgroup_cpu_s, cgroup_free_bytes, usable_cpus, usable_memory_bytes
from npuflow.scheduling.worker_count import Load


class HostLoad:
    def __init__(self) -> None:
        self._cores = os.sched_getaffinity(0)
        self._cpus = usable_cpus()
        self._memory_bytes = usable_memory_bytes()
        self._free_at_start = self._free_memory()
        self._read_at, self._used_s = time.monotonic(), self._cpu_s()

    def read(self, device_busy: float | None) -> Load:
        """The load since the last reading."""
        now, used_s, free = time.monotonic(), self._cpu_s(), self._free_memory()
        busy = (used_s - self._used_s) / (now - self._read_at) / self._cpus
        self._read_at, self._used_s = now, used_s
        runnable = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0]) - 1
        queue = runnable / (os.cpu_count() or 1)
        return Load(busy, queue, free, self._free_at_start - free, device_busy)

    def _cpu_s(self) -> float:
        """Under a quota, only our container's time counts. Otherwise everyone's does."""
        if self._cpus < len(self._cores) and (used_s := cgroup_cpu_s()) is not None:
            return used_s
        ours = (t for n, t in enumerate(psutil.cpu_times(percpu=True)) if n in self._cores)
        return sum(t.user + t.nice + t.system + t.irq + t.softirq + t.steal for t in ours)

    def _free_memory(self) -> float:
        return min([psutil.virtual_memory().available, *cgroup_free_bytes()]) / self._memory_bytes
