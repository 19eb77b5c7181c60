"""Send signals to our own processes, and take those that ask us to stop.

On a shared host a wrong signal ends someone else's work, so only `send_signal` sends any.
"""

import os
import signal
import time
from collections.abc import Iterable
from typing import Any, NoReturn, Protocol

from npuflow.processes.descendants import Process, mark_of, newborn_children, read_process


class _Child(Protocol):
    """A `subprocess.Popen`. A supervisor would start later if it had to import that module."""

    @property
    def pid(self) -> int: ...
    @property
    def returncode(self) -> int | None: ...


def send_signal(target: _Child | Process | None, number: int, *, group: bool = False) -> bool:
    """Signal a process of ours, or its whole group. Return False if it is gone or is refused.

    The target is a child that we have not yet waited for, or a process that `descendants` found.
    A bare pid is no target, because it may since have been given to someone else's process.
    """
    process = _still_there(target)
    if process is None:
        return False
    # Only our processes can join a group that one of ours leads, or a session that one started.
    own_group = process.group == process.pid or process.session not in (0, 1, os.getsid(0))
    if group and (not own_group or process.group == os.getpgrp()):
        return False
    # To `kill`, 0 is our own group, 1 is init, and group 1 is every process of the host.
    id = process.group if group else process.pid
    if id < 2:
        return False
    try:
        os.kill(-id if group else id, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _still_there(target: _Child | Process | None) -> Process | None:
    if target is None or (now := read_process(target.pid)) is None:
        return None
    if isinstance(target, Process):
        return now if now.started == target.started else None
    return now if target.returncode is None and now.parent == os.getpid() else None


def signal_groups(processes: Iterable[Process], number: int) -> None:
    """A signal to a group also reaches a child that is being forked, which one to a pid misses."""
    reached = set()
    for process in processes:
        if process.group not in reached and send_signal(process, number, group=True):
            reached.add(process.group)


def kill_newborns(for_s: float, mark: int = 0) -> None:
    """Catch a child that leaves its group at every fork, and so is gone before a scan ends.

    With a `mark`, children that lack it are left alone.
    """
    until = time.monotonic() + for_s
    while time.monotonic() < until:
        for process in newborn_children():
            if not mark or mark_of(process.pid, range(mark, mark + 1)):
                send_signal(process, signal.SIGKILL, group=True)


class Stopped(BaseException):
    """A signal came while no run was there to take it."""

    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.exit_code = 128 + number


def raise_stopped(number: int, _frame: object) -> NoReturn:
    raise Stopped(number)


def on_stop_signals(handler: Any) -> dict[int, Any]:
    """Return the handlers that it replaced. Under nohup, HUP is ignored and must stay so."""
    numbers: list[int] = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    return {number: signal.signal(number, handler) for number in numbers}
