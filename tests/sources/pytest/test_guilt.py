"""Only the guilty test fails."""

import psutil
import pytest

from npuflow.sources.pytest.rechecks import Rechecks

pytestmark = pytest.mark.slow

# As on a real card, a bad launch returns at once, and every later call fails.
TORCH = """
    class cuda:
        is_started = is_broken = False

        @staticmethod
        def is_initialized():
            return cuda.is_started

        @staticmethod
        def synchronize():
            assert cuda.is_started, "synchronize() started the device"
            if cuda.is_broken:
                raise RuntimeError("an illegal memory access was encountered")

    def launch(is_bad=False):
        cuda.is_started = True
        cuda.synchronize()
        cuda.is_broken = is_bad
"""


@pytest.fixture(scope="module")
def run(project):
    tests = """
        import ctypes, os, subprocess, sys, time, types
        import pytest, torch
        from notes import note

        state = []
        sys.modules["torch_npu"] = types.SimpleNamespace(npu=object())

        @pytest.fixture
        def chatty():
            print("said in set-up")

        def test_without_a_device(): pass
        def test_crashes(chatty):
            print("said before the crash")
            ctypes.string_at(0)
        def test_after_the_crash(): pass
        @pytest.mark.npuflow(timeout=1)
        def test_hangs():
            note("child", child=subprocess.Popen(["sleep", "600"]).pid)
            print("said before the hang")
            time.sleep(600)
        def test_exits(): os._exit(0)
        def test_ends_the_session(): pytest.exit("enough", returncode=0)
        def test_launches_badly(): torch.launch(is_bad=True)
        def test_launches_well(): torch.launch()

        def test_poisons():
            state.append("poison")
            assert False
        def test_victim(): assert not state
        def test_after_the_victim(): assert not state

        def test_prepares(): state.append("ready")
        def test_fails_once(): assert 1 == 2
        def test_fails_again(): assert "a" == "b"
        def test_relies_on_the_earlier_one(): assert state == ["ready"]
    """
    return project({"torch.py": TORCH, "test_a.py": tests}).pytest()


def test_only_the_guilty_tests_fail(run):
    assert run.failed == {
        *("test_crashes", "test_hangs", "test_exits", "test_ends_the_session"),
        *("test_launches_badly", "test_poisons", "test_fails_once", "test_fails_again"),
    }
    assert list(run.statuses.values()).count("PASS") == 7


def test_a_crash_keeps_its_output_and_gets_a_stack_dump(run):
    assert "SIGSEGV" in run.results["test_crashes"]["reason"]
    for text in ("said in set-up", "said before the crash", "in test_crashes"):
        assert text in run.log("test_crashes")
    assert "pluggy" not in run.log("test_crashes")


def test_a_hang_keeps_its_output_and_gets_a_stack_dump_and_leaves_no_process(run):
    assert run.results["test_hangs"]["outcome"] == "timed_out"
    assert "said before the hang" in run.log("test_hangs")
    assert "in test_hangs" in run.log("test_hangs")
    assert not any(psutil.pid_exists(note["child"]) for note in run.notes("child"))


def test_a_late_device_error_lands_on_its_cause(run):
    assert "illegal memory access" in run.results["test_launches_badly"]["reason"]
    assert run.results["test_launches_well"]["reason"] == ""


def test_a_victim_names_the_failure_before_it(run):
    assert run.results["test_victim"]["outcome"] == "passed"
    assert "test_a.py::test_poisons" in run.results["test_victim"]["reason"]
    assert run.results["test_after_the_victim"]["reason"] == ""


def test_a_hundred_assertions_cost_few_imports_and_hide_no_victim(project):
    tests = """
        import pytest, notes

        state = []

        @pytest.mark.parametrize("n", range(100))
        def test_wrong(n): assert n == -1
        def test_poisons():
            state.append(1)
            assert 100 == -1
        def test_victim(): assert not state
    """
    run = project({"test_a.py": tests}).pytest()
    assert len(run.failed) == 101
    assert run.statuses["test_victim"] == "PASS"
    assert len(run.notes("import")) <= 10


