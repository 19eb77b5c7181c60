"""How tests send signals: through the product's function, and only to processes that they started.

Many targets are orphans or daemons, whose ancestry proves nothing. So the tests carry a mark that
every process inherits and keeps: a random hard limit on file locks, which Linux does not enforce.
The product's own mark is the soft limit, which is always lower.
"""

import os
import resource
import shlex
import signal
import subprocess
import sys
from contextlib import suppress

from npuflow.processes.descendants import read_process
from npuflow.processes.signals import send_signal

_RLIMIT_LOCKS = 10
_MARKS = range(2**62, 2**63 - 1)


def mark_our_processes():
    """A mark that is already there stays, since only root may raise a hard limit."""
    if _mark_of(0) not in _MARKS:
        mark = _MARKS.start + int.from_bytes(os.urandom(7))
        resource.setrlimit(_RLIMIT_LOCKS, (mark, mark))


def is_ours(pid):
    return pid > 1 and _mark_of(0) in _MARKS and _mark_of(pid) == _mark_of(0)


def send(target, number, *, group=False):
    """Signal a Popen, a psutil.Process or a pid. Return False if it is gone or is not ours."""
    if isinstance(target, subprocess.Popen):
        return send_signal(target, number, group=group)
    pid = target if isinstance(target, int) else target.pid
    process = read_process(pid)
    same = isinstance(target, int) or target.is_running()
    return same and is_ours(pid) and send_signal(process, number, group=group)


def shell_kill(name, pid):
    """A command in place of `kill -NAME PID`, such as `shell_kill("TERM", "$(cat pid)")`."""
    return f"{shlex.join([sys.executable, '-I', __file__, name])} {pid}"


def _mark_of(pid):
    with suppress(ProcessLookupError, PermissionError):
        return resource.prlimit(pid, _RLIMIT_LOCKS)[1]
    return 0


if __name__ == "__main__":
    sys.exit(not send(int(sys.argv[2]), signal.Signals[f"SIG{sys.argv[1]}"]))
