"""The one place that starts git."""

import os
import signal
import subprocess
from pathlib import Path
from typing import NamedTuple

from npuflow.processes.commands import without_prefect
from npuflow.processes.signals import send_signal
from npuflow.suites.errors import MachineError
from npuflow.suites.text import one_line

_TIMEOUT_S = 1800.0
# These would turn git to another repository than the suite's, as they do inside a hook.
_REDIRECTING = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
# Without the second, `git status` would write to the user's index.
_SETTINGS = {"GIT_TERMINAL_PROMPT": "0", "GIT_OPTIONAL_LOCKS": "0"}


class GitResult(NamedTuple):
    rc: int
    output: str
    """Without its last newline. Bytes that are not text are escaped as in a file name."""
    errors: str
    """On one line, for a message."""


def git(folder: Path, *arguments: str) -> str:
    """The output of a command that must succeed."""
    done = try_git(folder, *arguments)
    if done.rc:
        raise MachineError(f"git {arguments[0]} failed in {folder}: {done.errors}")
    return done.output


def try_git(folder: Path, *arguments: str) -> GitResult:
    """Raises MachineError only if git cannot be started, or does not end."""
    environ = {k: v for k, v in without_prefect(os.environ).items() if k not in _REDIRECTING}
    try:
        process = subprocess.Popen(
            ["git", "-C", folder, *arguments],
            env=environ | _SETTINGS,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    except OSError as error:
        raise MachineError(f"git cannot be started: {error.strerror}. Install it.") from None
    with process:
        try:
            output, errors = map(os.fsdecode, process.communicate(timeout=_TIMEOUT_S))
        except subprocess.TimeoutExpired:
            raise MachineError(f"git {arguments[0]} in {folder} took {_TIMEOUT_S:g} s.") from None
        finally:
            send_signal(process, signal.SIGTERM, group=True)  # git then removes its lock files
    said = one_line(" ".join(as_text(errors).split()), 600)
    return GitResult(process.returncode, output.removesuffix("\n"), said)


def commit_named(folder: Path, revision: str) -> str | None:
    """The full hash. None also for what git would read as an option or a range."""
    if revision.startswith(("-", "^")) or "\0" in revision:
        return None
    found = try_git(folder, "rev-parse", "--quiet", "--verify", f"{revision}^{{commit}}")
    return None if found.rc else found.output


def split_remote(folder: Path, ref: str) -> tuple[str, str] | None:
    """For a ref such as origin/main, the remote and the name there."""
    name = ref.removeprefix("refs/remotes/")
    for remote in sorted(try_git(folder, "remote").output.splitlines(), key=len, reverse=True):
        if name.startswith(f"{remote}/"):
            return remote, name.removeprefix(f"{remote}/")
    return None


def as_text(output: str) -> str:
    """For a name that is stored or shown, and not given back to git."""
    return os.fsencode(output).decode(errors="backslashreplace")
