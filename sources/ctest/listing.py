"""Ask CTest for a tree's tests, including the commands of those that are not built yet.

CTest's listing leaves out a command whose program is missing. So CTest is started in a scratch
folder, on a file that puts a program that does exist in front of every command and then reads the
real tree. That also keeps CTest from overwriting its logs in the tree. The same file shows the
properties that the listing hides, and puts a placeholder where `discover_tests` would fail.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from npuflow.sources.ctest.arguments import Arguments
from npuflow.sources.ctest.tools import Tools
from npuflow.sources.source import Host
from npuflow.suites.errors import InputError
from npuflow.suites.frozen import frozen

TEST_FILE = "CTestTestfile.cmake"

# Arguments are passed on one by one, since ${ARGV} would split them at semicolons.
_WRAPPER = r"""
function(add_test name)
  get_property(number GLOBAL PROPERTY npuflow_tests)
  math(EXPR number "${number} + 1")
  set_property(GLOBAL PROPERTY npuflow_tests ${number})
  set(file "${CMAKE_CURRENT_LIST_FILE}")
  set(words "/bin/sh npuflow-${number} \"\${file}\"")
  math(EXPR last "${ARGC} - 1")
  foreach(i RANGE 1 ${last})
    string(APPEND words " \"\${ARGV${i}}\"")
  endforeach()
  cmake_language(EVAL CODE "_add_test(\"\${name}\" ${words})")
endfunction()

function(set_tests_properties name)
  set(words "")
  set(key "")
  math(EXPR last "${ARGC} - 1")
  foreach(i RANGE ${last})
    string(APPEND words " \"\${ARGV${i}}\"")
    if(key MATCHES "^GENERATED_RESOURCE_SPEC_FILE$")
      file(WRITE "$ENV{NPUFLOW_LISTING}/generated" "${name}\n${ARGV${i}}")
    elseif(key MATCHES "^(_CMAKE_TEST_BUILD_DEPENDS|TIMEOUT_SIGNAL_(NAME|GRACE_PERIOD))$")
      string(APPEND words " GIVEN_${key} \"\${ARGV${i}}\"")
    endif()
    set(key "${ARGV${i}}")
  endforeach()
  cmake_language(EVAL CODE "_set_tests_properties(${words})")
endfunction()

function(discover_tests)
  set(words "")
  math(EXPR last "${ARGC} - 1")
  foreach(i RANGE ${last})
    set(target "${npuflow_target_of_${ARGV${i}}}")
    if(NOT target STREQUAL "" AND NOT EXISTS "${ARGV${i}}")
      add_test(${target}_NOT_BUILT ${target}_NOT_BUILT)
      return()
    endif()
    string(APPEND words " \"\${ARGV${i}}\"")
  endforeach()
  cmake_language(EVAL CODE "_discover_tests(${words})")
endfunction()

include("$ENV{NPUFLOW_LISTING}/programs.cmake")
file(WRITE "$ENV{NPUFLOW_LISTING}/generated" "")
subdirs("$ENV{NPUFLOW_TREE}")
file(WRITE "$ENV{NPUFLOW_LISTING}/spec" "${CTEST_RESOURCE_SPEC_FILE}")
file(WRITE "$ENV{NPUFLOW_LISTING}/action" "${CTEST_RESOURCE_ERROR_ACTION}")
execute_process(COMMAND /usr/bin/env -0 OUTPUT_FILE "$ENV{NPUFLOW_LISTING}/last-env")
"""
_CUSTOM = """
if(NOT EXISTS "$ENV{NPUFLOW_LISTING}/first-env")
  execute_process(COMMAND /usr/bin/env -0 OUTPUT_FILE "$ENV{NPUFLOW_LISTING}/first-env")