def test_rechecks_stay_few_when_every_failure_is_another():
    for is_assertion, most in ((True, 20), (False, 45)):
        rechecks = Rechecks()
        due = [rechecks.is_due(f"bad {'x' * n}", n, is_assertion) for n in range(2000)]
        assert all(due[:8])
        assert sum(due) <= most


def test_many_failures_of_one_kind_leave_rechecks_for_a_new_kind():
    for function_of in (lambda n: "test_wrong", lambda n: f"test_{n}"):
        rechecks = Rechecks()
        assert sum(rechecks.is_due(f"{n} == 0", function_of(n), True) for n in range(5000)) < 20
        assert rechecks.is_due("the output is empty", "test_victim", True)


def test_a_row_of_guilty_tests_does_not_hide_a_victim_with_the_same_error():
    rechecks, error = Rechecks(), "RuntimeError: device lost"
    assert not all(rechecks.is_due(error, "test_guilty", False) for _ in range(20))
    assert rechecks.is_due(error, "test_victim", False)
    rechecks.found_victim(error)
    assert all(rechecks.is_due(error, "test_victim", False) for _ in range(100))


def test_a_session_fixture_that_fails_in_another_worker_fails_one_test_for_good(project):
    first = """
        import pathlib, pytest

        @pytest.fixture(scope="session")
        def cluster():
            yield
            raise OSError("the cluster would not stop")

        def test_first(cluster): pathlib.Path("begun").touch()
    """
    second = """
        import os, time

        def test_waits():
            while not os.path.exists("begun"):
                time.sleep(0.01)
        def test_last(): pass
    """
    run = project({"test_a.py": first, "test_b.py": second}).pytest("--retries", "1", cards="0,1")
    (name,) = run.failed
    assert run.rc == 1
    assert "the cluster would not stop" in run.results[name]["reason"]


LEAKY = """
    import pytest

    @pytest.fixture(scope="module")
    def memory():
        yield
        raise MemoryError("a buffer leaked")

    def test_leaks(memory): pass
    @pytest.mark.xfail
    def test_expected(): {}
    def test_last(): pass
"""


def test_a_retry_does_not_hide_the_teardown_error_of_a_shared_fixture(project):
    run = project({"test_a.py": LEAKY.format("assert False")}).pytest("--retries", "1")
    assert (run.rc, run.failed) == (1, {"test_last"})


def test_a_fresh_process_does_not_hide_the_only_error_of_a_run(project):
    run = project({"test_a.py": LEAKY.format("raise OSError")}).pytest()
    assert (run.rc, run.failed) == (1, set())
    assert "the teardown of a pytest fixture failed: MemoryError: a buffer leaked" in run.output


def test_a_plugin_that_fails_the_session_makes_the_run_red(project):
    conftest = (
        "def pytest_sessionfinish(session):\n    print('leak found')\n    session.exitstatus = 1"
    )
    suite = project({"conftest.py": conftest, "test_a.py": "def test_a(): pass"})
    run = suite.pytest()
    assert (run.rc, run.statuses) == (1, {"test_a": "PASS"})
    assert "pytest failed after its tests, with exit 1" in run.output
    assert "leak found" in (run.folder / "out/logs/pytest~sessions.log").read_text()
    assert suite.pytest("--resume").rc != 0


def test_a_failure_that_a_plugin_counts_during_collection_makes_the_run_red(project):
    conftest = "def pytest_collection_finish(session): session.testsfailed += 1"
    run = project({"conftest.py": conftest, "test_a.py": "def test_a(): pass"}).pytest()
    assert (run.rc, run.statuses) == (1, {"test_a": "PASS"})


def test_a_flaky_test_does_not_hide_a_failure_that_a_plugin_counts_after_the_tests(project):
    conftest = """
        import pytest

        @pytest.hookimpl(hookwrapper=True)
        def pytest_runtestloop(session):
            yield
            if session.testsfailed:
                session.testsfailed += 1
    """
    flaky = """
        from pathlib import Path

        def test_a():
            marker = Path(__file__).with_name("has_run")
            has_run = marker.exists()
            marker.touch()
            assert has_run
    """
    run = project({"conftest.py": conftest, "test_a.py": flaky}).pytest("--retries", "1")
    assert (run.rc, run.results["test_a"]["outcome"]) == (1, "flaky")
