"""pytest's own session sees the whole run: as the controller of workers, or as the only process."""

import json
import signal

import pytest
from commands import background, eventually
from signals import send, shell_kill

pytestmark = pytest.mark.slow

# Each test waits for the other, so they need two workers.
MEETS = """
    import os, pathlib, time, warnings
    from notes import note

    def test_{0}(request, tmp_path_factory):
        told = request.config.workerinput
        base = str(tmp_path_factory.getbasetemp())
        note("test", told=told, variable=os.environ["PYTEST_XDIST_WORKER"], base=base)
        warnings.warn("from {0}")
        pathlib.Path("{0}").touch()
        while not os.path.exists("{1}"):
            time.sleep(0.01)
"""
KNOWS_OF_WORKERS = """
    import pytest
    from notes import note

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(node): node.workerinput["shape"] = (2, 3)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(node): note("down", said=node.workeroutput["said"])

    def pytest_sessionfinish(session):
        if hasattr(session.config, "workerinput"):
            session.config.workeroutput["said"] = repr(session.config.workerinput["shape"])
        else:
            stats = session.config.pluginmanager.get_plugin("terminalreporter").stats
            note("controller", deselected=[item.nodeid for item in stats["deselected"]])
"""


@pytest.fixture(scope="module")
def run(project):
    files = {"test_a.py": MEETS.format("a", "b"), "test_b.py": MEETS.format("b", "a")}
    files["test_c.py"] = "import pytest\ndef test_c(): pytest.skip('needs sm100')"
    files["test_c.py"] += "\ndef test_unwanted(): pass"
    suite = project(files | {"conftest.py": KNOWS_OF_WORKERS})
    options = ("-rs", "--durations=0", "-vv", "--max-warnings=1", "-k", "not unwanted")
    return suite.pytest("--timeout", "200", "--", *options, cards="0,1")


def test_workers_have_ids_and_folders_of_their_own_without_xdist(run):
    notes = run.notes("test")
    assert {note["told"]["workerid"] for note in notes} == {"gw0", "gw1"}
    assert all(note["variable"] == note["told"]["workerid"] for note in notes)
    assert len({note["told"]["testrunuid"] for note in notes}) == 1
    assert len({note["base"] for note in notes}) == 2
    assert len({note["base"].rpartition("/")[0] for note in notes}) == 1


def test_data_goes_to_each_worker_and_comes_back(run):
    assert [note["said"] for note in run.notes("down")][:2] == ["(2, 3)"] * 2
    assert [note["deselected"] for note in run.notes("controller")] == [
        ["test_c.py::test_unwanted"]
    ]


def test_the_output_is_pytests_own(run):
    for text in ("test_a.py::test_a PASSED", "needs sm100", "slowest durations", "from b"):
        assert text in run.output
    assert "2 passed, 1 skipped, 1 deselected, 2 warnings" in run.output


def test_a_gate_judges_all_workers_together(run):
    assert (run.rc, run.failed) == (1, set())
    assert "pytest failed after its tests: exit 6" in run.output


COUNTS_IN_A_GLOBAL = """
    ran = []

    def pytest_runtest_call(item): ran.append(item)

    def pytest_sessionfinish(session):
        if len(ran) > 1:
            session.exitstatus = 1
"""
TWO_FILES = {f"test_{name}.py": f"def test_{name}(): pass" for name in "ab"}


def test_a_gate_that_needs_one_process_gets_it_and_the_run_says_why(project):
    suite = project(TWO_FILES | {"conftest.py": COUNTS_IN_A_GLOBAL})
    run = suite.pytest(cards="0,1")
    assert (run.rc, run.failed) == (1, set())
    assert "one session, since pytest_sessionfinish in conftest.py may use" in run.output
    assert {result["card"] for result in run.results.values()} == {"0,1"}
    assert suite.pytest("--resume", cards="0,1").rc != 0


def test_a_gate_that_a_crash_has_cut_in_two_is_not_green(project):
    crashes_once = """
        import os, pathlib

        def test_c():
            if not os.path.exists("crashed"):
                pathlib.Path("crashed").touch()
                os._exit(1)
    """
    files = TWO_FILES | {"conftest.py": COUNTS_IN_A_GLOBAL, "test_c.py": crashes_once}
    run = project(files).pytest("--retries", "1")
    assert (run.rc, run.failed) == (1, set())
    assert "3 passed" in run.output


def test_a_killed_controller_blames_no_test_and_a_resume_finishes_the_run(project):
    notes_itself = """
        import os, pathlib

        def pytest_sessionstart(session):
            if not hasattr(session.config, "workerinput"):
                pathlib.Path("controller").write_text(str(os.getpid()))
    """
    kills_it_once = f"""
        import os, pathlib, time

        def test_c():
            if not os.path.exists("killed"):
                pathlib.Path("killed").touch()
                os.system({shell_kill("KILL", "$(cat controller)")!r})
                time.sleep(600)
    """
    suite = project(TWO_FILES | {"conftest.py": notes_itself, "test_c.py": kills_it_once})
    run = suite.pytest(cards="0,1")
    assert (run.rc, run.failed) == (3, set())
    assert "pytest's controller was killed" in run.output
    resumed = suite.pytest("--resume", cards="0,1")
    assert (resumed.rc, set(resumed.statuses.values())) == (0, {"PASS"})
    assert "3 passed in" in resumed.output


