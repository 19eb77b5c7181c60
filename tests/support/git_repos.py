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


def commit_all(repository, commits):
    """Make many commits at once, and return their hashes. Each is (branch, files, parents).

    `files` are the changed ones, with None to delete. `parents` are places in the list; without
    any, a commit follows the last one of its branch.
    """
    git(repository.parent, "init", "-q", "-b", "main", repository)
    stream = []
    for number, (branch, files, parents) in enumerate(commits):
        stream += [f"commit refs/heads/{branch}", f"mark :{number + 1}"]
        stream += [f"committer npuflow <npuflow@localhost> {1_700_000_000 + number} +0000"]
        stream += ["data <<END", f"Change {number}", "END"]
        stream += [f"{'merge' if n else 'from'} :{at + 1}" for n, at in enumerate(parents)]
        for name, text in files.items():
            changed = [f"M 644 inline {name}", "data <<END", text, "END"]
            stream += [f"D {name}"] if text is None else changed
    marks = repository / ".git" / "marks"
    command = ["git", "-C", repository, "fast-import", "--quiet", f"--export-marks={marks}"]
    subprocess.run(command, input="\n".join(stream) + "\n", text=True, check=True)
    git(repository, "reset", "-q", "--hard")
    hashes = dict(line.split() for line in marks.read_text().splitlines())
    return [hashes[f":{number + 1}"] for number in range(len(commits))]
