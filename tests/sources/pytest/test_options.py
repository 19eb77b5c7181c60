"""The user's options that speak of pytest's whole session."""

from xml.etree import ElementTree

import pytest

from npuflow.sources.pytest.source import PytestEntry

pytestmark = pytest.mark.slow

# Each test waits until two workers have run one, which takes a split file.
SPLIT = """
    import json, os, time, pytest
    import kernel, notes

    @pytest.mark.parametrize("n", range(8))
    def test_it(n, tmp_path, record_property):
        record_property("size", n)
        notes.note("test", worker=os.environ["PYTEST_XDIST_WORKER"], tmp=str(tmp_path))
        while len({json.loads(line)["pid"] for line in open(notes.FILE) if "tmp" in line}) < 2:
            time.sleep(0.01)
        kernel.on_card(os.environ["NPUFLOW_CARD"])
"""
GROUPED = """
    import pytest
    from notes import note

    @pytest.mark.xdist_group("database")
    @pytest.mark.parametrize("n", range(3))
    def test_grouped_{}(n): note("grouped")
"""
KERNEL = """
    def on_card(card):
        if card == "0":
            return "first"
        return "second"
"""
PLUGINS = "-p xdist.plugin -p pytest_cov.plugin"


@pytest.fixture(scope="module")
def run(project):
    options = "-n auto --junitxml=ci/tests.xml --cov=kernel --cov-fail-under=100 --basetemp=tmp"
    files = {"test_a.py": SPLIT, "kernel.py": KERNEL}
    files |= {f"test_{name}.py": GROUPED.format(name) for name in "bc"}
    suite = project(files | {"pytest.ini": f"[pytest]\naddopts = {PLUGINS} {options}"})
    return suite.pytest("--timeout", "100", cards="0,1")


def test_n_splits_files_and_starts_no_xdist_worker(run):
    assert (run.rc, len(run.results)) == (0, 14), run.output
    assert {note["card"] for note in run.notes("test")} == {"0", "1"}
    assert {note["worker"] for note in run.notes("test")} == {"gw0"}
    assert len(run.notes("import")) == 2


def test_an_xdist_group_shares_one_process(run):
    assert len({note["pid"] for note in run.notes("grouped")}) == 1


def test_the_junit_file_has_the_tests_of_all_workers(run):
    file = ElementTree.parse(run.folder / "ci/tests.xml")
    assert len(list(file.iter("testcase"))) == 14
    (recorded,) = file.findall(".//testcase[@name='test_a.py::test_it[3]']/properties/property")
    assert recorded.attrib == {"name": "size", "value": "3"}


def test_coverage_is_judged_over_all_workers(run):
    assert "Total coverage: 100.00%" in (run.folder / "out/logs/pytest~sessions.log").read_text()
    assert [path.name for path in run.folder.glob(".coverage*")] == [".coverage"]


def test_workers_do_not_empty_each_others_temporary_folders(run):
    assert all((run.folder / note["tmp"]).is_dir() for note in run.notes("test"))


def test_too_little_coverage_fails_the_run_and_no_test(project):
    tests = "import kernel\ndef test_a(): kernel.on_card('0')"
    suite = project({"kernel.py": KERNEL, "test_a.py": tests})
    run = suite.pytest("--", *PLUGINS.split(), "--cov", "kernel", "--cov-fail-under=100")
    assert (run.rc, run.statuses) == (1, {"test_a": "PASS"})
    assert "pytest-cov failed the run" in run.output


def test_x_stops_the_run_at_the_first_failure(project):
    tests = "def test_a(): pass\ndef test_b(): assert False\ndef test_c(): pass"
    run = project({"test_a.py": tests}).pytest("--", "-x")
    outcomes = [result["outcome"] for _, result in sorted(run.results.items())]
    assert (run.rc, outcomes) == (1, ["passed", "failed", "not_run"])


def test_lf_runs_what_failed_in_the_run_before(project):
    suite = project({"test_a.py": "def test_a(): pass\ndef test_b(): open('fixed').close()"})
    assert suite.pytest().failed == {"test_b"}
    suite.write({"fixed": ""})
    assert suite.pytest("--", "--lf").statuses == {"test_b": "PASS"}
    assert (suite.folder / ".pytest_cache/v/cache/lastfailed").read_text() == "{}"


def test_arguments_may_be_one_line_as_in_a_shell():
    assert PytestEntry(args='tests/ -m "not slow"').args == ("tests/", "-m", "not slow")
    assert PytestEntry(args=["my tests/", "-k", ""]).args == ("my tests/", "-k", "")
