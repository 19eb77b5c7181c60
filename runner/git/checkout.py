"""Fetch a git ref and check it out in a worktree of one run's own."""

import re
import shutil
from contextlib import closing
from pathlib import Path

from npuflow.devices.locks import FolderLock
from npuflow.files.removal import remove
from npuflow.runner.git.commands import commit_named, git, split_remote, try_git
from npuflow.runner.git.isolation import WorktreeIsolation
from npuflow.suites.errors import InputError, MachineError
from npuflow.suites.messages import Notify
from npuflow.suites.text import one_line

CHECKOUT = "checkout"

_COMMIT = re.compile(r"[0-9a-f]{7,64}")
_FULL_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
# Ours alone, since FETCH_HEAD and the remote's branches move whenever the user fetches.
_FETCHED = "refs/npuflow/fetched"


def check_ref(ref: str) -> None:
    """Refuse what git would read as an option, a refspec or an expression."""
    check = ("check-ref-format", "--allow-onelevel")
    if ref.startswith("-") or "\0" in ref or try_git(Path("/"), *check, ref).rc:
        raise InputError(
            f'"{one_line(ref)}" is not a git ref. Name a branch, a tag or a commit, '
            "such as origin/main."
        )


def repository_of(suite: Path) -> Path:
    """The top of the checkout. The suite itself need only exist at the ref."""
    folder = next(path for path in (suite, *suite.parents) if path.is_dir())
    try:
        return Path(git(folder, "rev-parse", "--show-toplevel"))
    except MachineError as error:
        raise InputError(f"{suite}: a ref needs a git checkout, and {error}") from None


def check_out(suite: Path, ref: str, results: Path, notify: Notify) -> Path:
    """Return the suite's path in a new worktree under the results folder."""
    check_ref(ref)
    suite = suite.resolve() if suite.is_dir() else suite.parent.resolve() / suite.name
    top = repository_of(suite)
    tree = results / CHECKOUT / top.name  # a suite with no name has that of its folder
    common = top / git(top, "rev-parse", "--git-common-dir")
    with closing(FolderLock(common, f"checkout of {ref}")) as lock:
        lock.acquire(common, notify)
        commit = _fetch(top, ref, notify)
        git(top, "worktree", "add", "--quiet", "--detach", "--no-checkout", str(tree), commit)
    git(tree, "reset", "--quiet", "--hard")
    if (tree / ".gitmodules").exists():
        git(tree, "submodule", "--quiet", "update", "--init", "--recursive")
    WorktreeIsolation(top.resolve(), tree.resolve()).create()
    subject = one_line(git(tree, "log", "-1", "--no-show-signature", "--format=%s"))
    notify(f"Testing {ref} at {commit[:12]}: {subject}")
    place = suite.relative_to(top)
    if not (tree / place).exists():
        raise InputError(f"{ref} has no {place}. Name a ref that holds the suite.")
    return tree / place


def remove_checkout(results: Path) -> None:
    """Remove the run's worktree, if it has one, and the repository's note of it."""
    for tree in (results / CHECKOUT).glob("*"):
        if (tree / ".git").is_file():
            try_git(tree, "worktree", "remove", "--force", "--force", str(tree))
    shutil.rmtree(results / CHECKOUT, ignore_errors=True)


def remove_with_checkout(results: Path) -> None:
    remove_checkout(results)
    remove(results)


def _fetch(top: Path, ref: str, notify: Notify) -> str:
    """The ref's commit: the remote's if it has one of that name, or else this clone's own."""
    if there := split_remote(top, ref):
        return _fetched(top, *there)
    remotes = git(top, "remote").splitlines()
    own = commit_named(top, ref)
    if remotes and ref != "HEAD" and not (own and _COMMIT.fullmatch(ref) and own.startswith(ref)):
        remote = "origin" if "origin" in remotes else remotes[0]
        if _FULL_COMMIT.fullmatch(ref) or _has(top, remote, ref):
            return _fetched(top, remote, ref)
        if own:
            notify(f"{remote} has no {ref}, so it is taken from {top}.")
        elif _COMMIT.fullmatch(ref):
            git(top, "fetch", "--quiet", "--", remote)  # a short id cannot be asked for
            own = commit_named(top, ref)
    if not own:
        raise InputError(
            f'"{ref}" is no branch, tag or commit of {top} or its remote. Push it, or fix the ref.'
        )
    return own


def _has(top: Path, remote: str, name: str) -> bool:
    listed = git(top, "ls-remote", "--", remote, name).split()
    return any(f"{under}{name}" in listed for under in ("", "refs/", "refs/tags/", "refs/heads/"))


def _fetched(top: Path, remote: str, name: str) -> str:
    quietly = ["--quiet", "--no-tags", "--no-recurse-submodules"]
    # An older git has no way to leave the user's FETCH_HEAD alone. Nothing of ours reads it.
    if tuple(map(int, re.findall(r"\d+", git(top, "version"))[:2])) >= (2, 29):
        quietly.append("--no-write-fetch-head")
    git(top, "fetch", *quietly, "--refmap=", "--", remote, f"+{name}:{_FETCHED}")
    return git(top, "rev-parse", "--verify", f"{_FETCHED}^{{commit}}")
