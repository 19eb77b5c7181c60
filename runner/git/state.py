"""Where a run stands in its repository: the commit, the branch, and the uncommitted edits."""

import os
import time
from collections.abc import Mapping
from concurrent.futures import Future
from functools import cached_property
from pathlib import Path
from threading import Thread
from typing import NamedTuple

from npuflow.history.runs import USUAL_DEFAULT_BRANCHES, Viewpoint
from npuflow.records.events import Edit, RunKind
from npuflow.runner.git.commands import as_text, commit_named, git, split_remote, try_git
from npuflow.runner.git.edits import (
    changed_epoch_s,
    changed_tracked_files,
    edits_in,
    is_source,
    top_of,
)
from npuflow.runner.git.isolation import WorktreeIsolation, isolation_of
from npuflow.runner.options import PlanOptions
from npuflow.suites.errors import MachineError
from npuflow.suites.messages import Notify
from npuflow.suites.options import SELECTION
from npuflow.suites.suite import Suite

STATUS_WAIT_S = 0.03
"""How long the first build may wait for `git status`. A later answer goes into the last event."""

# GitHub, GitLab, Jenkins and Azure; then those, Buildkite and CircleCI.
_PULL_REQUEST_BRANCH = (
    *("GITHUB_HEAD_REF", "CI_MERGE_REQUEST_SOURCE_BRANCH_NAME"),
    *("CHANGE_BRANCH", "SYSTEM_PULLREQUEST_SOURCEBRANCH"),
)
_PUSHED_BRANCH = (
    *("GITHUB_REF", "CI_COMMIT_REF_NAME", "BRANCH_NAME", "GIT_BRANCH", "BUILD_SOURCEBRANCH"),
    *("BUILDKITE_BRANCH", "CIRCLE_BRANCH"),
)
_DEFAULT_REFS = (
    "refs/remotes/origin/HEAD",
    *(f"refs/{at}/{name}" for name in USUAL_DEFAULT_BRANCHES for at in ("remotes/origin", "heads")),
)


class Head(NamedTuple):
    commit: str | None = None
    problem: str | None = None
    """Why the commit is unknown although the folder is in a checkout."""
    branch: str | None = None
    default_branch: str | None = None


class GitState:
    """Git is asked when an answer is first needed. `branch` wins over what git or CI says."""

    def __init__(self, folder: Path, branch: str | None = None) -> None:
        self._folder, self._branch = folder, branch
        self._dirty: Future[bool] | None = None
        self.edits: Future[dict[str, Edit]] = Future()
        """It never comes if the folder has no commit."""
        self.since_epoch_s = 0.0

    @cached_property
    def head(self) -> Head:
        head = _head(self._folder)
        return head._replace(branch=self._branch or head.branch)

    @cached_property
    def top(self) -> Path:
        return top_of(self._folder)

    @cached_property
    def isolation(self) -> WorktreeIsolation | None:
        """None unless the folder is in one of our worktrees."""
        return isolation_of(self._folder)

    def look_for_edits(self, notify: Notify) -> None:
        """That takes seconds in a large tree, so a thread does it while the run goes on."""
        if self.head.problem:
            notify(f"The commit is unknown, since {self.head.problem}")
        if self.head.commit:
            self._dirty, self.edits, self.since_epoch_s = Future(), Future(), time.time()
            Thread(target=self._look, args=(self._dirty, self.edits), daemon=True).start()

    def _look(self, dirty: Future[bool], edits: Future[dict[str, Edit]]) -> None:
        try:
            tracked = changed_tracked_files(self._folder)
            dirty.set_result(bool(tracked))
            edits.set_result(edits_in(self.top, tracked))
        except (MachineError, OSError) as error:
            if not dirty.done():
                dirty.set_result(True)
            edits.set_exception(MachineError(f"The checkout's edits cannot be read: {error}"))

    def dirty(self, wait_s: float = 0.0) -> bool | None:
        """Whether a tracked file has changed. None if git has not answered yet."""
        try:
            return self._dirty.result(wait_s) if self._dirty else False
        except TimeoutError:
            return None

    def mark_dirty(self) -> None:
        self._dirty = Future()
        self._dirty.set_result(True)

    def follow_head(self, notify: Notify) -> None:
        """`prepare` may have checked out the commit that is to be tested."""
        if self.head.commit and commit_named(self._folder, "HEAD") != self.head.commit:
            del self.head
            self.look_for_edits(notify)

    def switched_files(self) -> list[str]:
        """What a checkout of another commit has changed since we began. A commit changes none."""
        commit = self.head.commit
        if not commit or not self._dirty or commit_named(self._folder, "HEAD") in (commit, None):
            return []
        names = git(self.top, "diff", "--name-only", "-z", "--no-renames", commit, "HEAD", "--")
        return [
            as_text(name)
            for name in names.split("\0")
            if name and changed_epoch_s(self.top / name) > self.since_epoch_s
        ]

    def sources_changed_meanwhile(self) -> list[str]:
        """Tracked files that now differ from the commit. Runs write data, and rarely code."""
        return [
            as_text(name)
            for name in (changed_tracked_files(self._folder) if self._dirty else ())
            if is_source(name) and changed_epoch_s(self.top / name) > self.since_epoch_s
        ]

    def viewpoint(self, suite: Suite, options: PlanOptions) -> Viewpoint:
        """What decides which earlier runs this one is compared with."""
        return Viewpoint(
            branch=self.head.branch,
            default_branch=self.head.default_branch,
            is_full=run_kind(suite, options) == "full",
            dirty=self.dirty(STATUS_WAIT_S) is not False,
            builds_only=options.stages == "build",
        )


