"""Ask git which files differ between the working tree and its merge base with a revision."""

import os
import subprocess
from pathlib import Path

from npuflow.suites.errors import InputError


def changed_files(folder: Path, revision: str) -> list[Path]:
    """Absolute paths. They include deleted and untracked files, and both names of a rename."""

    def git(*arguments: str, cwd: Path = folder, fix: str = "") -> str:
        try:
            done = subprocess.run(["git", *arguments], cwd=cwd, capture_output=True)
        except OSError as error:
            raise InputError(f"--changed-since needs git: {error.strerror}.") from None
        if done.returncode:
            said = os.fsdecode(done.stderr).strip().partition("\n")[0]
            raise InputError(f"--changed-since {revision}: {fix or said}")
        return os.fsdecode(done.stdout).removesuffix("\n")

    root = Path(git("rev-parse", "--show-toplevel"))
    deepen = ""
    if git("rev-parse", "--is-shallow-repository") == "true":
        deepen = " This clone is shallow. Fetch the base and its history: git fetch --unshallow."
    unknown = f"git knows no such commit.{deepen or ' Fetch it, or check its name.'}"
    if revision.startswith("-"):
        raise InputError(f"--changed-since {revision}: {unknown}")
    other = git("rev-parse", "--verify", f"{revision}^{{commit}}", fix=unknown)
    base = git("merge-base", other, "HEAD", fix=f"it shares no history with HEAD.{deepen}")
    whole = ("--no-renames", "--no-ext-diff", "--ignore-submodules=none")
    names = git("diff", "--name-only", "-z", *whole, base, "--", cwd=root)
    names += git("ls-files", "--others", "--exclude-standard", "-z", cwd=root)
    return [root / name for name in sorted(set(names.split("\0")) - {""})]
