"""Which process runs a test, and which cards that process sees."""

import json
import signal

import psutil
import pytest
from commands import background, eventually
from signals import send

pytestmark = pytest.mark.slow

TWO_TESTS = """
    import pytest
    from notes import note

    note("collect", file=__name__)

    @pytest.mark.parametrize("n", range(2))
    def test_it(n): note("test", file=__name__)
"""


def suite_file(**entry):
    return json.dumps({"version": 2, "cases": [{"name": "unit", **entry}]})


@pytest.mark.parametrize(("isolate", "processes"), [("none", 1), ("file", 2), ("test", 4)])
def test_isolation_gives_fresh_processes(project, isolate, processes):
    run = project({"test_a.py": TWO_TESTS, "test_b.py": TWO_TESTS}).pytest("--isolate", isolate)
    assert run.rc == 0
    assert len({note["pid"] for note in run.notes("test")}) == processes
    assert len(run.notes("import")) == processes
    # After the first process, each collects only its own file.
    assert len(run.notes("collect")) == 2 + processes - 1


def test_isolation_works_with_a_plugin_that_keeps_a_part_of_the_whole_suite(project):
    conftest = "def pytest_collection_modifyitems(items): del items[0]"
    suite = project({"conftest.py": conftest, "test_a.py": TWO_TESTS, "test_b.py": TWO_TESTS})
    run = suite.pytest("--isolate", "file")
    assert (run.rc, len(run.notes("test"))) == (0, 3)


def test_a_spare_imports_while_the_test_before_it_runs(project):
    tests = """
        import time
        import notes

        def test_waits_for_the_spare():
            while open(notes.FILE).read().count("import") < 2:
                time.sleep(0.01)
        def test_next(): pass
    """
    run = project({"test_a.py": tests}).pytest("--isolate", "test", "--timeout", "100")
    assert run.rc == 0
    assert len(run.notes("import")) == 2


@pytest.fixture(scope="module")
def mixed(project):
    marked = """
        import os, pytest
        from notes import note

        COUNT = len(os.environ["NPUFLOW_CARD"].replace(",", " ").split())

        def test_first(): note("shared")
        @pytest.mark.npuflow(isolate=True)
        def test_alone(): note("alone")
        def test_overridden(): note("alone")
        def test_last(): note("shared")
        def test_has_a_variable(): assert os.environ["DTYPE"] == "bf16"
        def test_prints_a_fault(): print("[ERROR] AICORE")

        @pytest.mark.npuflow(cards=2)
        @pytest.mark.skipif(COUNT < 2, reason="needs two cards")
        @pytest.mark.parametrize("rank", range(COUNT))
        def test_wide(rank): pass

        @pytest.mark.npuflow(cards=0)
        def test_no_card(): assert COUNT == 0
        @pytest.mark.npuflow(cards=0.5)
        def test_share(): assert COUNT == 1
        @pytest.mark.npuflow(cards=4)
        def test_too_wide(): pass
    """
    by_folder = """
        import os, pytest

        if "," not in os.environ["NPUFLOW_CARD"]:
            pytest.skip("needs two cards", allow_module_level=True)

        def test_allreduce(): pass
    """
    overrides = [
        {"match": "multi/*", "cards": 2},
        {"match": "*overridden", "isolate": True},
        {"match": "*variable", "env": {"DTYPE": "bf16"}},
    ]
    suite = json.loads(suite_file(pytest={"args": "-q --strict-markers"}, overrides=overrides))
    files = {"test_a.py": marked, "multi/test_b.py": by_folder}
    files["npuflow.yaml"] = json.dumps(suite | {"fatal_markers": [r"\[ERROR\] AICORE"]})
    return project(files).run("--max-cards", "2", cards="0,1")


def test_a_test_is_collected_and_run_with_the_cards_that_it_asks_for(mixed):
    seen = {name: (result["status"], result["card"]) for name, result in mixed.results.items()}
    for name in ("test_wide[0]", "test_wide[1]", "test_allreduce"):
        assert seen[name] == ("PASS", "0,1")
    assert seen["test_no_card"][0] == seen["test_share"][0] == "PASS"
    assert [name for name in seen if seen[name][0] == "SKIP"] == ["test_too_wide"]


def test_an_isolated_test_leaves_the_worker_of_its_file_alone(mixed):
    shared, alone = ({note["pid"] for note in mixed.notes(what)} for what in ("shared", "alone"))
    assert (len(shared), len(alone), shared & alone) == (1, 2, set())


def test_the_suite_files_variables_and_fatal_markers_apply(mixed):
    assert mixed.failed == {"test_prints_a_fault"}
    assert mixed.statuses["test_has_a_variable"] == "PASS"


def test_shares_of_one_card_run_at_once_in_workers_of_their_own(project):
    meets = """
        import os, pathlib, time, pytest

        @pytest.mark.npuflow(cards=0.5, timeout=100)
        def test_meets_{0}():
            pathlib.Path("{0}").touch()
            while not os.path.exists("{1}"):
                time.sleep(0.01)
    """
    run = project({"test_a.py": meets.format("a", "b"), "test_b.py": meets.format("b", "a")})
    assert run.pytest().statuses == {"test_meets_a": "PASS", "test_meets_b": "PASS"}


def test_compiling_ahead_sees_no_card_and_its_results_are_ignored(project):
    tests = """
        import os, pathlib, pytest
        from notes import note

        @pytest.mark.parametrize("n", range(3))
        def test_kernel(n):
            if os.environ.get("COMPILE_ONLY"):
                note("compile", visible=os.environ["CUDA_VISIBLE_DEVICES"])
                pathlib.Path(f"kernel{n}").touch()
                assert n or os._exit(1)
                assert False
            assert os.path.exists(f"kernel{n}") and os.environ["NPUFLOW_CARD"] == "0"
    """
    entry = suite_file(pytest={"precompile": {"env": {"COMPILE_ONLY": 1}}})
    run = project({"test_a.py": tests, "npuflow.yaml": entry}).run("--jobs", "1")
    assert (run.rc, list(run.statuses.values())) == (0, ["PASS"] * 3)
    assert [(note["card"], note["visible"]) for note in run.notes("compile")] == [("", "")] * 3


