"""Remove what an earlier run left."""

import os
from contextlib import suppress
from pathlib import Path


def remove(path: Path) -> None:
    """A file, a link or a whole folder, if it is there. No link is followed."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    # shutil.rmtree gives up on read-only folders and on deep trees, and cases leave both. So each
    # folder is unlocked and moved to the top, where its path is short.
    folders = [_unlocked(path)]
    for folder in folders:  # which grows on the way
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                folders.append(_unlocked(Path(entry)).rename(path / os.urandom(16).hex()))
            else:
                Path(entry).unlink()
    for folder in reversed(folders):
        folder.rmdir()


def _unlocked(folder: Path) -> Path:
    with suppress(PermissionError):  # It is another user's, and may be writable all the same.
        folder.chmod(0o700)
    return folder
