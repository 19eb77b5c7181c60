"""The source for a CTest tree."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from npuflow.sources.source import Host, Listing, OpenedSuite, Source, one_entry_suite
from npuflow.sources.suite_file import field_types as kinds
from npuflow.suites.entry import Entry
from npuflow.suites.errors import InputError
from npuflow.suites.suite import Suite


class CTestEntry(BaseModel):
    """Makes a case of each test of a CTest tree."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    dir: kinds.Name = Field(description="The configured build folder.")
    args: kinds.Names = Field((), description="CTest's own arguments.")
    build: kinds.Flag = Field(True, description="False uses the tree as it is.")


class CTestSource(Source):
    looks_for = "a configured CMake build"
    entry_model = CTestEntry

    def locate(self, path: Path) -> Path | None:
        marks = ("CTestTestfile.cmake", "CMakeCache.txt")
        return path if any((path / mark).is_file() for mark in marks) else None

    def open(self, path: Path, options: Any, *, will_run: bool) -> OpenedSuite:
        return OpenedSuite(tree_suite(path))

    async def list_tests(self, entry: Entry, host: Host) -> Listing:
        from npuflow.sources.ctest.executor import CTestExecutor
        from npuflow.sources.ctest.project import CTestTree

        project = CTestTree(entry, host, _configured(entry.template.cwd / entry.settings.dir))
        executor = CTestExecutor(project)
        cases, cards = await project.first_cases(executor), project.catalog.cards
        return Listing(cases, executor, cards if cards != host.cards else None)


def tree_suite(folder: Path, args: Sequence[str] = (), *, build: bool = True) -> Suite:
    """The suite of `npuflow ctest`."""
    from npuflow.sources.ctest.arguments import parse_arguments
    from npuflow.sources.ctest.build_tools import read_cache

    folder = _configured(folder)
    words = parse_arguments(args, [Path.cwd(), folder]).words
    settings = CTestEntry.model_construct(dir=".", args=words, build=build)
    command = ["ctest", str(folder), *([] if build else ["--no-build"])]
    suite = one_entry_suite("ctest", settings, folder, command, ["--", *words] if words else [])
    sources = read_cache(folder).get("CMAKE_HOME_DIRECTORY")
    return replace(
        suite, source_folder=Path(sources) if sources and Path(sources).is_dir() else None
    )


def _configured(folder: Path) -> Path:
    if (folder / "CTestTestfile.cmake").is_file():
        return folder.resolve()
    if (folder / "CMakeCache.txt").is_file():
        raise InputError(
            f"{folder}: this tree has no tests, or CMake did not finish configuring it. "
            "The top CMakeLists.txt must call enable_testing()."
        )
    if (folder / "CMakeLists.txt").is_file():
        raise InputError(
            f"{folder}: this is a source folder, which is not configured. "
            f"Run `cmake -S {folder} -B build`, and name the build folder."
        )
    raise InputError(
        f"{folder}: this is not a configured CMake build folder. "
        f"Run `cmake -S SOURCE -B {folder}` first."
    )


SOURCE = CTestSource()