def test_a_plan_collects_once_with_all_cards_and_runs_nothing(project):
    run = project({"test_a.py": TWO_TESTS}).pytest("--plan", cards="0,1")
    assert run.rc == 0
    assert "2 cases" in run.output
    assert [note["card"] for note in run.notes("import")] == ["0,1"]
    assert not run.notes("test")


def test_a_stopped_run_leaves_no_worker_and_resumes_where_it_was(project):
    tests = """
        import os, time

        def test_stopped():
            if not os.path.exists("waiting"):
                open("waiting", "w").close()
                time.sleep(600)
    """
    done = "from notes import note\ndef test_done(): note('done')"
    suite = project({"test_a.py": done, "test_b.py": tests})
    with background("pytest", *suite.flags("0"), cwd=suite.folder, env=suite.env) as process:
        eventually((suite.folder / "waiting").exists)
        send(process, signal.SIGTERM)
        assert process.wait(100) == 143
    run = suite.pytest("--resume")
    assert run.statuses == {"test_done": "PASS", "test_stopped": "PASS"}
    assert "= 2 passed in" in run.output
    (note,) = run.notes("done")
    assert not psutil.pid_exists(note["pid"])


def test_a_test_and_a_doctest_can_be_repeated_in_one_worker(project):
    tests = '''
        import notes, pytest

        @pytest.fixture(scope="module")
        def model(): notes.note("model")

        @pytest.fixture
        def buffer(model): return ["once"]

        def double(n):
            """
            >>> double(2)
            4
            """
            return 2 * n

        def test_it(buffer): print(buffer.pop())
    '''
    arguments = ("--repeat", "3", "--", "--doctest-modules")
    suite = project({"test_a.py": tests})
    run = suite.pytest(*arguments, "-k", "test_it")
    assert list(run.statuses.values()) == ["PASS"] * 3
    assert len(run.notes("import")) == len(run.notes("model")) == 1
    assert run.log("test_it #3").count("once") == 1
    assert list(suite.pytest(*arguments, "-k", "double").statuses.values()) == ["PASS"] * 3


def test_a_retry_sets_up_a_session_fixture_that_failed(project):
    tests = """
        import pytest

        @pytest.fixture(scope="session")
        def server(ports=[8000, 0]): assert ports.pop()

        def test_a(server): pass
    """
    suite = project({"test_a.py": tests, "test_b.py": "def test_b(): pass"})
    assert suite.pytest("--retries", "1").results["test_a"]["outcome"] == "flaky"


def test_compiling_ahead_can_have_a_share_of_a_card(project):
    tests = """
        import os, pytest
        from notes import note

        @pytest.mark.parametrize("n", range(4))
        def test_kernel(n): note(os.environ.get("STEP", "test"))
    """
    entry = suite_file(pytest={"precompile": {"env": {"STEP": "compile"}, "cards": 0.5}})
    run = project({"test_a.py": tests, "npuflow.yaml": entry}).run("--jobs", "4")
    assert (run.rc, [note["card"] for note in run.notes("compile")]) == (0, ["0"] * 4)
    assert len({note["pid"] for note in run.notes("compile")}) <= 2


def test_a_later_worker_imports_every_file_and_makes_only_the_tests_that_it_runs(project):
    conftest = """
        from notes import note

        def pytest_generate_tests(metafunc): note("made", name=metafunc.function.__name__)

        def pytest_collection_modifyitems(items):
            for item in items:
                item.user_properties = [("marked", True)]
    """
    relies = """
        import sys

        def test_b(request): assert "test_a" in sys.modules and request.node.user_properties
    """
    files = {"test_a.py": "import os\ndef test_a(): os._exit(1)", "test_b.py": relies}
    suite = project(files | {"conftest.py": conftest})
    run = suite.pytest("--", "-p", "xdist.plugin", "-n1")
    assert run.statuses == {"test_a": "FAIL", "test_b": "PASS"}
    assert [note["name"] for note in run.notes("made")] == ["test_a", "test_b", "test_b"]


@pytest.mark.parametrize("cards", ["0", "0,1"])
def test_each_test_of_a_batch_keeps_its_own_result_log_and_files(project, cards):
    tests = """
        import os, pathlib, time, pytest

        @pytest.mark.npuflow(timeout=5)
        @pytest.mark.parametrize("n", range(300))
        def test_it(n):
            with open("ran", "a") as ran: print(n, file=ran)
            folder = pathlib.Path(os.environ["NPUFLOW_WORK_DIR"])
            assert os.environ["NPUFLOW_CASE"].endswith(f"[{n}]") and not any(folder.iterdir())
            if n == 40: print("from 40")
            if n == 80: (folder / "dump").touch()
            if n == 120: pytest.skip()
            if n == 160: os._exit(1)
            if n == 200: time.sleep(0.3)
            assert n != 240
    """
    run = project({"test_a.py": tests}).pytest(cards=cards)
    assert (run.folder / "ran").read_text().split() == list(map(str, range(300)))
    assert run.failed == {"test_it[160]", "test_it[240]"}
    assert "2 failed, 297 passed, 1 skipped" in run.output
    assert "from 40" in run.log("test_it[40]")
    assert [path.name for path in run.folder.glob("out/work/*/*")] == ["dump"]
    assert len(list(run.folder.glob("out/work/*"))) == 1
