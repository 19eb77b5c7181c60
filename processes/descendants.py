"""Find and signal the processes that commands started, from /proc.

A supervisor imports this instead of psutil: there is one per card slot, so each must stay small.
"""

import os
import signal
import time
from collections import namedtuple
from collections.abc import Callable, Iterable
from contextlib import suppress

Process = namedtuple("Process", "pid parent group session started rss_bytes alive")

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


def descendants(strangers: set[int] | None = None) -> list[Process]:
    """Every process below this one, parents first.

    Zombies are among them: they are all that a scan sees of a process that keeps forking and
    exiting, and they name its group.

    `strangers` remembers the other processes between calls, so that frequent sampling on a busy
    host reads little. A reused pid can hide in it, so a sweep passes none.
    """
    pids, own_pid = _pids(), os.getpid()
    found = _families(pids - (strangers or set()), lambda process: process.parent == own_pid)
    if strangers is not None:
        strangers.clear()
        strangers.update(pids - {process.pid for process in found})
    return found


def orphans(mark: str, sessions: set[int]) -> list[Process]:
    """The live processes that have `mark` or are in one of `sessions`, and all below those."""
    found = _families(_pids(), lambda p: p.session in sessions or carries(p.pid, mark))
    return [process for process in found if process.alive]


def carries(pid: int, mark: str) -> bool:
    """Whether the process started with a variable whose NAME=value begins with `mark`."""
    return b"\0" + mark.encode() in b"\0" + _contents(f"/proc/{pid}/environ")


def signal_groups(processes: Iterable[Process], number: int) -> None:
    """A signal to a group also reaches a child that is being forked, which one to a pid misses.

    No stranger can be in these groups, since every command starts a session of its own.
    """
    for group in {process.group for process in processes} - {0, os.getpgrp()}:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)


def kill_newborns(for_s: float) -> None:
    """Catch a child that leaves its group at every fork, and so is gone before a scan ends."""
    own_pid, until = os.getpid(), time.monotonic() + for_s
    while time.monotonic() < until:
        newest = int(_contents("/proc/loadavg").rpartition(b" ")[2] or 0)
        recent = filter(None, map(_read, range(newest, newest - 3, -1)))
        for process in recent:
            if process.alive and process.parent == own_pid:
                signal_groups([process], signal.SIGKILL)


def _families(pids: set[int], is_root: Callable[[Process], bool]) -> list[Process]:
    found: list[Process] = []
    children: dict[int, list[Process]] = {}
    for process in filter(None, map(_read, pids)):
        (found if is_root(process) else children.setdefault(process.parent, [])).append(process)
    for process in found:
        found.extend(children.pop(process.pid, ()))
    return found


def _pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}  # noqa: PTH208


def _read(pid: int) -> Process | None:
    fields = _contents(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    if not fields or fields[0] == b"X":
        return None
    parent, group, session = map(int, fields[1:4])
    # A zombie whose other threads still run can still hold a card.
    alive = fields[0] != b"Z" or int(fields[17]) > 1
    return Process(pid, parent, group, session, fields[19], int(fields[21]) * _PAGE_BYTES, alive)


def _contents(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return file.readall()
    except OSError:
        return b""
