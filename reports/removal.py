"""Remove what an earlier run left."""

import shutil
from pathlib import Path


def remove(path: Path) -> None:
    """A file, a link or a whole folder, if it is there. No link is followed."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
