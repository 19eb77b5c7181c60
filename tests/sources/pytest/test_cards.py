"""A worker sees one card, and no test is lost for that."""

import json
import sys

import pytest
from fake_smi import FakeSmi
from generated_suites import TORCH
from pretend_gpu.ledger import install

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def on_cards(project, tmp_path_factory):
    def make(files):
        suite = project({"torch.py": f"CARDS = 2\n{TORCH}", **files})
        smi = FakeSmi(tmp_path_factory.mktemp("smi"), 2, device="cuda")
        suite.env["PATH"] = f"{smi.tool.parent}:{suite.env['PATH']}"
        suite.device = "cuda"
        return suite

    return make


def test_a_test_gets_the_cards_that_it_counts_and_the_history_remembers(on_cards):
    tests = """
        import pytest, torch
        from torch import cuda

        @pytest.fixture
        def pair():
            if cuda.device_count() < 2:
                pytest.skip("alone")

        @pytest.fixture
        def every_card(): return range(cuda.device_count())

        @pytest.fixture
        def some_card():
            count = cuda.device_count()
            if not count:
                pytest.skip()
            return 5 % count

        def test_plain(some_card): assert cuda.device_count() > 0
        def test_loops_over_a_fixture(every_card): assert not any(every_card)
        @pytest.mark.skipif(cuda.device_count() < 2, reason="needs 2 GPUs")
        def test_marked(): assert False
        def test_fixture(pair): pass
        def test_names_the_second(): cuda.set_device(1)
        def test_loops():
            for device in range(cuda.device_count()):
                assert device == 0
        if cuda.device_count() > 1:
            def test_defined(): pass
        @pytest.mark.skipif(cuda.device_count() < 8, reason="needs 8 GPUs")
        def test_eight(): pass
    """
    suite = on_cards({"test_a.py": tests})
    first = suite.pytest(cards="0,1")
    assert first.failed == {"test_marked", "test_loops", "test_loops_over_a_fixture"}
    assert [name for name, status in first.statuses.items() if status == "SKIP"] == ["test_eight"]
    assert 'too few cards for "test_a.py::test_eight"' in first.output
    assert "," not in first.results["test_plain"]["card"]
    assert len(first.started) == 8 + 4
    assert len(suite.pytest(cards="0,1").started) == 8


def test_a_suite_that_picks_its_card_by_its_workers_id_gets_one_that_is_locked(on_cards):
    conftest = """
        import os

        NUMBER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
        BEFORE = os.environ["CUDA_VISIBLE_DEVICES"]
        os.environ["CUDA_VISIBLE_DEVICES"] = str(NUMBER + 4)
    """
    tests = """
        import os, pytest, conftest, torch
        from notes import note

        @pytest.mark.parametrize("n", range(20))
        def test_it(n):
            assert os.environ["CUDA_VISIBLE_DEVICES"] == conftest.BEFORE
            torch.cuda.set_device(conftest.NUMBER)
            note("test", number=conftest.NUMBER)
    """
    suite = on_cards({"conftest.py": conftest, "test_a.py": tests})
    run = suite.pytest("--", "-p", "xdist.plugin", "-n2", cards="0,1")
    assert (run.rc, len(run.notes("test"))) == (0, 20), run.output
    cards = [result["card"] for result in run.results.values()]
    assert cards.count("0,1") <= 1
    assert [note["number"] for note in run.notes("test")].count(1) == cards.count("1")


def test_parameters_that_differ_between_processes_lose_no_test(on_cards):
    tests = """
        import os, pytest
        from notes import note

        @pytest.mark.parametrize("n", [os.getpid(), -os.getpid()])
        def test_drawn(n): assert n > 0
        @pytest.mark.parametrize("shape", {(name, 1) for name in "abcdefgh"})
        def test_set(shape): note("shape", shape=shape[0])
    """
    run = on_cards({"test_a.py": tests}).pytest("--split-files", cards="0,1")
    assert (len(run.results), len(run.failed)) == (10, 1)
    assert sorted(note["shape"] for note in run.notes("shape")) == list("abcdefgh")


@pytest.mark.parametrize(
    ("match", "arguments", "rc"),
    [
        ("multi_card/*", [], 2),
        ("*::test_allreduse", ["-k", "add"], 2),
        ("*::test_allreduce", ["-k", "add"], 0),
        ("multicard/*", ["test_a.py"], 0),
    ],
)
def test_only_an_override_that_matches_nothing_in_the_whole_suite_is_refused(
    project, match, arguments, rc
):
    entry = {"name": "unit", "pytest": {"args": arguments}, "overrides": [{"match": match}]}
    entry["overrides"][0]["retries"] = 1
    files = {"test_a.py": "def test_add(): pass", "multicard/test_b.py": "def test_allreduce(): 1"}
    suite = project(files | {"npuflow.yaml": json.dumps({"version": 2, "cases": [entry]})})
    run = suite.npuflow("list", "--device", "host")
    assert run.rc == rc
    assert (f'match: "{match}" matches no test' in run.output) == bool(rc)


def test_each_test_has_its_own_peak_and_leaves_no_cache(project, tmp_path):
    tests = """
        import pytest, torch

        def test_before_the_device(): assert not torch.cuda.is_initialized()
        @pytest.mark.parametrize("gib", [8, 1, 2])
        def test_kernel(gib):
            assert not torch.cuda.memory_reserved()
            with torch.cuda.tensor(gib << 30): pass
    """
    suite = project({"test_a.py": tests})
    suite.env, suite.device = suite.env | install(tmp_path), "cuda"
    run = suite.pytest("--python", sys.executable)
    peaks = {
        name: (each.get("device_memory_bytes") or 0) >> 30 for name, each in run.results.items()
    }
    assert run.rc == 0
    assert peaks == {"test_before_the_device": 0} | {f"test_kernel[{n}]": n for n in (8, 1, 2)}
