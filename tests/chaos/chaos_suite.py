"""Write a round's cases as a suite: shell cases, and the tests of a pytest or a CTest entry."""

import re
import subprocess
import sys

from chaos_plan import ENTRY, STAGE_SCRIPT
from commands import write_suite

_PYTEST_FILE = f"""
import os, subprocess

def stage(case, *words):
    command = ["bash", {str(STAGE_SCRIPT)!r}, *words]
    return subprocess.call(command, env=os.environ | {{"NPUFLOW_CASE": case}})

stage({ENTRY!r}, "collect")
"""
_PYTEST_TEST = """
def test_{name}():
    rc = stage("{name}", "run", "{habit}")
    if rc == 42:
        raise RuntimeError("CUDA error: out of " + "memory")
    assert rc == 0
"""

_STAGE = 'env NPUFLOW_CASE={} bash "' + str(STAGE_SCRIPT) + '" {}'
_CMAKE_FILE = f"""
cmake_minimum_required(VERSION 3.20)
project(chaos NONE)
enable_testing()
add_custom_target(everything ALL COMMAND {_STAGE.format(ENTRY, "build sound")})
set_property(DIRECTORY PROPERTY TEST_INCLUDE_FILES ${{CMAKE_SOURCE_DIR}}/discover.cmake)
"""


def plain(name):
    """The plan's name for a case of the report."""
    return re.sub(r".*(::test_|/)", "", name)


def write(folder, plan, cases):
    """Return the arguments that run it."""
    keys = {"device": "ascend" if plan.diagnosis == "npu-smi" else "host"}
    if plan.diagnosis == "probe":
        keys["probe"] = '[ ! -e "$CHAOS_ROUND/wedged.$NPUFLOW_CARD" ]'
    folder.mkdir(exist_ok=True)
    if tests := [case for case in cases if "is_test" in case]:
        settings = _WRITERS[plan.tool](folder, tests, plan.habits)
        entry = {"name": ENTRY, plan.tool: settings, "timeout": plan.timeout_s}
        cases = [*cases[: -len(tests)], entry]
    return [*write_suite(folder, cases, **keys), "--cards", ",".join(plan.cards)]


def commit(folder):
    (folder / ".gitignore").write_text("out/\nbuild/\n")
    (folder / "kernel.c").write_text("as committed\n")
    author = ["-c", "user.name=chaos", "-c", "user.email=chaos@example.invalid"]
    for words in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "The suite"]):
        subprocess.run(["git", *words], cwd=folder, check=True, capture_output=True)


def _write_pytest(folder, tests, habits):
    for number, own in enumerate((tests[::2], tests[1::2])):
        source = (_PYTEST_TEST.format(name=t["name"], habit=habits[t["name"]]) for t in own)
        (folder / f"test_{number}.py").write_text(_PYTEST_FILE + "".join(source))
    return {"args": ["test_0.py", "test_1.py"], "python": sys.executable}


def _write_ctest(folder, tests, habits):
    lines = [_CMAKE_FILE]
    for test in tests:
        name = test["name"]
        lines.append(f"add_test(NAME {name} COMMAND {_STAGE.format(name, 'run ' + habits[name])})")
        for fixture in test.get("needs", ()):
            lines.append(f"set_tests_properties({fixture} PROPERTIES FIXTURES_SETUP data)")
            lines.append(f"set_tests_properties({name} PROPERTIES FIXTURES_REQUIRED data)")
    (folder / "CMakeLists.txt").write_text("\n".join(lines))
    discover = f"execute_process(COMMAND {_STAGE.format(ENTRY, 'collect')})"
    (folder / "discover.cmake").write_text(discover)
    subprocess.run(["cmake", "-B", "build"], cwd=folder, check=True, capture_output=True)
    return {"dir": "build"}


_WRITERS = {"pytest": _write_pytest, "ctest": _write_ctest}
