"""Small CMake projects, and the real `npuflow ctest` on them."""

import json
import re
import subprocess
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest
from commands import background, npuflow
from fake_smi import FakeSmi

from npuflow.records.journal import read_record

# Compilers take most of the time of a tiny project, so this one is a script. A source file is the
# body of a shell script, "compiling" copies it and runs its `#build` lines, and linking joins them.
COMPILER = r"""#!/bin/sh
tree=$1 output=$3; shift 3
echo "$output" >> "$tree/built.log"
case $output in
*.o) sed -n 's/^#build //p' "$1" | sh -e && cp "$1" "$output";;
*) rm -f "$output"; { echo '#!/bin/sh'; cat "$@"; } > "$output"; chmod +x "$output";;
esac
"""
HEAD = """
cmake_minimum_required(VERSION 3.20)
set(CMAKE_C_COMPILER ${CMAKE_SOURCE_DIR}/cc)
set(CMAKE_C_COMPILER_ID_RUN ON)
set(CMAKE_C_COMPILER_FORCED ON)
project(example C)
set(CMAKE_C_COMPILE_OBJECT "<CMAKE_C_COMPILER> '${CMAKE_BINARY_DIR}' -o <OBJECT> <SOURCE>")
foreach(rule LINK_EXECUTABLE CREATE_SHARED_LIBRARY CREATE_SHARED_MODULE)
  set(CMAKE_C_${rule} "<CMAKE_C_COMPILER> '${CMAKE_BINARY_DIR}' -o <TARGET> <OBJECTS>")
endforeach()
enable_testing()
include(GoogleTest)
function(program name)
  add_executable(${name} ${name}.c)
  add_test(NAME ${name} COMMAND ${name})
  if(ARGN)
    set_tests_properties(${name} PROPERTIES ${ARGN})
  endif()
endfunction()
"""


@dataclass
class Ran:
    process: subprocess.CompletedProcess
    folder: Path

    @property
    def code(self):
        return self.process.returncode

    @property
    def said(self):
        return self.process.stdout + self.process.stderr

    @cached_property
    def results(self):
        assert (self.folder / "report.json").exists(), self.said
        report = json.loads((self.folder / "report.json").read_text())
        return {result["example"]: result for result in report["results"]}

    @property
    def statuses(self):
        return {name: result["status"] for name, result in self.results.items()}

    @cached_property
    def record(self):
        return read_record(self.folder)

    def runs(self, name):
        return [stage for stage in self.record.cases[name].stages if stage.stage == "run"]

    def log(self, name):
        return (self.folder / self.record.cases[name].stages[-1].log).read_text()


class Tree:
    def __init__(self, folder, environment):
        self.source, self.build = folder / "source", folder / "build"
        self._folder, self._environment, self._runs = folder, environment, 0

    def write(self, **sources):
        for name, text in sources.items():
            (self.source / f"{name}.c").write_text(f"{text}\n")

    def configure(self, lists, generator="Ninja", head=HEAD, **sources):
        self.source.mkdir()
        (self.source / "cc").write_text(COMPILER)
        (self.source / "cc").chmod(0o755)
        (self.source / "CMakeLists.txt").write_text(head + lists)
        self.write(**sources)
        command = ["cmake", "-S", self.source, "-B", self.build, "-G", generator]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return self

    def only_tests(self, text):
        """A folder of tests with nothing to build, as an installed project has."""
        self.build.mkdir()
        (self.build / "CTestTestfile.cmake").write_text(text)
        return self

    def npuflow(self, *args, **variables):
        return npuflow(*args, env=self._environment | variables, cwd=self._folder)

    def run(self, *args, command=None, results=None, **variables):
        self._runs += 1
        results = results or self._folder / f"results-{self._runs}"
        return Ran(self.npuflow(*self._words(args, results, command), **variables), results)

    def started(self, *args, results):
        return background(*self._words(args, results), env=self._environment, cwd=self._folder)

    def _words(self, args, results, command=None):
        flags = ("--no-prefect", "--results", results)
        flags += () if "--device" in args else ("--device", "host")
        flags += () if "--cards" in args else ("--cards", "0,1")
        flags += () if "--jobs" in args else ("--jobs", "2")
        return *(command or ("ctest", self.build)), *flags, *args

    def build_all(self, *args):
        command = ["cmake", "--build", self.build, *args]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    def on_cuda(self, cards):
        """The variables with which a run finds this many cards."""
        smi = FakeSmi(self._folder / "smi", cards, "cuda")
        return {"PATH": smi.environ()["PATH"]}

    @property
    def linked(self):
        """The programs and libraries, in the order in which they were made."""
        log = self.build / "built.log"
        files = log.read_text().split() if log.exists() else []
        return [Path(file).name for file in files if not file.endswith(".o")]

    def ctest(self, *args, **variables):
        """The real CTest's verdicts."""
        output = subprocess.run(
            ["ctest", *args], cwd=self.build, capture_output=True, env=self._environment | variables
        ).stdout.decode(errors="replace")
        not_failed = {"Passed": "PASS", "Skipped": "SKIP", "Not Run (Disabled)": "SKIP"}
        line = r"Test +#\d+: (\S+) \.*(?:   |[\w ]*\*\*\*)(Not Run \(Disabled\)|\w+)"
        return {name: not_failed.get(how, "FAIL") for name, how in re.findall(line, output)}


@pytest.fixture(scope="module")
def new_tree(tmp_path_factory, own_environment):
    return lambda: Tree(tmp_path_factory.mktemp("tree"), own_environment)


@pytest.fixture(scope="session")
def cmake_version():
    said = subprocess.run(["ctest", "--version"], capture_output=True, text=True).stdout
    return tuple(map(int, re.search(r"(\d+)\.(\d+)", said).groups()))


@pytest.fixture
def tree(new_tree):
    return new_tree()
