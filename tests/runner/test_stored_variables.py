"""A variable may hold a secret, and results are kept and passed on."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from commands import npuflow, results_of, write_suite

pytestmark = pytest.mark.slow

PLACES = ("CALLER", "SCRIPT", "DEFAULTS", "CASE", "PYTEST", "PRECOMPILE", "CTEST", "PROPERTY")
VALUES = {place: f"hush-{place.lower()}" for place in PLACES}
CMAKE = f"""
cmake_minimum_required(VERSION 3.20)
project(example NONE)
enable_testing()
add_test(NAME red COMMAND sh -c "env >> ${{CMAKE_SOURCE_DIR}}/seen; false")
set_tests_properties(red PROPERTIES ENVIRONMENT PROPERTY={VALUES["PROPERTY"]})
"""
TEST = "import os\ndef test_red():\n    assert os.system('env >> seen')\n"


def test_no_value_of_any_variable_reaches_the_results_or_the_history(tmp_path):
    def env(place):
        return {"env": {place: VALUES[place]}}

    python = {"python": sys.executable, "precompile": env("PRECOMPILE")}
    cases = [
        {"name": "shell", "run": "env >> seen; test -z $CASE", **env("CASE")},
        {"name": "unit", "pytest": python, **env("PYTEST")},
        {"name": "native", "ctest": {"dir": "build"}, **env("CTEST")},
    ]
    args = write_suite(tmp_path, cases, defaults=env("DEFAULTS"), env_script="env.sh")
    (tmp_path / "env.sh").write_text(f"export SCRIPT={VALUES['SCRIPT']}\n")
    (tmp_path / "test_red.py").write_text(TEST)
    (tmp_path / "CMakeLists.txt").write_text(CMAKE)
    subprocess.run(["cmake", "-B", "build"], cwd=tmp_path, check=True, capture_output=True)

    done = npuflow(*args, "--no-prefect", env=os.environ | env("CALLER")["env"])
    assert [result["status"] for result in results_of(tmp_path).values()] == ["FAIL"] * 3, done
    seen = (tmp_path / "seen").read_text()
    assert [value for value in VALUES.values() if value not in seen] == []
    stored = [*(tmp_path / "out").rglob("*"), *Path(os.environ["NPUFLOW_HOME"]).rglob("*")]
    assert [path for path in stored if path.is_file() and b"hush" in path.read_bytes()] == []
    assert "hush" not in done.stdout + done.stderr
