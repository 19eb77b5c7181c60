"""A folder with a pytest configuration is a suite."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from commands import npuflow
from git_repos import commit_all, git

from npuflow.history.suite_identity import key_of, suite_key, tool_keys
from npuflow.sources.project.source import project_suite
from npuflow.sources.registry import load_suite
from npuflow.suites.errors import InputError

TABLE = """
[project]
name = "ops"

[tool.npuflow]
args = ["tests/", "-m", "not slow"]
python = ".venv/bin/python"
timeout = "10m"
retries = 1
split_files = true
env = {VERSION = 1.10}
prepare = "make"
nightly.cron = "0 3 * * *"

[[tool.npuflow.overrides]]
match = "tests/multicard/*"
cards = 2
"""


def project(folder, text=TABLE):
    (folder / "tests").mkdir(exist_ok=True)
    (folder / "pyproject.toml").write_bytes(text.encode())
    return folder


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pytest.ini", ""),
        ("pyproject.toml", "[tool.pytest.ini_options]"),
        ("pyproject.toml", "[project]\ndependencies = ['npuflow']"),
        ("tox.ini", "[pytest]"),
        ("setup.cfg", "[tool:pytest]"),
        ("conftest.py", ""),
    ],
)
def test_any_pytest_configuration_makes_a_suite_unless_there_is_a_suite_file(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    (entry,) = load_suite(tmp_path).entries
    assert (entry.source, entry.prefix, entry.template.cwd) == ("pytest", "", tmp_path)
    (tmp_path / "npuflow.yaml").write_text("cases: [{name: a, run: 'true'}]")
    assert not load_suite(tmp_path).entries


def test_another_tool_s_configuration_makes_no_suite(tmp_path):
    (tmp_path / "setup.cfg").write_text("[flake8]")
    with pytest.raises(InputError, match="nor a pytest configuration"):
        load_suite(tmp_path)


@pytest.mark.parametrize("text", [TABLE, "\ufeff" + TABLE.replace("\n", "\r\n")])
def test_the_table_takes_the_keys_of_a_suite_and_of_an_entry(tmp_path, text):
    suite = load_suite(project(tmp_path, text))
    assert suite == load_suite(tmp_path / "pyproject.toml") == project_suite(tmp_path)
    (entry,) = suite.entries
    assert (suite.path, suite.prepare, suite.nightly.cron) == (tmp_path, ("make",), "0 3 * * *")
    assert entry.settings.args == ("tests/", "-m", "not slow") and entry.settings.split_files
    case = entry.case("tests/multicard/test_a.py::test")
    assert (case.name, case.cards) == ("tests/multicard/test_a.py::test", 2)
    assert (case.run_timeout, case.retries, case.env) == (600, 1, {"VERSION": "1.10"})


def test_the_command_line_wins_over_the_table_and_makes_the_run_partial(tmp_path):
    suite = project_suite(project(tmp_path), ["-k", "add"], python="python3", isolate=None)
    settings = suite.entries[0].settings
    assert (settings.args, settings.python, settings.isolate) == (("-k", "add"), "python3", "none")
    assert suite.command_end == ("--", "-k", "add")
    assert not project_suite(tmp_path, ["tests/", "-m", "not slow"]).command_end


def test_a_folder_below_the_project_has_its_settings_but_not_its_arguments(tmp_path):
    (entry,) = project_suite(project(tmp_path) / "tests").entries
    assert (entry.template.cwd, entry.template.run_timeout) == (tmp_path / "tests", 600)
    assert (entry.settings.args, entry.settings.python) == ((), f"{tmp_path}/.venv/bin/python")


def test_the_table_may_add_cases_that_the_tests_need(tmp_path):
    text = '[tool.npuflow]\nneeds = "lib"\ncases = [{name = "lib", build = "make"}]'
    tests, library = load_suite(project(tmp_path, text)).cases
    assert tests.needs == (library.name,)


def test_a_test_has_one_history_wherever_it_was_started(tmp_path):
    project(tmp_path, "[tool.pytest.ini_options]")
    (tmp_path / "tests" / "suite.yaml").write_text("cases: [{name: unit, pytest: }]")
    key, below = key_of(load_suite(tmp_path)), project_suite(tmp_path / "tests")
    assert key_of(below) == key == suite_key("pytest", tmp_path)
    assert tool_keys(load_suite(tmp_path / "tests" / "suite.yaml")) == {"unit/": key}
    assert tool_keys(below) == {"": suite_key("pytest", tmp_path / "tests")}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("timeout", "tiemout", r':8: \[tool.npuflow\] has the unknown key "tiemout".*"timeout"'),
        ('"10m"', '"soon"', r":8: \[tool.npuflow\], timeout: .*soon"),
        ("cards = 2", "cards = -2", r":17: \[tool.npuflow\], cards: "),
        ("split_files", "split-files", r':10: .*Did you mean "split_files"'),
        ('"10m"', "10m", r"not valid TOML.*line 8"),
        ("[tool.npuflow]", "[[tool.npuflow]]", "must be a table"),
        ("tool.npuflow", "tools.npuflow", r"does not read \[tools.npuflow\]"),
    ],
)
def test_a_fault_in_the_table_is_named_with_its_line(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        load_suite(project(tmp_path, TABLE.replace(old, new)))


@pytest.mark.slow
def test_the_commands_that_a_red_run_prints_work_from_any_folder(tmp_path, monkeypatch):
    top = tmp_path / "top"
    test = "import os, ops\ndef test_add(): assert ops.ANSWER == int(os.environ['WANTED'])"
    files = {"tests/test_ops.py": test, "ops.py": "ANSWER = 42", "conftest.py": ""}
    good, bad = commit_all(top, [("main", files, ()), ("main", {"ops.py": "ANSWER = 4"}, ())])
    (top / "env").mkdir()
    (top / "env" / "python").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"')
    (top / "env" / "python").chmod(0o755)
    project(top, '[tool.npuflow]\ndevice = "host"\npython = "env/python"\nenv.WANTED = 42')
    flags = ("--no-prefect", "--cards", "0")
    git(top, "checkout", "-qB", "main", good)
    assert npuflow("pytest", *flags, cwd=top / "tests").returncode == 0
    git(top, "checkout", "-qB", "main", bad)
    red = npuflow("run", *flags, cwd=top)
    (case,) = json.loads(npuflow("history", top, "--json").stdout)["cases"]
    assert (case["name"], case["runs"]) == ("tests/test_ops.py::test_add", 2)

    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    printed = dict(line.strip().partition(": ")[::2] for line in red.stdout.splitlines())
    debug, bisect = (
        subprocess.run(printed[name], shell=True, cwd=tmp_path, capture_output=True, text=True)
        for name in ("debug", "bisect")
    )
    assert debug.returncode == 1 and "assert 4 == 42" in debug.stdout
    assert f"is {bad}" in bisect.stdout, bisect.stderr
