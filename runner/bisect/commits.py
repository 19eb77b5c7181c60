"""The commits between a good one and a bad one."""

from pathlib import Path
from typing import NamedTuple

from npuflow.runner.git.commands import as_text, commit_named, git
from npuflow.suites.errors import InputError
from npuflow.suites.text import one_line

_DEEPEN = " If the clone is shallow, fetch the rest: git fetch --unshallow."


class Commit(NamedTuple):
    hash: str
    author: str
    subject: str

    def __str__(self) -> str:
        return f"{self.hash[:12]} {one_line(self.subject, 100)}"


def resolve(top: Path, revision: str, what: str) -> str:
    """`what` says where `revision` came from, such as "--good"."""
    if not (commit := commit_named(top, revision)):
        raise InputError(
            f'{what} "{one_line(revision)}" is no commit of {top}. Fetch it, or name another.'
            + _DEEPEN
        )
    return commit


def first_parents(top: Path, good: str, bad: str) -> list[Commit]:
    """From the good end to `bad`. Empty if `good` already holds `bad`.

    If `good` is on another branch, the good end is where that branch left this one.
    """
    later = _log(top, bad, f"^{good}")[::-1]
    if not later:
        return []
    oldest = _log(top, "--max-count=2", later[0].hash)
    if len(oldest) < 2:
        raise InputError(
            f"{good[:12]} and {bad[:12]} share no history. Name an ancestor with --good.{_DEEPEN}"
        )
    return [oldest[1], *later]


def _log(top: Path, *words: str) -> list[Commit]:
    form = ("--first-parent", "--no-show-signature", "-z", "--format=%H%x00%an%x00%s")
    fields = as_text(git(top, "log", *form, *words, "--")).split("\0")
    return [Commit(*fields[start : start + 3]) for start in range(0, len(fields) - 1, 3)]
