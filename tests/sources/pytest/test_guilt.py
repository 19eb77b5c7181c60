"""Only the guilty test fails."""

import psutil
import pytest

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


@pytest.fixture(scope="module", params=["0", "0,1"], ids=["one session", "workers"])
def run(project, request):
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
        def test_launches_badly(): torch.launch(is_bad=True)
        def test_launches_well(): torch.launch()

        def use(name):
            if name in state:
                raise RuntimeError(f"the {name} is broken")

        def test_poisons():
            state.append("queue")
            use("queue")
        def test_victim(): use("queue")
        def test_after_the_victim(): use("queue")

        def test_prepares(): state.append("ready")
        def test_fails_once(): raise NotImplementedError
        def test_fails_again(): raise NotImplementedError
        def test_relies_on_the_earlier_one(): assert state == ["ready"]
    """
    return project({"torch.py": TORCH, "test_a.py": tests}).pytest(cards=request.param)


def test_only_the_guilty_tests_fail(run):
    assert run.failed == {
        *("test_crashes", "test_hangs", "test_exits"),
        *("test_launches_badly", "test_poisons", "test_fails_once", "test_fails_again"),
    }
    assert list(run.statuses.values()).count("PASS") == 7
    assert "6 failed, 8 passed, 1 error" in run.output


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


def test_three_hundred_plain_failures_cost_two_imports(project):
    bodies = ("assert {} % 7 == -1", "raise OSError('no' * ({} % 7))", "assert not 'a'")
    tests = (f"def test_{n}(): {bodies[n % 3].format(n)}\n" for n in range(300))
    run = project({"test_a.py": "import notes\n" + "".join(tests)}).pytest("--", "--tb=no")
    assert (len(run.failed), len(run.notes("import"))) == (300, 3)


def test_a_failure_after_an_expected_one_stands(project):
    tests = """
        import pytest

        cache = {}
        def kernel(dtype):
            if cache.setdefault("add", dtype) != "fp16":
                raise RuntimeError("CUDA error: misaligned address")

        @pytest.mark.xfail
        def test_fp8(): kernel("fp8")
        def test_fp16(): kernel("fp16")
    """
    assert project({"test_a.py": tests}).pytest().failed == {"test_fp16"}


def test_a_session_fixture_that_fails_in_another_worker_makes_the_run_red(project):
    first = """
        import os, pathlib, pytest

        @pytest.fixture(scope="session")
        def cluster():
            yield
            os.rmdir("the cluster would not stop")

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
    assert run.rc == 1
    assert "the cluster would not stop" in run.output


LEAKY = """
    import pytest

    @pytest.fixture(scope="module")
    def memory():
        yield
        raise MemoryError("a buffer leaked")

    def test_leaks(memory): pass
    @pytest.mark.xfail
    def test_expected(): assert False
    def test_last(): pass
"""


def test_a_retry_does_not_hide_the_teardown_error_of_a_shared_fixture(project):
    run = project({"test_a.py": LEAKY}).pytest("--retries", "1")
    assert (run.rc, run.failed) == (1, {"test_last"})


def test_a_failure_that_a_plugin_counts_during_collection_makes_the_run_red(project):
    conftest = "def pytest_collection_finish(session): session.testsfailed += 1"
    run = project({"conftest.py": conftest, "test_a.py": "def test_a(): pass"}).pytest()
    assert (run.rc, run.statuses) == (1, {"test_a": "PASS"})
