"""Where a local Prefect server keeps its data: in NPUFLOW_HOME, unless that is on the network.

Prefect puts SQLite in WAL mode, whose shared memory corrupts a database that two hosts can open.
"""

import hashlib
import os
import stat
from contextlib import suppress
from pathlib import Path

from npuflow.records.home import home
from npuflow.suites.errors import MachineError

_MOUNTS = Path("/proc/self/mountinfo")
_LOCAL_DISK = Path("/var/tmp")
_NETWORK_FILE_SYSTEMS = {
    *("nfs", "nfs4", "cifs", "smb3", "9p", "afs", "beegfs", "ceph", "gpfs", "lustre"),
    *("fuse.sshfs", "fuse.glusterfs", "fuse.ceph-fuse", "fuse.juicefs"),
}


def server_folder() -> Path:
    """May not exist yet."""
    if not _is_on_the_network(home()):
        return home() / "prefect"
    digest = hashlib.sha256(os.fsencode(home())).hexdigest()[:12]
    return _LOCAL_DISK / f"npuflow-prefect-{os.getuid()}-{digest}"


def moved_folder_notice() -> str | None:
    if (folder := server_folder()).parent == home():
        return None
    return (
        f"{home()} is on a network file system, where Prefect's database is not safe, so that is "
        f"kept in {folder}. To choose a lasting place, set NPUFLOW_HOME to a local folder."
    )


def made_server_folder() -> Path:
    folder = server_folder()
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    if folder.parent != home():  # anyone may make a folder of that name there
        found = folder.lstat()
        if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
            raise MachineError(f"{folder} is not your own folder. Set NPUFLOW_HOME to a local one.")
    return folder


def _is_on_the_network(path: Path) -> bool:
    with suppress(OSError):
        device = next(each for each in (path, *path.parents) if each.exists()).stat().st_dev
        for mount in _MOUNTS.read_text(errors="replace").splitlines():
            if mount.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return mount.partition(" - ")[2].split()[0] in _NETWORK_FILE_SYSTEMS
    return False
