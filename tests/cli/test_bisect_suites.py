"""Real bisects of a few commits: each kind of suite, an interruption, and the nightly's own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from commands import background, eventually
from git_repos import commit_all, git
from staged_runs import StagedRun, planned

from npuflow.cli.bisect import bisect
from npuflow.records.outcomes import Ending, Outcome
from npuflow.runner.bisect.new_failures import bisect_new_failures
from npuflow.runner.options import RunOptions
from npuflow.sources.presmoke.source import CASES
from npuflow.suites.errors import InputError

ON_HOST = RunOptions(device="host", cards="0")


def on_main(top, *changes):
    return commit_all(top, [("main", files, ()) for files in changes])


def suite_of(*cases, **keys):
    return {"npuflow.yaml": json.dumps({"device": "host", **keys, "cases": cases})}


def answer_of(capsys, *arguments, options=ON_HOST, **flags):
    bisect(*arguments, as_json=True, options=options, **flags)
    printed = capsys.readouterr()
    print(printed.err)
    return json.loads(printed.out)


@pytest.mark.slow
def test_a_build_is_blamed_in_a_suite_file_that_changes_and_once_lacked_the_case(tmp_path, capsys):
    top = tmp_path / "top"
    commits = on_main(
        top,
        suite_of({"name": "old", "run": "true"}),
        suite_of({"name": "library", "build": "test -e data/weights"}),
        suite_of({"name": "library", "build": "false"}),
    )
    (top / "data").mkdir()
    (top / "data" / "weights").touch()
    answer = answer_of(capsys, top, "library", good=commits[0], link=[top / "data"])
    assert answer["first_bad"] == commits[2]
    assert Path(answer["report"]).is_file() and (top / "data" / "weights").exists()


@pytest.mark.slow
def test_a_pytest_test_is_bisected_on_the_code_of_each_commit(tmp_path, capsys, monkeypatch):
    top = tmp_path / "top"
    test = "from ops import ANSWER\ndef test_add(): assert ANSWER == 42\ndef test_other(): assert 0"
    commits = on_main(
        top, {"test_ops.py": test, "src/ops.py": "ANSWER = 42"}, {"src/ops.py": "ANSWER = 41"}
    )
    monkeypatch.setenv("PYTHONPATH", str(top / "src"))
    answer = answer_of(capsys, top, "test_ops.py::test_add", good="HEAD~", python=sys.executable)
    assert answer["first_bad"] == commits[1] and "3 of 3 runs fail" in answer["reason"]


@pytest.mark.slow
def test_a_commit_that_only_renumbers_a_failing_test_is_not_blamed(tmp_path, capsys):
    top = tmp_path / "top"
    test = "import pytest\n@pytest.mark.parametrize('s', {})\ndef test_add(s): assert s != (3,)"
    on_main(top, {"test_a.py": test.format([(3,), (4,)])}, {"test_a.py": test.format([(4,), (3,)])})
    answer = answer_of(capsys, top, "test_a.py::test_add[s1]", good="HEAD~", python=sys.executable)
    assert answer["first_bad"] is None and "test_add[s0]" in answer["reason"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cmake"), reason="there is no cmake on PATH")
def test_a_cmake_tree_is_configured_at_each_commit_as_the_user_configured_it(tmp_path, capsys):
    top, build = tmp_path / "top", tmp_path / "build"
    lists = "cmake_minimum_required(VERSION 3.16)\nproject(ops NONE)\nenable_testing()\n"
    lists += "add_test(NAME add COMMAND grep -x ${WANTED} ${DATA})"
    commits = on_main(top, {"CMakeLists.txt": lists, "answer": "42"}, {"answer": "41"})
    settings = ["-DWANTED=42", f"-DDATA={top}/answer"]
    subprocess.run(["cmake", "-S", top, "-B", build, *settings], check=True, capture_output=True)
    assert answer_of(capsys, build, "add", good="HEAD~")["first_bad"] == commits[1]


@pytest.mark.slow
def test_a_presmoke_case_is_bisected(tmp_path, capsys, monkeypatch):
    top, script = tmp_path / "top", str(CASES / "ops/add/run.sh")
    (tmp_path / "set_env.sh").touch()
    monkeypatch.setenv("ASCEND_HOME_DIR", str(tmp_path))
    commits = on_main(
        top, {script: "true", "examples/ops/add/README": ""}, {script: 'test "$1" != verify'}
    )
    options = ON_HOST.model_copy(update={"arch": "dav-2201"})
    answer = answer_of(capsys, top, "ops/add", good="HEAD~", options=options)
    assert answer["first_bad"] == commits[1] and "verify" in answer["reason"]


@pytest.mark.slow
def test_a_killed_bisect_leaves_nothing_running_and_continues(tmp_path, capsys):
    top, builds, hung = tmp_path / "top", tmp_path / "builds", tmp_path / "hung"
    hang_once = f"test -e {hung} || {{ echo $$ > {hung}; exec sleep 300; }}"
    build = f"git rev-parse HEAD >> {builds}; test -e broken || {hang_once}"
    case = {"name": "add", "build": build, "run": "test ! -e broken"}
    commits = on_main(top, suite_of(case), {"broken": ""})
    with background("bisect", top, "add", "--good", "HEAD~", "--device", "host", "--cards", "0"):
        pid = eventually(lambda: hung.exists() and hung.read_text().strip())
    assert answer_of(capsys, top, "add", good="HEAD~")["first_bad"] == commits[1]
    assert not Path("/proc", pid).exists()
    assert builds.read_text().split() == [commits[1], commits[0], commits[0]]
    assert len(git(top, "worktree", "list").splitlines()) == 1


@pytest.fixture
def night(tmp_path):
    top = tmp_path / "top"
    case = {"name": "a|*b*", "run": "test ! -e broken"}
    commits = on_main(top, suite_of(case), {"broken": ""})
    cases = [
        planned("a|*b*", "r", last_status="PASS", last_good=commits[0]),
        planned("same commit", "r", last_status="PASS", last_good=commits[1]),
        planned("known", "r", last_status="FAIL", last_good=commits[0]),
    ]
    run = StagedRun(tmp_path, cases, commit=commits[1])
    for case in cases:
        run.stage(case.id, "run", 0, 1, Ending.FAILED, card="0").ended(case.id, 1, Outcome.FAILED)
    return top, commits, run.record()


@pytest.mark.slow
def test_the_night_s_new_failures_are_answered_in_markdown(night):
    top, commits, record = night
    _, _, blamed, flaky = bisect_new_failures(top, record, ON_HOST, 600, print).splitlines()
    assert blamed.startswith(rf"- **a\|\*b\***: The first bad commit is `{commits[1][:12]}`")
    assert "same commit" in flaky and "flaky" in flaky


def test_the_nightly_s_bisect_keeps_to_its_time_limit(night):
    top, _, record = night
    assert "2 more have no answer" in bisect_new_failures(top, record, ON_HOST, 0, pytest.fail)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "no commit at which"),
        ({"good": "--all"}, "is no commit"),
        ({"good": "nowhere"}, "is no commit"),
        ({"good": "HEAD", "bad": "HEAD~"}, "does not come after"),
        ({"good": "stranger"}, "share no history"),
        ({"good": "HEAD~", "link": [Path(os.devnull)]}, "inside"),
    ],
)
def test_bad_ends_are_refused_before_anything_is_built(tmp_path, flags, message):
    files = suite_of({"name": "add", "run": "true"})
    commit_all(tmp_path / "top", [("main", files, ()), ("main", {}, ()), ("stranger", {}, ())])
    with pytest.raises(InputError, match=message):
        bisect(tmp_path / "top", "add", **flags)