def test_a_suite_with_its_own_loop_loses_no_test_whose_id_holds_an_address(project):
    own_loop = """
        def pytest_runtestloop(session):
            for item in session.items:
                item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
            return True
    """
    tests = """
        import pytest

        @pytest.mark.parametrize("kernel", [lambda: True, lambda: False], ids=str)
        def test_kernel(kernel): assert kernel()
    """
    run = project({"conftest.py": own_loop, "test_a.py": tests}).pytest()
    assert sorted(run.statuses.values()) == ["FAIL", "PASS"]


def test_x_and_exit_let_a_running_test_end_and_start_no_other(project):
    first = """
        import os, pathlib, time, pytest

        def test_stops():
            while not os.path.exists("lock"):
                time.sleep(0.01)
            pathlib.Path("stopping").touch()
            pytest.exit("wrong firmware") if os.path.exists("exit") else pytest.fail("no")
        def test_later(): pass
    """
    second = """
        import os, pathlib, time

        def test_builds():
            pathlib.Path("lock").touch()
            while not os.path.exists("stopping"):
                time.sleep(0.01)
            time.sleep(0.5)
            os.remove("lock")
    """
    for files, words in (({"exit": ""}, ()), ({}, ("--", "-x"))):
        run = project({"test_a.py": first, "test_b.py": second} | files).pytest(*words, cards="0,1")
        outcomes = {name: result["outcome"] for name, result in run.results.items()}
        assert outcomes == {
            "test_stops": "failed",
            "test_later": "not_run",
            "test_builds": "passed",
        }
        assert run.rc == 1


@pytest.mark.parametrize("cards", ["0", "0,1"])
def test_a_crash_as_python_exits_is_red(project, cards):
    tests = "import atexit, os\ndef test_a(): atexit.register(os._exit, 139)"
    run = project({"test_a.py": tests}).pytest(cards=cards)
    assert (run.rc, run.statuses) == (1, {"test_a": "PASS"})
    assert "SIGSEGV" in run.output


def test_a_test_may_fork_and_make_a_process_group_and_its_suite_may_exit_hard(project):
    conftest = "import os\ndef pytest_unconfigure(): os._exit(0)"
    tests = """
        import os

        def test_group(): os.setsid()
        def test_child_fails():
            if not (child := os.fork()):
                assert False
            assert os.waitpid(child, 0)[1] == 256
    """
    run = project({"conftest.py": conftest, "test_a.py": tests}).pytest(cards="0,1")
    assert (run.rc, set(run.statuses.values())) == (0, {"PASS"})


def test_files_start_in_the_order_that_a_hook_gives_them_whatever_their_times(project):
    files = {"conftest.py": "def pytest_collection_modifyitems(items): items.reverse()"}
    for name, seconds in zip("abc", (0.3, 0.2, 0), strict=True):
        files[f"test_{name}.py"] = f"import time\ndef test_{name}(): time.sleep({seconds})"
    suite = project(files)
    for _ in range(2):
        run = suite.pytest("--isolate", "file")
    assert run.output.count("3 passed") == 2
    assert run.started == ["test_c", "test_b", "test_a"]


def test_pdb_opens_on_the_terminal_with_the_cards(project):
    suite = project({"test_a.py": "import os\ndef test_a():\n    answer = 41\n    assert False"})
    typed = "p answer + 1, os.environ['NPUFLOW_CARD']\nquit\n"
    run = suite.npuflow("pytest", *suite.flags("0,1"), "--", "--pdb", input=typed)
    assert run.rc == 1
    assert "(42, '0,1')" in run.output


def test_a_run_that_is_stopped_during_its_gate_is_not_green_and_its_resume_is_judged(project):
    conftest = """
        import os, time

        def pytest_sessionfinish(session):
            if not os.path.exists("judging"):
                open("judging", "w").close()
                time.sleep(600)
            session.exitstatus = int(session.testscollected == 2)
    """
    suite = project(TWO_FILES | {"conftest.py": conftest})
    with background("pytest", *suite.flags("0"), cwd=suite.folder, env=suite.env) as process:
        eventually((suite.folder / "judging").exists)
        send(process, signal.SIGTERM)
        assert process.wait(100) == 143
    assert suite.pytest("--resume").rc == 1


def test_an_entry_with_no_selected_test_is_not_judged(project):
    cases = [{"name": "unit", "pytest": {}}, {"name": "other", "run": "true"}]
    files = {"conftest.py": "def pytest_sessionfinish(session): session.exitstatus = 1"}
    suite = project(
        TWO_FILES | files | {"npuflow.yaml": json.dumps({"version": 2, "cases": cases})}
    )
    assert suite.run("--filter", "other").rc == 0
