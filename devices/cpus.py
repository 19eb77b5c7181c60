"""The CPUs, memory and processes that this process may really use, container quotas included."""

import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

from npuflow.suites.messages import Notify

PROC_SELF = Path("/proc/self")

# What one worker takes, counting its like in the other pools: build, verify, CPU run and clean-up.
_FDS_PER_WORKER = 8
_PROCESSES_PER_WORKER = 12
_SPARE = 64


def usable_cpus(proc: Path = PROC_SELF) -> int:
    limits = [len(os.sched_getaffinity(0))]
    for group in _cgroups("cpu", proc):
        match _numbers(group, "cpu.max") or _numbers(
            group, "cpu.cfs_quota_us", "cpu.cfs_period_us"
        ):
            case [quota_us, period_us]:
                limits.append(math.ceil(quota_us / period_us))
    return min(limits)


def usable_memory_bytes(proc: Path = PROC_SELF) -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _cgroups("memory", proc):
        limits += _numbers(group, "memory.max") or _numbers(group, "memory.limit_in_bytes")
    return min(limits)


def cgroup_cpu_s(proc: Path = PROC_SELF) -> float | None:
    """The CPU time that our container has used so far."""
    for group in _cgroups("cpuacct", proc):
        if usage_ns := _numbers(group, "cpuacct.usage"):
            return usage_ns[0] / 1e9
        if usage_us := _statistic(group / "cpu.stat", "usage_usec"):
            return usage_us / 1e6
    return None


def cgroup_free_bytes(proc: Path = PROC_SELF) -> Iterator[int]:
    """What each limit on our memory has left. The kernel gives up its cache of files."""
    for group in _cgroups("memory", proc):
        match _numbers(group, "memory.max", "memory.current") or _numbers(
            group, "memory.limit_in_bytes", "memory.usage_in_bytes"
        ):
            case [limit, used]:
                yield limit - used + _statistic(group / "memory.stat", "inactive_file")


def auto_jobs() -> int:
    """One build for each CPU: most of a small case's build is serial, whatever `make -j` says."""
    return usable_cpus()


def auto_make_jobs(jobs: int) -> int:
    return max(1, usable_cpus() // jobs)


def workers_that_fit(wanted: int, flag: str, notify: Notify, proc: Path = PROC_SELF) -> int:
    """`wanted`, or fewer if so many commands would run out of descriptors or of processes."""
    open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    limits = {"`ulimit -n`": (open_files - _SPARE) // _FDS_PER_WORKER}
    for name, free in _free_processes(wanted * _PROCESSES_PER_WORKER + _SPARE, proc):
        limits[name] = min(limits.get(name, wanted), (free - _SPARE) // _PROCESSES_PER_WORKER)
    name = min(limits, key=limits.__getitem__)
    if (fitting := max(1, limits[name])) < wanted:
        notify(f"{flag} is lowered from {wanted} to {fitting}, to stay within {name}.")
    return min(wanted, fitting)


def _free_processes(needed: int, proc: Path) -> Iterator[tuple[str, int]]:
    for group in _cgroups("pids", proc):
        match _numbers(group, "pids.max", "pids.current"):
            case [most, current]:
                yield "the container's limit on processes", most - current
    most = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    everyones = int(_read(Path("/proc/loadavg")).partition("/")[2].partition(" ")[0] or 0)
    if os.getuid() and 0 <= most < everyones + needed:  # only then is the slow count worth making
        import psutil

        users = [p.info for p in psutil.process_iter(["uids", "num_threads"]) if p.info["uids"]]
        ours = sum(p["num_threads"] or 1 for p in users if p["uids"].real == os.getuid())
        yield "`ulimit -u`", most - ours


def _cgroups(controller: str, proc: Path) -> Iterator[Path]:
    """The folders of our cgroup and of those above it, since each one's limit binds us."""
    ours: dict[str, Path] = {}
    for line in _read(proc / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        ours |= dict.fromkeys(controllers.split(","), Path(path))  # version 2 names none
    for line in _read(proc / "mountinfo").splitlines():
        _, _, _, root, mount, *_ = line.split(" ")
        filesystem, *_, options = line.partition(" - ")[2].split(" ")
        if filesystem == "cgroup2":
            group = ours.get("")
        elif filesystem == "cgroup" and controller in options.split(","):
            group = ours.get(controller)
        else:
            continue
        # A container mounts its own group as the top, and may still be told the host's path.
        below = group.relative_to(root) if group and group.is_relative_to(root) else Path()
        yield from (mount / folder for folder in (below, *below.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """Nothing where a file is missing or says "no limit", as "max" and -1 do."""
    words = [word for name in names for word in _read(group / name).split()]
    return list(map(int, words)) if all(word.isdecimal() and int(word) for word in words) else []


def _statistic(path: Path, name: str) -> int:
    return int(dict(line.split() for line in _read(path).splitlines()).get(name, 0))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
