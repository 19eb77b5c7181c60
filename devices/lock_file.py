"""Files in the lock folder, which every user of the host can open and lock.

The locks are Linux's open file description locks. Like `flock`, they pass to a child with the
descriptor and end when its last copy closes. Unlike it, they cover single bytes, and can be
looked at without being taken.
"""

import errno
import fcntl
import hashlib
import os
import stat
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from npuflow.suites.errors import MachineError
from npuflow.suites.frozen import frozen

# Not under TMPDIR, which differs between users, nor /run/lock, which is often root's alone.
DEFAULT_LOCK_DIR = Path("/tmp/npuflow-locks")

# Not every build of Python has names for these.
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37
_FLOCK = struct.Struct("hhqqi4x")
_OPEN_FLAGS = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
_SHARED_BAND = 1 << 8  # more than the slots of a card

TO_THE_END = 0


def lock_dir() -> Path:
    return Path(os.environ.get("NPUFLOW_LOCK_DIR") or DEFAULT_LOCK_DIR).expanduser().absolute()


class LockFile:
    """Never blocks on a lock. Every fault is a MachineError."""

    def __init__(self, name: str) -> None:
        self.path = lock_dir() / name
        try:
            self.fd = self._open()
        except OSError as error:
            raise self._fault(error) from None

    def try_lock(self, byte: int) -> bool:
        return self._fcntl(_F_OFD_SETLK, fcntl.F_WRLCK, byte, 1) is not None

    def unlock(self, start: int = 0, length: int = TO_THE_END) -> None:
        """For every process that shares the descriptor."""
        self._fcntl(_F_OFD_SETLK, fcntl.F_UNLCK, start, length)

    def locked_by_another(self, start: int, length: int = 1) -> bool:
        return self._fcntl(_F_OFD_GETLK, fcntl.F_WRLCK, start, length) != fcntl.F_UNLCK

    def read(self, offset: int, size: int) -> bytes:
        try:
            return os.pread(self.fd, size, offset)
        except OSError as error:
            raise self._fault(error) from None

    def write(self, offset: int, content: bytes) -> None:
        try:
            os.pwrite(self.fd, content, offset)
        except OSError as error:
            raise self._fault(error) from None

    def reopen_if_removed(self) -> bool:
        """A lock on a file that is gone excludes nobody. The descriptor keeps its number."""
        try:
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(self.fd), self.path.stat()):
                    return False
            fresh = self._open()
        except OSError as error:
            raise self._fault(error) from None
        os.dup2(fresh, self.fd, inheritable=False)
        os.close(fresh)
        return True

    def close(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1

    def _open(self) -> int:
        # Another user's new file or folder is closed to us until the chmod after its creation,
        # and a cleaner may remove the folder at any moment.
        for _ in range(5):
            with suppress(PermissionError, FileExistsError, FileNotFoundError):
                return _open_or_create(self.path)
            time.sleep(0.01)
        return _open_or_create(self.path)

    def _fcntl(self, command: int, kind: int, start: int, length: int) -> int | None:
        """The kind of lock in the kernel's reply, or None if the bytes are taken."""
        try:
            reply = fcntl.fcntl(self.fd, command, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))
        except BlockingIOError:
            return None
        except OSError as error:
            raise self._fault(error) from None
        return int(_FLOCK.unpack(reply)[0])

    def _fault(self, error: OSError) -> MachineError:
        cause = error.strerror
        fix = (
            "Fix that, or set NPUFLOW_LOCK_DIR to a folder that all who share these cards can "
            "write to."
        )
        if error.errno == errno.ELOOP:
            cause = "it is a link, and lock files are never followed"
        elif error.errno in (errno.EMFILE, errno.ENFILE):
            fix = "Raise the limit with `ulimit -n`, or use fewer cards."
        return MachineError(f"{self.path}: cannot use this lock file: {cause}. {fix}")


class NullDevice(LockFile):
    """Every lock is taken here as well, since no cleaner of temporary files can remove this."""

    def __init__(self) -> None:
        super().__init__(os.devnull)

    def _open(self) -> int:
        return os.open(self.path, os.O_RDWR)

    def range_for(self, file: LockFile) -> "LockRange":
        # Containers can share this device, and have different folders at the same path.
        mounts = Path("/proc/self/ns/mnt").readlink()
        return LockRange.named(self, f"{mounts}{file.path.resolve()}")


@frozen()
class LockRange:
    """The bytes of a file that stand for one lock. Slot s of n is byte s of the nth band."""

    file: LockFile
    start: int = 0
    band: int = 1 << 24

    @classmethod
    def named(cls, file: LockFile, name: str) -> Self:
        """In a file that holds many locks."""
        digest = hashlib.sha256(os.fsencode(name)).digest()
        return cls(file, int.from_bytes(digest[:8]) % 2**46 * _SHARED_BAND**2, _SHARED_BAND)

    def try_lock(self, slot: int, slots: int) -> bool:
        """Lock first and look at the other bands second: of two who race, one sees the other."""
        file, ours = self.file, self.start + slots * self.band
        if not file.try_lock(ours + slot):
            return False
        below, above = slots * self.band, (self.band - slots - 1) * self.band
        if file.locked_by_another(self.start, below) or file.locked_by_another(
            ours + self.band, above
        ):
            self.unlock()
            return False
        return True

    def is_locked(self, slot: int, slots: int) -> bool:
        return slot < slots < self.band and self.file.locked_by_another(
            self.start + slots * self.band + slot
        )

    def unlock(self) -> None:
        self.file.unlock(self.start, self.band**2)


def is_open_in_a_parent(name: str) -> bool:
    """Whether this process descends from one that has the lock file of this name open."""
    import psutil  # only a run inside another run, or one that must wait, comes here

    path = str(lock_dir().resolve() / name)
    for parent in psutil.Process().parents():
        with suppress(psutil.Error):
            if any(file.path == path for file in parent.open_files()):
                return True
    return False


def text_of(field: bytes) -> str:
    """The text in a field of fixed size."""
    return field.partition(b"\0")[0].decode(errors="replace")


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