endif()
include("$ENV{NPUFLOW_TREE}/CTestCustom.cmake" OPTIONAL RESULT_VARIABLE npuflow_found)
if(NOT npuflow_found AND EXISTS "$ENV{NPUFLOW_TREE}/CTestCustom.ctest")
  file(GLOB_RECURSE npuflow_files "$ENV{NPUFLOW_TREE}/CTestCustom.ctest")
  foreach(npuflow_file IN LISTS npuflow_files)
    include("${npuflow_file}")
  endforeach()
endif()
file(WRITE "$ENV{NPUFLOW_LISTING}/before" "${CTEST_CUSTOM_PRE_TEST}")
file(WRITE "$ENV{NPUFLOW_LISTING}/after" "${CTEST_CUSTOM_POST_TEST}")
set(CTEST_CUSTOM_PRE_TEST "")  # CTest would run them, even to list the tests
set(CTEST_CUSTOM_POST_TEST "")
"""
_PLACEHOLDER = re.compile(r"(.+)_NOT_BUILT(?:-\w+)?")
_REFERENCE = re.compile(r'(?m)^\s*(subdirs|include|discover_tests)\(\s*(?:"([^"]*)"|([^\s)]+))')


@dataclass(frozen=True, slots=True, eq=False)
class ListedTest:
    name: str
    command: tuple[str, ...]
    """As the project wrote it. The program has not been looked for."""
    properties: Mapping[str, Any]
    defined_in: str
    search_path: str | None = None
    """CTest's own PATH, if the project's scripts have changed it."""
    selected: bool = True

    @property
    def cwd(self) -> Path:
        return Path(self.properties["WORKING_DIRECTORY"])

    @property
    def is_included(self) -> bool:
        """Whether a script added it, as those of gtest_discover_tests and its like do."""
        return not self.defined_in.endswith(TEST_FILE)

    @property
    def stands_for(self) -> str | None:
        """If this is a placeholder, the target whose tests it stands for."""
        match = self.command == (self.name,) and _PLACEHOLDER.fullmatch(self.name)
        return match[1] if match else None

    @property
    def has_fixtures(self) -> bool:
        return any(name.startswith("FIXTURES_") for name in self.properties)

    @property
    def required_files(self) -> list[str]:
        built = self.properties.get("GIVEN__CMAKE_TEST_BUILD_DEPENDS", "").split(";")
        return [*self.values("REQUIRED_FILES"), *filter(None, built)]

    @property
    def invalid_property(self) -> str:
        """CTest does not run a test with such a value, and leaves the value out of its listing."""
        for name in ("TIMEOUT_SIGNAL_NAME", "TIMEOUT_SIGNAL_GRACE_PERIOD"):
            if f"GIVEN_{name}" in self.properties and name not in self.properties:
                return f'{name} "{self.properties[f"GIVEN_{name}"]}" is not valid'
        return ""

    def values(self, name: str) -> Sequence[Any]:
        return self.properties.get(name) or ()


@frozen()
class TreeListing:
    tests: Sequence[ListedTest]
    """All of the tree's, selected or not."""
    spec_file: Path | None
    spec_test: str | None
    """The test that writes `spec_file`."""
    before: Sequence[str]
    """The commands of CTEST_CUSTOM_PRE_TEST."""
    after: Sequence[str]
    variables: Mapping[str, str | None]
    """What the project's scripts set in CTest's own environment, and so for every test."""


