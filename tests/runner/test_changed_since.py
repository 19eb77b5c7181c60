import json
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from commands import npuflow, write_suite

from npuflow.runner.git.changed_files import changed_files
from npuflow.sources.registry import load_suite
from npuflow.suites.affected import affected
from npuflow.suites.case import Case, Definition, Step
from npuflow.suites.errors import InputError
from npuflow.suites.suite import Suite

CASES = [
    {"name": "tools", "build": "true", "paths": "tools"},
    {"name": "lib", "build": "true", "paths": ["../src/lib/**"]},
    {"name": "softmax", "run": "true", "needs": ["lib", "tools"], "paths": "../src/soft*.c"},
    {"name": "matmul", "run": "true", "paths": ["../**/matmul.c", "../docs/matmul.md"]},
]
FILES = ["src/lib/a/b.c", "src/softmax.c", "src/matmul.c", "docs/matmul.md", "docs/x.md"]


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True)


def commit(folder):
    git(folder, "add", "-A")
    git(folder, "commit", "-m", "change")


@pytest.fixture
def repo(tmp_path):
    root = tmp_path / "repo"
    write_suite(root / "tests", CASES, ignore_paths="../docs/**")
    for name in FILES:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    git(root, "init", "-b", "main")
    commit(root)
    git(root, "checkout", "-b", "topic")
    return root


def chosen(repo):
    return affected(load_suite(repo / "tests"), changed_files(repo / "tests", "main"))


@pytest.mark.parametrize(
    ("path", "names"),
    [
        ("src/softmax.c", {"softmax"}),
        ("src/lib/a/new file.c", {"lib", "softmax"}),
        ("tests/tools/deep/gen.py", {"tools", "softmax"}),
        ("docs/matmul.md", {"matmul"}),
        ("docs/x.md", set()),
        ("src/soft/max.c", {"tools", "lib", "softmax", "matmul"}),
    ],
)
def test_a_file_affects_the_cases_that_claim_it_and_their_dependants(repo, path, names):
    (repo / path).parent.mkdir(parents=True, exist_ok=True)
    (repo / path).write_text("changed")
    assert set(chosen(repo)) == names


def test_both_names_of_a_rename_count_and_later_commits_of_the_base_do_not(repo):
    git(repo, "checkout", "main")
    (repo / "unclaimed").touch()
    commit(repo)
    git(repo, "checkout", "topic")
    git(repo, "mv", "src/matmul.c", "src/softmax2.c")
    commit(repo)
    assert chosen(repo) == {
        "softmax": "../src/softmax2.c changed",
        "matmul": "../src/matmul.c changed",
    }


def test_a_changed_suite_file_selects_everything_even_if_it_is_ignored(repo):
    write_suite(repo / "tests", CASES, ignore_paths="**")
    assert chosen(repo) == {case["name"]: "npuflow.yaml changed" for case in CASES}


def test_a_case_with_no_paths_always_runs(tmp_path):
    write_suite(tmp_path, [*CASES, {"name": "smoke", "run": "true"}])
    assert list(affected(load_suite(tmp_path), [])) == ["smoke"]


def test_a_changed_fixture_affects_the_tests_that_require_it(repo):
    suite = load_suite(repo / "tests")
    tools, *_, matmul = suite.cases
    suite = replace(suite, cases=(tools, replace(matmul, companions=("tools",))))
    assert set(affected(suite, [repo / "tests/tools/gen.py"])) == {"tools", "matmul"}


def test_a_changed_submodule_affects_the_cases_that_claim_files_in_it(repo):
    assert set(affected(load_suite(repo / "tests"), [Path(repo / "src")])) >= {"lib", "softmax"}


def test_a_shallow_clone_without_the_base_is_an_error(repo, tmp_path):
    (repo / "src/softmax.c").unlink()
    commit(repo)
    git(tmp_path, "clone", "--depth", "1", f"file://{repo}", "shallow")
    with pytest.raises(InputError, match="shallow"):
        changed_files(tmp_path / "shallow", "origin/main")
    with pytest.raises(InputError, match="no such commit"):
        changed_files(repo, "--output=x")


@pytest.mark.slow
def test_a_run_says_why_it_chose_each_case_and_is_green_if_none_is_affected(repo):
    arguments = ("run", repo / "tests", "--no-prefect", "--results", repo / "out")
    nothing = npuflow(*arguments, "--changed-since", "main", "--repeat", "2")
    assert nothing.returncode == 0
    assert "No change since main affects a case" in (repo / "out" / "report.html").read_text()
    (repo / "src/softmax.c").unlink()
    done = npuflow(*arguments, "--changed-since", "main")
    results = json.loads((repo / "out" / "report.json").read_text())["results"]
    assert [result["example"] for result in results] == ["lib", "softmax", "tools"]
    assert "../src/softmax.c changed" in done.stdout
    assert "another selected case needs it" in done.stdout


@pytest.mark.slow
def test_a_changed_baseline_selects_every_case_even_if_it_is_ignored(repo):
    timed = {"name": "timed", "run": "true", "paths": "timed.c"}
    timed["metrics"] = {"t": {"better": "lower", "tolerance": "5%"}}
    write_suite(repo / "tests", [*CASES, timed], ignore_paths="*.json")
    commit(repo)
    (repo / "tests/npuflow-baseline.json").write_text('{"version": 1, "card_kinds": {}}')
    listed = json.loads(npuflow("list", repo / "tests", "--changed-since", "HEAD", "--json").stdout)
    reasons = {case["name"]: case["chosen_because"] for case in listed}
    assert len(reasons) == 5 and set(reasons.values()) == {"npuflow-baseline.json changed"}


@pytest.mark.parametrize(
    ("path", "names"),
    [
        ("unit/test_mul.py", {"claims", "test"}),
        ("unit/conftest.py", {"claims", "test"}),
        ("pytest.ini", {"claims", "test"}),
        ("unit/check.sh", {"claims", "script"}),
        ("unit/test_add.py", {"claims"}),
    ],
)
def test_a_case_runs_when_its_own_file_changes_whatever_its_paths_say(tmp_path, path, names):
    cases = (
        Case("claims", tmp_path, paths=("**",)),
        Case("test", tmp_path, paths=("mul.c",), definition=Definition("unit/test_mul.py")),
        Case("script", tmp_path, paths=("mul.c",), run=(Step("run", "cd unit; sh ./check.sh"),)),
    )
    assert affected(Suite("", tmp_path, tmp_path, cases), [tmp_path / path]).keys() == names
