"""Ask git which files differ between the working tree and its merge base with a revision."""

from pathlib import Path

from npuflow.runner.git.commands import commit_named, git, try_git
from npuflow.suites.errors import InputError, MachineError


def changed_files(folder: Path, revision: str) -> list[Path]:
    """Absolute paths. They include deleted and untracked files, and both names of a rename."""
    try:
        root = Path(git(folder, "rev-parse", "--show-toplevel"))
        whole = ("--no-renames", "--no-ext-diff", "--ignore-submodules=none")
        names = git(root, "diff", "--name-only", "-z", *whole, _merge_base(root, revision), "--")
        names += git(root, "ls-files", "--others", "--exclude-standard", "-z")
    except (InputError, MachineError) as error:
        raise InputError(f"--changed-since {revision}: {error}") from None
    return [root / name for name in sorted(set(names.split("\0")) - {""})]


def _merge_base(root: Path, revision: str) -> str:
    deepen = ""
    if git(root, "rev-parse", "--is-shallow-repository") == "true":
        deepen = " This clone is shallow. Fetch the base and its history: git fetch --unshallow."
    if not (other := commit_named(root, revision)):
        raise InputError(f"git knows no such commit.{deepen or ' Fetch it, or check its name.'}")
    if not (base := try_git(root, "merge-base", other, "HEAD").output):
        raise InputError(f"it shares no history with HEAD.{deepen}")
    return base
