"""Find how the files of a checkout differ from its commit."""

import hashlib
import os
import stat
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from npuflow.records.events import Edit
from npuflow.runner.git.commands import as_text, git, try_git

# Most untracked files are logs, data and built programs. Only these are taken for code.
_SOURCES = (
    *("*.py", "*.pyx", "*.pth", "*.sh", "*.bash", "*.rs", "*.go", "*.jinja", "*.in"),
    *("*.c", "*.cc", "*.cpp", "*.cxx", "*.h", "*.hh", "*.hpp", "*.inc", "*.inl"),
    *("*.cu", "*.cuh", "*.hip", "*.cl", "*.asc", "*.cce", "*.mlu"),
    *("*.cmake", "*.mk", "*CMakeLists.txt", "*Makefile", "*.toml", "*.ini", "*.cfg", "*.yaml"),
    "*.yml",
)
# A program has made the folder that holds one of these, and all that is in it.
_MADE_BY_A_PROGRAM = ("pyvenv.cfg", "conda-meta", "CMakeCache.txt", "CACHEDIR.TAG")
_OF_RESULTS = (".npuflow-run.json", "journal.jsonl")


def top_of(folder: Path) -> Path:
    return Path(git(folder, "rev-parse", "--show-toplevel"))


def changed_tracked_files(folder: Path) -> list[str]:
    """By path in the checkout. A submodule is named by its folder."""
    form = ("--porcelain", "-z", "--untracked-files=no", "--no-renames")
    return [line[3:] for line in git(folder, "status", *form).split("\0") if line]


def edits_in(top: Path, tracked: list[str]) -> dict[str, Edit]:
    """By path in the checkout. `tracked` is what `changed_tracked_files` gave."""
    edits = {as_text(name): _edit(top / name, tracked=False) for name in _untracked_sources(top)}
    for name in tracked:
        edits[as_text(name)] = _edit(top / name, tracked=True)
        if (top / name / ".git").exists():
            inner = edits_in(top / name, changed_tracked_files(top / name))
            edits |= {f"{as_text(name)}/{path}": edit for path, edit in inner.items()}
    return edits


def is_source(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _SOURCES)


def changed_epoch_s(path: Path) -> float:
    """Of a file that is gone, it is its folder's. Unlike an mtime, no program can set it."""
    return next(place.lstat().st_ctime for place in (path, *path.parents) if os.path.lexists(place))


def _untracked_sources(top: Path) -> Iterator[str]:
    @cache
    def is_made(folder: Path) -> bool:
        if folder == top:
            return False
        marks = (*_MADE_BY_A_PROGRAM, *_OF_RESULTS)
        return is_made(folder.parent) or any((folder / mark).exists() for mark in marks)

    names = git(top, "ls-files", "-z", "--others", "--exclude-standard", "--", *_SOURCES)
    return (name for name in names.split("\0") if name and not is_made((top / name).parent))


def _edit(path: Path, *, tracked: bool) -> Edit:
    """The time is read last, so that it covers a change that is made while we read."""
    return Edit(_digest(path), changed_epoch_s(path), tracked)


def _digest(path: Path) -> str:
    try:
        mode = path.lstat().st_mode
        if stat.S_ISLNK(mode):
            return f"link to {as_text(str(path.readlink()))}"
        if stat.S_ISDIR(mode):
            return f"folder at {try_git(path, 'rev-parse', 'HEAD').output}"
        if not stat.S_ISREG(mode):
            return "no regular file"
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except OSError as error:
        return error.strerror or "unreadable"
    return f"{digest} executable" if mode & stat.S_IXUSR else digest
