"""Files in the lock folder, which every user of the host can open and lock.

The locks are Linux's open file description locks. Like `flock`, they pass to a child with the
descriptor and end when its last copy closes. Unlike it, they cover single bytes, and can be
looked at without being taken.
"""

import errno
import fcntl
import os
import stat
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from npuflow.suites.errors import MachineError

# Not under TMPDIR, which differs between users, nor /run/lock, which is often root's alone.
DEFAULT_LOCK_DIR = Path("/tmp/npuflow-locks")

# Not every build of Python has names for these.
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37
_FLOCK = struct.Struct("hhqqi4x")
_OPEN_FLAGS = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
_CAUSES = {errno.ELOOP: "it is a link, and lock files are never followed"}

TO_THE_END = 0


def lock_dir() -> Path:
    return Path(os.environ.get("NPUFLOW_LOCK_DIR") or DEFAULT_LOCK_DIR).expanduser().absolute()


class LockFile:
    """Never blocks on a lock. Every fault is a MachineError."""

    def __init__(self, name: str) -> None:
        self.path = lock_dir() / name
        with self._explained():
            self.fd = _open_shared(self.path)

    def try_lock(self, byte: int) -> bool:
        with self._explained():
            try:
                self._fcntl(_F_OFD_SETLK, fcntl.F_WRLCK, byte, 1)
            except BlockingIOError:
                return False
        return True

    def unlock(self) -> None:
        """For every process that shares the descriptor."""
        with self._explained():
            self._fcntl(_F_OFD_SETLK, fcntl.F_UNLCK, 0, TO_THE_END)

    def locked_by_another(self, start: int, length: int = 1) -> bool:
        with self._explained():
            return self._fcntl(_F_OFD_GETLK, fcntl.F_WRLCK, start, length) != fcntl.F_UNLCK

    def read(self, offset: int, size: int) -> bytes:
        with self._explained():
            return os.pread(self.fd, size, offset)

    def write(self, offset: int, content: bytes) -> None:
        with self._explained():
            os.pwrite(self.fd, content, offset)

    def reopen_if_removed(self) -> bool:
        """A lock on a deleted file excludes nobody. The descriptor keeps its number."""
        with self._explained():
            if os.fstat(self.fd).st_nlink:
                return False
            fresh = _open_shared(self.path)
            os.dup2(fresh, self.fd, inheritable=False)
            os.close(fresh)
        return True

    def close(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1

    def _fcntl(self, command: int, kind: int, start: int, length: int) -> int:
        reply = fcntl.fcntl(self.fd, command, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))
        return int(_FLOCK.unpack(reply)[0])

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise MachineError(
                f"{self.path}: cannot use this lock file: "
                f"{_CAUSES.get(error.errno or 0, error.strerror)}. Fix that, or set "
                "NPUFLOW_LOCK_DIR to a folder that all who share these cards can write to."
            ) from None


def text_of(field: bytes) -> str:
    """The text in a field of fixed size."""
    return field.partition(b"\0")[0].decode(errors="replace")


def _open_shared(path: Path) -> int:
    # Another user's new file or folder is closed to us until the chmod that follows its creation.
    for _ in range(5):
        with suppress(PermissionError, FileExistsError):
            return _open_or_create(path)
        time.sleep(0.01)
    return _open_or_create(path)


def _open_or_create(path: Path) -> int:
    with _open_folder(path.parent) as folder:
        try:
            # With O_CREAT, fs.protected_regular would refuse another user's file.
            fd = os.open(path.name, _OPEN_FLAGS, dir_fd=folder)
        except FileNotFoundError:
            fd = os.open(path.name, _OPEN_FLAGS | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder)
            os.fchmod(fd, 0o666)  # whatever the umask
    status = os.fstat(fd)
    if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
        os.close(fd)
        raise OSError(errno.EINVAL, "it is not a plain file with a single name")
    return fd


@contextmanager
def _open_folder(path: Path) -> Iterator[int]:
    try:
        path.mkdir(parents=True)
        created = True
    except FileExistsError:
        created = False
    # Anyone could have put a link at the default place; a folder that the user names may be one.
    follow = os.O_NOFOLLOW if created or path == DEFAULT_LOCK_DIR else 0
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | follow)
    try:
        if created:
            os.fchmod(fd, 0o1777)
        yield fd
    finally:
        os.close(fd)
