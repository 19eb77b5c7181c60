"""The user's options that speak of pytest's whole session."""

from xml.etree import ElementTree

import pytest

from npuflow.sources.pytest.arguments import workers_asked
from npuflow.sources.pytest.settings import PytestEntry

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


def test_n_splits_files_and_has_a_worker_on_each_card(run):
    assert (run.rc, len(run.results)) == (0, 14), run.output
    assert {note["card"] for note in run.notes("test")} == {"0", "1"}
    assert {note["worker"] for note in run.notes("test")} == {"gw0", "gw1"}


def test_an_xdist_group_shares_one_process(run):
    assert len({note["pid"] for note in run.notes("grouped")}) == 1


def test_the_junit_file_has_the_tests_of_all_workers(run):
    file = ElementTree.parse(run.folder / "ci/tests.xml")
    assert len(list(file.iter("testcase"))) == 14
    (recorded,) = file.findall(".//testcase[@name='test_it[3]']/properties/property")
    assert recorded.attrib == {"name": "size", "value": "3"}


def test_coverage_is_judged_over_all_workers(run):
    assert "Total coverage: 100.00%" in run.output
    assert [path.name for path in run.folder.glob(".coverage*")] == [".coverage"]


def test_workers_do_not_empty_each_others_temporary_folders(run):
    assert all((run.folder / note["tmp"]).is_dir() for note in run.notes("test"))


def test_too_little_coverage_fails_the_run_and_no_test(project):
    tests = "import kernel\ndef test_a(): kernel.on_card('0')"
    suite = project({"kernel.py": KERNEL, "test_a.py": tests})
    run = suite.pytest("--", *PLUGINS.split(), "--cov", "kernel", "--cov-fail-under=100")
    assert (run.rc, run.statuses) == (1, {"test_a": "PASS"})
    assert "Required test coverage of 100% not reached" in run.output


def test_lf_runs_what_failed_in_the_run_before(project):
    suite = project({"test_a.py": "def test_a(): pass\ndef test_b(): open('fixed').close()"})
    assert suite.pytest().failed == {"test_b"}
    suite.write({"fixed": ""})
    assert suite.pytest("--", "--lf").statuses == {"test_b": "PASS"}
    assert (suite.folder / ".pytest_cache/v/cache/lastfailed").read_text() == "{}"


def test_arguments_may_be_one_line_as_in_a_shell():
    assert PytestEntry(args='tests/ -m "not slow"').args == ("tests/", "-m", "not slow")
    assert PytestEntry(args=["my tests/", "-k", ""]).args == ("my tests/", "-k", "")


@pytest.mark.parametrize(
    ("arguments", "files", "workers"),
    [
        ("tests -k n --no-header", {}, None),
        ("-n 3 -qn4", {}, 4),
        ("--numprocesses=auto --maxprocesses 5", {}, 5),
        ("-n0", {"pytest.ini": "[pytest]\naddopts = -n 2"}, None),
        ("", {"setup.cfg": "[tool:pytest]\naddopts =\n  -q\n  -n 2", "tox.ini": "[tox]"}, 2),
        ("", {"pyproject.toml": "[tool.pytest.ini_options]\naddopts = ['-n', '6']"}, 6),
        ("", {"pyproject.toml": "[tool.pytest]\naddopts = ['-n6']", "pytest.ini": ""}, None),
        ("-c other.ini", {"other.ini": "[pytest]\naddopts = -n7"}, 7),
        ("-o addopts=", {"pytest.ini": "[pytest]\naddopts = -n7"}, None),
    ],
)
def test_n_is_found_wherever_pytest_finds_it(tmp_path, arguments, files, workers):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    environ = {"PYTEST_XDIST_AUTO_NUM_WORKERS": "9"}
    assert workers_asked(arguments.split(), tmp_path, environ) == workers
