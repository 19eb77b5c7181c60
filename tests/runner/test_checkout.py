import shutil

import pytest
from git_repos import clone_of, commit_suite, git

from npuflow.history.suite_identity import suite_key
from npuflow.records.journal import JOURNAL_NAME
from npuflow.runner.git.checkout import check_out
from npuflow.runner.results.note import FolderNote
from npuflow.runner.results.retention import kept_results
from npuflow.sources.registry import load_suite
from npuflow.suites.errors import InputError, MachineError

CASES = [{"name": "a", "run": "true"}]


@pytest.fixture
def remote(tmp_path):
    commit_suite(tmp_path / "remote", CASES)
    return tmp_path / "remote"


@pytest.fixture
def clone(remote, tmp_path):
    return clone_of(remote, tmp_path / "ops")


@pytest.fixture
def commit_at(clone, tmp_path_factory):
    def commit_at(ref):
        tree = check_out(clone, ref, tmp_path_factory.mktemp("results"), print)
        return git(tree, "rev-parse", "HEAD")

    return commit_at


@pytest.mark.slow
def test_every_kind_of_ref_is_fetched_and_the_clone_stays_as_it_was(remote, clone, commit_at):
    old, before = git(clone, "rev-parse", "HEAD"), git(clone, "branch", "-av")
    new = commit_suite(remote, CASES)
    git(remote, "tag", "-a", "-m", "One", "v1")
    git(remote, "update-ref", "refs/pull/7/head", new)
    git(clone, "update-ref", "refs/tags/unpushed", old)
    for ref in (new, "origin/main", "main", "refs/remotes/origin/main", "v1", "pull/7/head"):
        assert commit_at(ref) == new, ref
    for ref in ("HEAD", "unpushed", old[:8]):
        assert commit_at(ref) == old, ref
    assert git(clone, "branch", "-av") == before
    assert not git(clone, "status", "--porcelain")
    newer = commit_suite(remote, CASES)
    assert commit_at(newer[:9]) == newer


def test_a_suite_keeps_its_name_and_its_history_in_a_worktree(clone, tmp_path):
    ours = load_suite(clone)
    theirs = load_suite(check_out(ours.path, "origin/main", tmp_path / "results", print))
    assert theirs.path.is_relative_to(tmp_path / "results")
    assert theirs.name == "ops"
    assert suite_key(theirs.name, theirs.path) == suite_key(ours.name, ours.path)


def test_a_failed_fetch_never_falls_back_on_a_stale_branch(remote, clone, commit_at):
    remote.rename(remote.with_name("gone"))
    for ref in ("origin/main", "main"):
        with pytest.raises(MachineError, match=r"git .* failed"):
            commit_at(ref)


@pytest.mark.parametrize(
    "ref", ["--version", "-b", "main:refs/heads/x", "refs/heads/*", "a b", "main~1", "a\0", "mian"]
)
def test_what_is_no_ref_is_refused(clone, commit_at, ref):
    before = git(clone, "for-each-ref")
    with pytest.raises(InputError, match=r"is not a git ref|is no branch"):
        commit_at(ref)
    assert git(clone, "for-each-ref") == before


def test_a_ref_needs_a_checkout_that_holds_the_suite(clone, tmp_path):
    with pytest.raises(InputError, match="needs a git checkout"):
        check_out(tmp_path, "main", tmp_path / "results", print)
    with pytest.raises(InputError, match="main has no new/npuflow"):
        check_out(clone / "new" / "npuflow.yaml", "main", tmp_path / "results", print)


def test_old_results_go_with_their_worktrees_unless_a_run_is_using_them(clone, tmp_path):
    root = tmp_path / "results"
    (root / "notes").mkdir(parents=True)

    def run(began=True):
        with kept_results(root, keep=2) as folder:
            check_out(clone, "main", folder, print)
            if began:
                (folder / JOURNAL_NAME).touch()
        return folder

    with kept_results(root, keep=2) as oldest:
        (oldest / JOURNAL_NAME).touch()
        folders = [run() for _ in range(4)]
        run(began=False)
        assert set(root.iterdir()) == {root / "notes", oldest, *folders[-2:]}
    assert len(git(clone, "worktree", "list").splitlines()) == 3


def test_no_run_with_a_small_keep_and_no_dry_run_pushes_out_another(tmp_path):
    def run(keep, dry_run=False):
        with kept_results(tmp_path, keep) as folder:
            (folder / JOURNAL_NAME).touch()
            FolderNote(dry_run=dry_run, keep=keep).save(folder)
        return folder

    first = run(keep=3)
    small = run(keep=1)
    dry = [run(keep=3, dry_run=True) for _ in range(5)]
    assert first.exists() and small.exists() and len(list(tmp_path.iterdir())) == 2 + 3
    (small / "notes.txt").touch()
    last = run(keep=3)
    assert first.exists() and last.exists() and dry[-1].exists()
    assert [path.name for path in small.iterdir()] == ["notes.txt"]


def test_a_dated_folder_that_no_run_made_is_neither_removed_nor_counted(tmp_path):
    theirs = [tmp_path / "2020-01-01_00-00-00/notes.txt", tmp_path / "2020-01-02_00-00-00/logs/a"]
    theirs.append(tmp_path / "2020-01-03_00-00-00/checkout/notes.txt")
    for path in theirs:
        path.parent.mkdir(parents=True)
        path.touch()
    with kept_results(tmp_path, keep=1) as folder:
        (folder / JOURNAL_NAME).touch()
    assert all(path.exists() for path in (*theirs, folder))


def test_a_git_older_than_2_29_can_fetch(tmp_path, monkeypatch):
    commit = commit_suite(tmp_path / "remote", [{"name": "a", "run": "true"}])
    clone = clone_of(tmp_path / "remote", tmp_path / "clone")
    old = tmp_path / "bin" / "git"
    old.parent.mkdir()
    old.write_text(
        f"""#!/bin/sh
        case "$*" in
        *--no-write-fetch-head*) echo "error: unknown option" >&2; exit 129 ;;
        *" version") echo git version 2.25.1 ;;
        *) exec {shutil.which("git")} "$@" ;;
        esac"""
    )
    old.chmod(0o755)
    monkeypatch.setenv("PATH", str(old.parent), prepend=":")
    tree = check_out(clone, "origin/main", tmp_path / "results", print)
    assert git(tree, "rev-parse", "HEAD") == commit