class TreeLister:
    def __init__(self, folder: Path, arguments: Arguments, tools: Tools, host: Host) -> None:
        ctest = shutil.which("ctest", path=host.environ.get("PATH"))
        if not ctest:
            raise InputError(
                "ctest is not on PATH. Install CMake 3.20 or later, which includes it."
            )
        self._command = [ctest, "--show-only=json-v1"]
        self._command += ["-C", arguments.config] if arguments.config else []
        self._folder = folder
        self._arguments = arguments
        self._tools = tools
        self._scratch = tools.new_path()
        self._env = {"NPUFLOW_TREE": str(folder), "NPUFLOW_LISTING": str(self._scratch)}
        self._variables: dict[str, str | None] = {}
        self._scratch.mkdir()
        (self._scratch / TEST_FILE).write_text(_WRAPPER)
        (self._scratch / "CTestCustom.cmake").write_text(_CUSTOM)

    async def read(self, programs: Mapping[str, str]) -> TreeListing:
        """`programs` maps the path of each executable to its target."""
        lines = (f"set([=[npuflow_target_of_{path}]=] {name})\n" for path, name in programs.items())
        (self._scratch / "programs.cmake").write_text("".join(lines), errors="surrogateescape")
        chosen = await self._tests(selection) if (selection := self._arguments.selection) else None
        tests = await self._tests(())
        if chosen is not None:
            tests = {n: replace(test, selected=n in chosen) for n, test in tests.items()}
        before, after = (list(filter(None, self._fact(n).split(";"))) for n in ("before", "after"))
        spec_test, _, generated = self._fact("generated").rpartition("\n")
        spec_file = generated or self._arguments.spec_file or self._fact("spec")
        spec_path = self._folder / spec_file if spec_file else None
        return TreeListing(
            list(tests.values()), spec_path, spec_test or None, before, after, self._variables
        )

    def _environment(self, name: str) -> dict[str, str]:
        settings = self._fact(name).split("\0")[:-1]
        (self._scratch / name).unlink(missing_ok=True)
        return dict(setting.partition("=")[::2] for setting in settings)

    def _fact(self, name: str) -> str:
        return _text(self._scratch / name)

    async def _tests(self, selection: Sequence[str]) -> dict[str, ListedTest]:
        try:
            output = await self._tools.output(
                [*self._command, *selection], self._scratch, self._env
            )
        except InputError as error:
            raise InputError(f"{self._folder}: the tests cannot be listed. {error}") from None
        # CTest and the project's scripts print their remarks around the listing.
        start = re.search(r'^\{\s*"backtraceGraph"', output, re.MULTILINE)
        listed = json.JSONDecoder().raw_decode(output, start.start())[0]["tests"] if start else ()
        defaults = {"RESOURCE_ERROR_ACTION": self._fact("action")} if self._fact("action") else {}
        first, last = self._environment("first-env"), self._environment("last-env")
        self._variables = {n: last.get(n) for n in first | last if first.get(n) != last.get(n)}
        shared = [n if value is None else f"{n}={value}" for n, value in self._variables.items()]
        search_path, tests = self._variables.get("PATH"), {}
        for test in listed:
            command = test.get("command") or [test["name"]]
            if command[0] == "/bin/sh" and "".join(command[1:2]).startswith("npuflow-"):
                _, key, file, *command = command
            else:  # `discover_tests` does not go through `add_test`
                key, file = repr((test["name"], command)), "discover_tests"
            properties = defaults | {each["name"]: each["value"] for each in test["properties"]}
            if shared:
                properties["ENVIRONMENT"] = [*shared, *properties.get("ENVIRONMENT", ())]
            tests[key] = ListedTest(test["name"], tuple(command), properties, file, search_path)
        return tests


def default_timeout_s(folder: Path) -> float:
    """What the CTest module sets for every test, or 0."""
    setting = re.search(r"(?m)^TimeOut: *(\d+)", _text(folder / "DartConfiguration.tcl"))
    return float(setting[1]) if setting else 0.0


def may_discover(folder: Path) -> bool:
    return any(_references(folder))


def has_silent_discovery(folder: Path) -> bool:
    """Whether a script may add tests after a build, with no placeholder to say so before it."""
    for script in (path for command, path in _references(folder) if command == "include"):
        text = _text(script)
        if "_NOT_BUILT" in text or "CTEST_CONFIGURATION_TYPE}.cmake" in text:
            continue
        if not script.exists() or re.search(r"(?i)\b(add_test|include)\s*\(", text):
            return True
    return False


def _references(folder: Path) -> Iterator[tuple[str, Path]]:
    for command, quoted, bare in _REFERENCE.findall(_text(folder / TEST_FILE)):
        path = folder / (quoted or bare)
        yield from _references(path) if command == "subdirs" else [(command, path)]


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
