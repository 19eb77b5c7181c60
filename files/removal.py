"""Remove what an earlier run left."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def remove(path: Path, rescue: Callable[[str, str], bool] = lambda _file, _place: False) -> None:
    """A file, a link or a whole folder, if it is there. No link is followed.

    `rescue` gets each file inside the folder, and the place that it had there. It may move the
    file away, and then returns True.
    """
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    # shutil.rmtree gives up on read-only folders and on deep trees, and cases leave both. So each
    # folder is unlocked and moved to the top, where its path is short.
    folders = [(_unlocked(path), "")]
    for folder, place in folders:  # which grows on the way
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                moved = _unlocked(Path(entry)).rename(path / os.urandom(16).hex())
                folders.append((moved, f"{place}{entry.name}/"))
            elif not rescue(entry.path, place + entry.name):
                Path(entry).unlink()
    for folder, _ in reversed(folders):
        folder.rmdir()


def _unlocked(folder: Path) -> Path:
    with suppress(PermissionError):  # It is another user's, and may be writable all the same.
        folder.chmod(0o700)
    return folder
