"""Each test is a case, with pytest's own verdict."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[3] / "examples" / "pytest"

FILES = {
    "conftest.py": """
        import pytest
        from notes import note

        @pytest.fixture(scope="session", autouse=True)
        def model():
            note("model")
    """,
    "test_kinds.py": """
        import os, sys, unittest, warnings
        import pytest

        @pytest.fixture
        def bad_setup():
            raise OSError("no set-up")

        @pytest.fixture
        def bad_teardown():
            yield
            raise OSError("no teardown")

        def test_passes(): pass
        def test_prints(): print("hello from the test")
        def test_warns(): warnings.warn("old kernel")
        @pytest.mark.xfail(reason="known")
        def test_xpasses(): pass
        @pytest.mark.xfail(reason="known")
        def test_xfails(): assert False
        @pytest.mark.skipif(True, reason="no bf16")
        def test_skips(): pass
        def test_skips_a_subtest(subtests):
            with subtests.test():
                pytest.skip()
        def test_sees_its_variables():
            assert os.environ["NPUFLOW_CASE"] == "test_kinds.py::test_sees_its_variables"
            assert sys.path[0] == os.getcwd()
            assert not [entry for entry in sys.path if entry.endswith("worker")]
            with open(os.environ["NPUFLOW_WORK_DIR"] + "/dump", "w"), \\
                    open(os.environ["NPUFLOW_METRICS"], "w") as metrics:
                metrics.write('{"latency_us": 7}')
        @pytest.mark.parametrize("text", ["a b", "$(x)'"])
        def test_odd_ids(text): assert text == "a b", "wrong text"
        @pytest.mark.xfail(strict=True)
        def test_xpasses_strictly(): pass
        def test_setup_error(bad_setup): pass
        def test_teardown_error(bad_teardown): pass
        class Old(unittest.TestCase):
            def test_fails_a_subtest(self):
                for n in range(2):
                    with self.subTest(n=n):
                        self.assertTrue(n)
    """,
    "test_order.py": """
        import pytest
        from notes import note

        @pytest.fixture(scope="module", autouse=True)
        def server():
            note("server")
            yield
            raise OSError("the server would not stop")

        @pytest.mark.parametrize("n", range(20))
        def test_step(n): note("step", n=n)
    """,
    "test_absent.py": "import pytest\npytest.importorskip('no_such_framework')",
    "test_broken.py": "import no_such_module",
    "test_deadly.py": "import os\nprint('loading the driver', flush=True)\nos.abort()",
}


@pytest.fixture(scope="module")
def suite(project):
    return project(FILES)


@pytest.fixture(scope="module")
def run(suite):
    return suite.pytest(cards="0,1")


def test_the_verdicts_are_pytests_own(run):
    assert run.rc == 1
    assert run.failed == {
        *("test_odd_ids[$(x)']", "test_xpasses_strictly", "Old::test_fails_a_subtest"),
        *("test_setup_error", "test_teardown_error", "test_step[19]"),
        *("test_broken.py", "test_deadly.py"),
    }
    skipped = {name for name, status in run.statuses.items() if status == "SKIP"}
    assert skipped == {"test_xfails", "test_skips", "test_absent.py"}
    assert len(run.results) == 14 + 20 + 3


def test_a_result_gives_pytests_reason(run):
    reasons = {name: result["reason"] for name, result in run.results.items()}
    assert reasons["test_skips"] == "no bf16"
    assert reasons["test_xfails"] == "expected failure: known"
    assert reasons["test_odd_ids[$(x)']"] == "AssertionError: wrong text"
    assert reasons["test_step[19]"] == "error in teardown: OSError: the server would not stop"
    assert "No module named 'no_such_module'" in reasons["test_broken.py"]
    assert "SIGABRT" in reasons["test_deadly.py"]
    assert "loading the driver" in run.log("test_deadly.py")


def test_a_file_runs_in_its_order_in_one_worker_that_keeps_its_fixtures(run):
    steps = run.notes("step")
    assert [step["n"] for step in steps] == list(range(20))
    worker = steps[0]["pid"]
    assert {step["pid"] for step in steps} == {worker}
    for fixture in ("server", "model"):
        assert [note["pid"] for note in run.notes(fixture)].count(worker) == 1


def test_only_a_test_with_output_or_files_leaves_any(run):
    assert "hello from the test" in run.log("test_prints")
    assert "old kernel" in run.log("test_warns")
    out = run.folder / "out"
    assert not list(out.glob("logs/*test_passes*"))
    assert all(log.stat().st_size for log in out.glob("logs/*"))
    assert [path.name for path in out.glob("work/*/*")] == ["dump"]
    assert len(list(out.glob("work/*"))) == 1


def test_a_test_can_report_metrics(run):
    assert run.results["test_sees_its_variables"]["metrics"] == {"latency_us": 7}


def test_the_command_of_a_case_runs_that_test_alone(run, suite):
    command = run.results["test_odd_ids[$(x)']"]["steps"][0]["command"]
    alone = subprocess.run(command, shell=True, cwd=run.folder, env=suite.env, capture_output=True)
    assert re.search(rb"= 1 failed in", alone.stdout)


def test_the_printed_command_repeats_a_failure_from_any_folder(project, tmp_path):
    suite = project(
        {"test_a.py": "def test_ok(): pass\ndef test_bad(): 1 / 0\ndef test_no(): 1 / 0"}
    )
    run = suite.pytest("--", "test_a.py", "-k", "not no", "-m", "")
    command = re.search(r"npuflow pytest .*--exact-filter.*", run.output)[0]
    again = subprocess.run(command, shell=True, cwd=tmp_path, env=suite.env, capture_output=True)
    assert again.returncode == 1
    assert b"0 passed, 1 failed" in again.stdout


def test_a_broken_file_is_in_every_selection_and_its_tests_are_rerun_once_it_is_fixed(project):
    good = "import pytest\n@pytest.mark.fast\ndef test_{}(): pass"
    suite = project({"test_a.py": good.format("a"), "test_b.py": "def ("})
    assert suite.pytest("--tag", "fast").statuses == {"test_a": "PASS", "test_b.py": "FAIL"}
    suite.write({"test_b.py": good.format("b")})
    assert suite.pytest("--rerun-failed").statuses == {"test_b": "PASS"}


def test_a_named_or_failed_test_does_not_vanish_when_its_file_breaks(project):
    suite = project({f"test_{name}.py": f"def test_{name}(): assert False" for name in "ab"})
    suite.pytest()
    suite.write({"test_a.py": "def test_a(): pass", "test_b.py": "def ("})
    names = [f"--exact-filter=test_{name}.py::test_{name}" for name in "ab"]
    assert suite.pytest("--rerun-failed", *names).failed == {"test_b.py"}


def test_odd_ids_and_messages_and_plugins_change_no_verdict(project):
    conftest = """
        from _pytest.runner import pytest_runtest_protocol as run

        def pytest_collection_modifyitems(items):
            items[1] = items[1].from_parent(items[1].parent, name="test_twin", callobj=items[1].obj)

        def pytest_runtest_protocol(item):
            if item.name == "test_runs_twice":
                run(item, item)
    """
    tests = r"""
        import socket, pytest

        def test_twin(): assert False
        def test_other_twin(): pass
        @pytest.mark.parametrize("text", ["a\nb", "\0", "核"])
        def test_id(text): pass
        def test_message(): raise OSError("\udc80")
        def test_blocks_the_network(): socket.socket.sendall = None
    """
    twice = "runs = []\ndef test_runs_twice():\n    runs.append(1)\n    assert len(runs) > 1"
    ini = "[pytest]\ndisable_test_id_escaping_and_forfeit_all_rights_to_community_support = true"
    files = {"conftest.py": conftest, "test_a.py": tests, "pytest.ini": ini}
    run = project(files | {"test_b.py": twice, "test_c\udcff.py": "def test_file(): pass"})
    run = run.pytest(cards="0,1")
    passed = ("test_twin (2)", r"test_id[a\nb]", r"test_id[\x00]", "test_id[核]", "test_file")
    assert run.statuses == {
        **dict.fromkeys(("test_twin", "test_message", "test_runs_twice"), "FAIL"),
        **dict.fromkeys((*passed, "test_blocks_the_network"), "PASS"),
    }


def test_the_example_passes_and_lists_its_marks_as_tags(project):
    suite = project({})
    run = suite.pytest("--cwd", EXAMPLE, "--", "-p", "no:cacheprovider", cards="0,1")
    assert (run.rc, len(run.results)) == (0, 9)
    listed = suite.npuflow("list", EXAMPLE, "--device", "host", "--tag", "slow", "--json")
    name = "unit/tests/test_matmul.py::test_the_identity_changes_nothing[128]"
    assert [(case["name"], case["tags"]) for case in json.loads(listed.output)] == [
        (name, ["slow"])
    ]


@pytest.mark.parametrize(
    ("text", "words", "expected"),
    [
        ("def test_a(): pass", ["--", "-k", "other"], "pytest collected no tests"),
        ("def test_a(): pass", ["--", "--no-such-flag"], "unrecognized arguments: --no-such-flag"),
        ("def test_a(): pass", ["-m", "slow"], "Put the arguments of pytest itself after --."),
        ("def test_a(): pass", ["--", "-o", "addopts=--co"], "--collect-only runs no test"),
        ("def test_a(): pass", ["--python", "no-python"], "Name the Python of your tests"),
        ("def test_a(): pass", ["--python", "./bare"], "has no pytest. Install pytest 7"),
        (
            "import pytest\n@pytest.mark.npuflow(card=2)\ndef test_a(): pass",
            [],
            "test_a.py::test_a: in @pytest.mark.npuflow, card is not one of its keywords. "
            'Did you mean "cards"?',
        ),
    ],
)
def test_bad_input_gets_a_message_and_exit_2(project, text, words, expected):
    suite = project({"test_a.py": text, "bare": f'#!/bin/sh\nexec {sys.executable} -S "$@"'})
    (suite.folder / "bare").chmod(0o755)
    run = suite.pytest(*words, cards="0")
    assert run.rc == 2
    assert expected in run.output
