"""A repository that stands for a team's remote, and a clone of it."""

import json
import subprocess


def git(folder, *args):
    identity = ["-c", "user.name=npuflow", "-c", "user.email=npuflow@localhost"]
    done = subprocess.run(
        ["git", "-C", folder, *identity, *map(str, args)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def commit_suite(repository, cases, **keys):
    """Commit a suite with no name at the top of the repository, and return the commit."""
    if not repository.exists():
        git(repository.parent, "init", "-q", "-b", "main", repository)
    (repository / "npuflow.yaml").write_text(json.dumps({"device": "host", **keys, "cases": cases}))
    git(repository, "add", ".")
    git(repository, "commit", "-q", "--allow-empty", "-m", "Change the suite")
    return git(repository, "rev-parse", "HEAD")


def clone_of(repository, clone):
    git(repository.parent, "clone", "-q", repository, clone)
    return clone