def run_kind(suite: Suite, options: PlanOptions) -> RunKind:
    """A shard is of the same kind as the run that it is a part of."""
    fields = type(options).model_fields
    given = {name for name, value in options if value != fields[name].default}
    if getattr(options, "is_bisect", False):
        return "bisect"
    if given & {"repeat", "until_fail"}:
        return "repeat"
    selects = any(SELECTION in fields[name].metadata for name in given - {"shard"})
    return "partial" if selects or "rerun_failed" in given or suite.command_end else "full"


def branch_of_ref(folder: Path, ref: str) -> str | None:
    """The branch that a run of `ref` belongs to. `folder` is in the clone that fetches it."""
    if ref == "HEAD":
        return _head(folder).branch
    if len(ref) >= 7 and set(ref) <= set("0123456789abcdef"):
        return None
    if there := split_remote(folder, ref):
        return _head(folder).default_branch if there[1] == "HEAD" else there[1]
    return _short(ref)


def _head(folder: Path) -> Head:
    if not any(os.path.lexists(top / ".git") for top in (folder, *folder.parents)):
        return Head()
    try:
        rc, output, errors = try_git(folder, "rev-parse", "HEAD", "--symbolic-full-name", "HEAD")
        if rc:
            has_no_commit = try_git(folder, "rev-parse", "--quiet", "--verify", "HEAD").rc == 1
            return Head(problem=None if has_no_commit else f"git says: {errors}")
        fields = "--format=%(refname) %(objectname) %(symref)"
        listed = as_text(try_git(folder, "for-each-ref", fields, *_DEFAULT_REFS).output)
    except MachineError as error:
        return Head(problem=str(error))
    commit, _, ref = as_text(output).partition("\n")
    refs = {words[0]: words for line in listed.splitlines() if (words := line.split(" "))}
    tips = [(_short(refs[r][2] or r), refs[r][1]) for r in _DEFAULT_REFS if r in refs]
    default = os.environ.get("CI_DEFAULT_BRANCH") or (tips[0][0] if tips else None)
    if ref.startswith("refs/heads/"):
        return Head(commit, None, ref.removeprefix("refs/heads/"), default)
    at_tip = default if (default, commit) in tips else None
    return Head(commit, None, _ci_branch(os.environ, default) or at_tip, default)


def _ci_branch(environ: Mapping[str, str], default: str | None) -> str | None:
    if source := next(filter(None, map(environ.get, _PULL_REQUEST_BRANCH)), None):
        # A pull request from a fork's "main" must not pass for the team's.
        name = _short(source)
        return f"pull/{name}" if name in (default, *USUAL_DEFAULT_BRANCHES) else name
    return next(map(_short, filter(None, map(environ.get, _PUSHED_BRANCH))), None)


def _short(ref: str) -> str:
    for prefix in ("refs/heads/", "refs/remotes/origin/", "origin/"):
        if ref.startswith(prefix):
            return ref.removeprefix(prefix)
    return ref.removeprefix("refs/")
