"""A build tree's targets, from CMake's file API, and which of them a test names."""

import json
import os
import re
from collections.abc import Container, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from npuflow.sources.ctest.listing import ListedTest
from npuflow.suites.frozen import frozen

_API = Path(".cmake/api/v1")
_CLIENT = "client-npuflow"
_SEPARATORS = re.compile(r"""[\s=:;,'"|&<>()]+""")
_LIBRARY_VERSION = re.compile(r"(?<=\.so)[.\d]+$")


@frozen()
class BuildTarget:
    name: str
    kind: str
    """CMake's word, such as EXECUTABLE or UTILITY."""
    folder: str
    """Relative to the tree, if it lies inside."""
    artifacts: tuple[str, ...]
    generated: tuple[str, ...]
    """The outputs of its custom commands."""
    dependencies: tuple[str, ...]
    steps: int
    """How many files it compiles, and at least 1."""

    @property
    def exists(self) -> bool:
        return any(Path(path).exists() for path in self.artifacts)


@frozen()
class Needs:
    targets: tuple[str, ...] = ()
    whole_build: bool = False


class Targets(dict[str, BuildTarget]):
    def __init__(self, targets: Iterable[BuildTarget] = ()) -> None:
        super().__init__((target.name, target) for target in targets)
        self._by_artifact = {path: t.name for t in self.values() for path in t.artifacts}

    def with_dependencies(self, names: Iterable[str], known: Container[str] = ()) -> list[str]:
        """Less the `known` ones, whose dependencies are known too."""
        found = [name for name in dict.fromkeys(names) if name not in known]
        seen = set(found)
        for name in found:
            new = [n for n in self[name].dependencies if n not in seen and n not in known]
            found += new
            seen.update(new)
        return found

    def only(self, names: Iterable[str]) -> "Targets":
        return Targets(self[name] for name in names)

    @cached_property
    def programs(self) -> dict[str, str]:
        """The executables' targets, by path."""
        return {p: name for p, name in self._by_artifact.items() if self[name].kind == "EXECUTABLE"}

    def needed_by(self, test: ListedTest) -> Needs:
        """Those whose files stand in the test's command, its variables or its required files.

        If its command names none, the test may use anything.
        """
        in_command = self._in(test.command, test)
        variables = (*test.values("ENVIRONMENT"), *test.values("ENVIRONMENT_MODIFICATION"))
        others = self._in((*variables, *test.required_files), test)
        return Needs(tuple(dict.fromkeys(in_command + others)), whole_build=not in_command)

    def discoverer_of(self, test: ListedTest) -> str | None:
        """The executable that had to be built before the test could be listed."""
        if name := test.stands_for:
            return name if name in self else None
        if not test.is_included:
            return None
        programs = [n for n in self._in(test.command, test) if self[n].kind == "EXECUTABLE"]
        # A launcher may be a target too. The file that lists the tests is named for the right one.
        file = Path(test.defined_in).name
        return max(programs, key=lambda n: len(n) if file.startswith(n) else 0, default=None)

    def _in(self, words: Iterable[str], test: ListedTest) -> tuple[str, ...]:
        cwd = test.properties["WORKING_DIRECTORY"]
        paths = (
            _LIBRARY_VERSION.sub("", os.path.normpath(part if part[0] == "/" else f"{cwd}/{part}"))
            for word in words
            for part in dict.fromkeys((word, word.partition("=")[2], *_SEPARATORS.split(word)))
            if part
        )
        return tuple(dict.fromkeys(filter(None, map(self._by_artifact.get, paths))))


def ask_for_targets(tree: Path) -> None:
    """From now on, CMake describes the targets whenever it generates this tree."""
    query = tree / _API / "query" / _CLIENT / "codemodel-v2"
    query.parent.mkdir(parents=True, exist_ok=True)
    query.touch()


def read_targets(tree: Path, config: str) -> Targets | None:
    """None if CMake has not answered yet."""
    replies = tree / _API / "reply"

    def read(name: str) -> Any:
        return json.loads((replies / name).read_text(encoding="utf-8", errors="surrogateescape"))

    try:
        index = read(max(path.name for path in replies.glob("index-*.json")))
        model = read(index["reply"][_CLIENT]["codemodel-v2"]["jsonFile"])
        configs = model["configurations"]
        listed = next((c for c in configs if c["name"] == config), configs[0])["targets"]
        names = {target["id"]: target["name"] for target in listed}
        return Targets(_target(read(each["jsonFile"]), model["paths"], names) for each in listed)
    except (OSError, ValueError, KeyError):
        return None


def _target(reply: Any, roots: Mapping[str, str], names: Mapping[str, str]) -> BuildTarget:
    def absolute(path: str, root: str) -> str:
        return os.path.normpath(Path(roots[root], path))

    sources = reply.get("sources", ())
    rules = (absolute(each["path"], "source") for each in sources if each["path"].endswith(".rule"))
    needed = (names.get(each["id"]) for each in reply.get("dependencies", ()))
    return BuildTarget(
        name=reply["name"],
        kind=reply["type"],
        folder=reply["paths"]["build"],
        artifacts=tuple(absolute(each["path"], "build") for each in reply.get("artifacts", ())),
        generated=tuple(rule.removesuffix(".rule") for rule in rules if "/CMakeFiles/" not in rule),
        dependencies=tuple(filter(None, needed)),
        steps=sum("compileGroupIndex" in each for each in sources) or 1,
    )
