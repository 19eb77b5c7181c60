"""Find the processes below this one, from /proc.

A supervisor imports this instead of psutil: there is one per card slot, so each must stay small.
"""

import os
from collections import namedtuple
from contextlib import suppress

Process = namedtuple("Process", "pid parent session started rss_bytes")

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


def descendants(strangers: set[int] | None = None) -> list[Process]:
    """Every live process below this one, parents first.

    `strangers` remembers the other processes between calls, so that frequent sampling on a busy
    host reads little. A reused pid can hide in it, so a sweep passes none.
    """
    pids = {int(name) for name in os.listdir("/proc") if name.isdigit()}  # noqa: PTH208
    children: dict[int, list[Process]] = {}
    for pid in pids - (strangers or set()):
        if process := _read(pid):
            children.setdefault(process.parent, []).append(process)
    found = children.pop(os.getpid(), [])
    for process in found:
        found.extend(children.pop(process.pid, ()))
    if strangers is not None:
        strangers &= pids
        strangers.update(process.pid for others in children.values() for process in others)
    return found


def carries(pid: int, assignment: str) -> bool:
    """Whether the process started with this NAME=value in its environment."""
    return assignment.encode() in _contents(f"/proc/{pid}/environ").split(b"\0")


def signal_each(pids: list[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def _read(pid: int) -> Process | None:
    fields = _contents(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    # A zombie whose other threads still run can still hold a card.
    if not fields or (fields[0] == b"Z" and int(fields[17]) <= 1):
        return None
    return Process(pid, int(fields[1]), int(fields[3]), fields[19], int(fields[21]) * _PAGE_BYTES)


def _contents(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return file.readall()
    except OSError:
        return b""
