"""Find the processes that are ours, from /proc: by their ancestry, or by a mark that we gave them.

The first build waits for a supervisor's start, and importing psutil would nearly double that.
"""

import os
import resource
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

MARK = "NPUFLOW_COMMAND_ID"

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_RLIMIT_LOCKS = 10


class Process(NamedTuple):
    """The start time tells it from a later process that gets the same pid."""

    pid: int
    parent: int
    group: int
    session: int
    started: bytes
    rss_bytes: int
    alive: bool


class Descendants:
    """Remembers the other processes between scans, so that a scan of a busy host reads little."""

    def __init__(self) -> None:
        self._strangers: dict[int, int] = {}

    def scan(self) -> list[Process]:
        """Every process below this one, parents first.

        Zombies are among them: they are all that a scan sees of a process that keeps forking and
        exiting, and they name its group.
        """
        inodes, own_pid = _inodes(), os.getpid()
        # A pid that is used again has a new inode.
        known = {pid: inode for pid, inode in self._strangers.items() if inodes.get(pid) == inode}
        others = _read_all(inodes.keys() - known.keys() - {own_pid})
        # A process whose parent vanished during the scan is in neither family, and is read again.
        strangers = _families(others, lambda other: not other.parent or other.parent in known)
        self._strangers = known | {process.pid: inodes[process.pid] for process in strangers}
        return _families(others, lambda process: process.parent == own_pid)


def descendant(pid: int) -> Process | None:
    """The process with this pid, if it is this process or below it."""
    found = ancestor = read_process(pid)
    while ancestor and ancestor.pid != os.getpid():
        ancestor = read_process(ancestor.parent)
    return found if ancestor else None


def marked(has_mark: Callable[[int], object]) -> list[Process]:
    """The live processes whose pid `has_mark`, and all below those.

    This finds our processes after their parent has died. A mark must be a random value of ours.
    """
    found = _families(_read_all(_inodes()), lambda process: has_mark(process.pid))
    return [process for process in found if process.alive]


def newborn_children() -> list[Process]:
    """Our live children among the host's three newest pids."""
    newest = int(_contents("/proc/loadavg").rpartition(b" ")[2] or 0)
    newborns = _read_all(range(newest, newest - 3, -1))
    return [process for process in newborns if process.alive and process.parent == os.getpid()]


def pass_on_mark(mark: int) -> dict[str, str]:
    """Mark the children that we start from now on. They also need the returned variable.

    A daemon drops its parent, its session and often its variables, but it keeps its limits. So the
    mark is also the limit on file locks, which Linux has not enforced since 2.4.
    """
    with suppress(OSError, ValueError):
        resource.setrlimit(_RLIMIT_LOCKS, (mark, resource.getrlimit(_RLIMIT_LOCKS)[1]))
    return {MARK: str(mark)}


def mark_of(pid: int, marks: range) -> int:
    """Which of `marks` the process has inherited, or 0."""
    limit = _contents(f"/proc/{pid}/limits").partition(b"\nMax file locks")[2].split()[:1]
    for text in (*map(os.fsdecode, limit), variable_of(pid, MARK) or ""):
        with suppress(ValueError):
            if int(text) in marks:
                return int(text)
    return 0


def variable_of(pid: int, name: str) -> str | None:
    """The value with which the process started."""
    _, found, rest = (b"\0" + _contents(f"/proc/{pid}/environ")).partition(f"\0{name}=".encode())
    return os.fsdecode(rest.partition(b"\0")[0]) if found else None


def read_process(pid: int) -> Process | None:
    """Whichever process has this pid now. It need not be ours."""
    fields = _contents(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    # Linux shows the group as -1, and the parent as 0, while it removes a process.
    if not fields or fields[0] == b"X" or fields[2] == b"-1":
        return None
    parent, group, session = map(int, fields[1:4])
    # A zombie whose other threads still run can still hold a card.
    alive = fields[0] != b"Z" or int(fields[17]) > 1
    return Process(pid, parent, group, session, fields[19], int(fields[21]) * _PAGE_BYTES, alive)


def _families(processes: list[Process], is_root: Callable[[Process], object]) -> list[Process]:
    found: list[Process] = []
    children: dict[int, list[Process]] = {}
    for process in processes:
        (found if is_root(process) else children.setdefault(process.parent, [])).append(process)
    for process in found:
        found.extend(children.pop(process.pid, ()))
    return found


def _inodes() -> dict[int, int]:
    return {int(entry.name): entry.inode() for entry in os.scandir("/proc") if entry.name.isdigit()}


def _read_all(pids: Iterable[int]) -> list[Process]:
    return list(filter(None, map(read_process, pids)))


def _contents(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return file.readall()
    except OSError:
        return b""
