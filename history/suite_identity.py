"""What a suite is known by in the history.

A name is not enough, since many suites are called "tests". A path is too much, since CI clones
into a new folder every night. So it is the repository and the place in it. Git's files are read
directly: that starts no process, and works on another user's checkout.
"""

import os
import re
from pathlib import Path

from npuflow.suites.entry import Entry
from npuflow.suites.rootdir import rootdir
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


def key_of(suite: Suite) -> str:
    """Tests that have their own ids belong to their project, in whichever folder they were run."""
    own = (_tool_key(entry) for entry in suite.entries if not entry.prefix)
    return next(own, None) or suite_key(suite.name, suite.path)


def tool_keys(suite: Suite) -> dict[str, str]:
    """By the prefix of each entry, the other key under which its tests may have a history.

    With no prefix, that is where earlier releases stored a run in a folder below the project's.
    """
    keys = {
        entry.prefix: _tool_key(entry) if entry.prefix else suite_key(entry.source, suite.path)
        for entry in suite.entries
    }
    own = key_of(suite)
    return {prefix: key for prefix, key in keys.items() if key != own}


def _tool_key(entry: Entry) -> str:
    folder = (entry.template.cwd / getattr(entry.settings, "dir", "")).resolve()
    return suite_key(entry.source, (entry.source == "pytest" and rootdir(folder)) or folder)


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
