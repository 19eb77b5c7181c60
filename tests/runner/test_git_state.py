import os
from pathlib import Path

import pytest
from commands import npuflow
from git_repos import clone_of, commit_suite, git

from npuflow.records.journal import read_record
from npuflow.runner.git.state import GitState, Head, branch_of_ref, run_kind
from npuflow.runner.options import RunOptions
from npuflow.suites.suite import Suite

CASES = [{"name": "a", "run": "true"}, {"name": "b", "run": "true"}]


@pytest.fixture
def repository(tmp_path, monkeypatch):
    for name in [name for name in os.environ if "BRANCH" in name]:
        monkeypatch.delenv(name)
    commit_suite(tmp_path / "team", CASES)
    return tmp_path / "team"


def is_dirty(folder):
    state = GitState(folder)
    state.look_for_edits(pytest.fail)
    return state.dirty(wait_s=60)


def test_a_folder_with_no_commit_has_no_problem_either(tmp_path):
    assert GitState(tmp_path).head == Head()
    git(tmp_path, "init", "-q")
    assert GitState(tmp_path).head == Head()


def test_a_clone_takes_its_default_branch_from_its_origin(repository):
    git(repository, "checkout", "-qb", "stable")
    clone = clone_of(repository, repository.with_name("clone"))
    git(clone, "checkout", "-qb", "fix/softmax")
    commit = git(clone, "rev-parse", "HEAD")
    assert GitState(clone).head == Head(commit, None, "fix/softmax", "stable")
    assert GitState(clone, "named").head.branch == "named"
    refs = ("origin/main", "origin/HEAD", "HEAD", "refs/heads/a/b", "refs/pull/7/head", commit)
    branches = ["main", "stable", "fix/softmax", "a/b", "pull/7/head", None]
    assert [branch_of_ref(clone, ref) for ref in refs] == branches


@pytest.mark.parametrize(
    ("variables", "branch"),
    [
        ({}, None),
        ({"GITHUB_REF": "refs/heads/release/2"}, "release/2"),
        ({"GITHUB_REF": "refs/pull/7/merge", "GITHUB_HEAD_REF": "fix"}, "fix"),
        ({"GITHUB_REF": "refs/pull/7/merge", "GITHUB_HEAD_REF": "main"}, "pull/main"),
        ({"CI_COMMIT_REF_NAME": "main"}, "main"),
        ({"GIT_BRANCH": "origin/fix"}, "fix"),
    ],
)
def test_a_detached_checkout_takes_its_branch_from_ci(repository, monkeypatch, variables, branch):
    git(repository, "checkout", "-q", "--detach")
    assert GitState(repository).head.branch == "main"  # it is still at main's tip
    commit_suite(repository, CASES)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert GitState(repository).head.branch == branch


def test_only_tracked_files_make_a_tree_dirty(repository):
    (repository / "result.txt").write_text("left by a case")
    assert is_dirty(repository) is False
    (repository / "npuflow.yaml").write_text("changed")
    assert is_dirty(repository) is True


@pytest.mark.slow
def test_the_first_case_does_not_wait_for_a_slow_git_status(repository, tmp_path):
    """Here `git status` ends only once the case has run."""
    hook, ran = tmp_path / "monitor", tmp_path / "ran"
    commit_suite(repository, [{"name": "a", "run": f"touch {ran}"}])
    hook.write_text(f"#!/bin/sh\nuntil test -e {ran}; do sleep 0.02; done; exit 1\n")
    hook.chmod(0o755)
    git(repository, "config", "core.fsmonitor", hook)
    with (repository / "npuflow.yaml").open("a") as file:
        file.write("\n")
    assert npuflow("run", repository, "--no-prefect", "--results", tmp_path / "out").returncode == 0
    assert read_record(tmp_path / "out").start.dirty


@pytest.mark.parametrize(
    ("options", "tool_arguments", "kind"),
    [
        ({"jobs": 4, "filter": []}, (), "full"),
        ({"shard": "1/2"}, (), "full"),
        ({"tag": "slow"}, (), "partial"),
        ({"stages": "build"}, (), "partial"),
        ({"rerun_failed": True}, (), "partial"),
        ({}, ("--", "-k", "add"), "partial"),
        ({"repeat": 2, "filter": ["a"]}, (), "repeat"),
    ],
)
def test_a_run_that_chooses_cases_is_partial(options, tool_arguments, kind):
    suite = Suite("", Path(), Path(), (), command_end=tool_arguments)
    assert run_kind(suite, RunOptions(**options)) == kind


@pytest.mark.slow
def test_shards_whose_commit_git_would_not_tell_are_not_merged(repository, tmp_path):
    refused = os.environ | {"GIT_TEST_ASSUME_DIFFERENT_OWNER": "1", "GIT_CONFIG_NOSYSTEM": "1"}
    refused["GIT_CONFIG_GLOBAL"] = os.devnull
    for number in (1, 2):
        shard = ("--shard", f"{number}/2", "--results", tmp_path / str(number))
        done = npuflow("run", repository, "--no-prefect", *shard, env=refused)
        assert done.returncode == 0 and "The commit is unknown, since git says" in done.stderr
        commit_suite(repository, CASES)
    merge = npuflow("merge", tmp_path / "1", tmp_path / "2", "--results", tmp_path / "all")
    assert merge.returncode == 2 and "safe.directory" in merge.stderr
