"""What a suite is known by in the history.

A name is not enough, since many suites are called "tests". A path is too much, since CI clones
into a new folder every night. So it is the repository and the place in it. Git's files are read
directly: that starts no process, and works on another user's checkout.
"""

import os
import re
from pathlib import Path

from npuflow.suites.suite import Suite

_ORIGIN = re.compile(r'^\s*\[remote "origin"\][^[]*?^\s*url\s*=\s*"?([^"\n]*[^"\s])', re.MULTILINE)
_REMOTE = re.compile(r"(?:\w[\w+]*://)?(?:[^/]*@)?([^/:]+)(?::\d+/|:/?|/)(.+)")
_MAX_CLONES_OF_CLONES = 8


def suite_key(name: str, path: Path) -> str:
    """`path` is the suite file, or the root of a presmoke tree."""
    path = path.resolve()
    key = f"{path} ({name})"
    for top in (path, *path.parents):
        if git_dir := _git_dir(top):
            # Without the name, whose default is that of the checkout's folder.
            key = f"{_repository(git_dir)}:{path.relative_to(top)}"
            break
    return os.fsencode(key).decode(errors="backslashreplace")


def tool_keys(suite: Suite) -> dict[str, str]:
    """By the prefix of each entry, the key that its tests have under their tool's own command."""
    keys = {}
    for entry in suite.entries:
        if entry.prefix:
            folder = entry.template.cwd / getattr(entry.settings, "dir", "")
            keys[entry.prefix] = suite_key(entry.source, folder)
    return keys


def _git_dir(top: Path) -> Path | None:
    """The folder that all worktrees of the checkout at `top` share."""
    own = top / (_read(top / ".git").removeprefix("gitdir: ") or ".git")
    return (own / _read(own / "commondir")).resolve() if _read(own / "HEAD") else None


def _repository(git_dir: Path) -> str:
    """Its origin, less the protocol and any credentials; or its own folder, if it has none."""
    for _ in range(_MAX_CLONES_OF_CLONES):
        origin = _ORIGIN.search(_read(git_dir / "config"))
        if origin is None:
            break
        url = origin[1].removeprefix("file://")
        if not url.startswith((".", "/")) and (remote := _REMOTE.fullmatch(url)):
            return f"{remote[1].lower()}/{remote[2].rstrip('/').removesuffix('.git')}"
        source = (git_dir.parent / url).resolve()
        git_dir = _git_dir(source) or source
    return str(git_dir)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except (OSError, ValueError):
        return ""
