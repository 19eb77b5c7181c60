"""Tell when the host, and not a command, is why the command cannot start."""

import errno
import os
import resource

_SPARE_FDS = 16  # for the log, for reading /proc, and for the locks that come with a command
_LIMITS = {
    errno.EMFILE: "the limit on open files is too low. Raise `ulimit -n`",
    errno.ENFILE: "the host has too many open files. Raise `fs.file-max`",
    errno.EAGAIN: "no more processes may start. Raise `ulimit -u` or the container's pids limit",
    errno.ENOMEM: "the host has no memory for another process. Free some",
}


def shortage(error: Exception) -> str:
    """What `error` says that the host lacks, and the fix. Empty if it has another cause."""
    limit = _LIMITS.get(error.errno or 0) if isinstance(error, OSError) else None
    return f"{limit}, or lower --jobs" if limit else ""


def check_open_files(newest_fd: int, missing: int) -> None:
    """Raise an OSError unless there are descriptors to spare, and none went `missing` on the way.

    Commands inherit the limit, so it is raised only if need be.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = newest_fd + _SPARE_FDS
    if missing or needed > hard:
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    if 2 * needed > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(4 * needed, hard), hard))
