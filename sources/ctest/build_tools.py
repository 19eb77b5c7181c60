"""What differs between Ninja and Make, and how a tree's cache chooses between them."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from npuflow.sources.ctest.targets import BuildTarget, Targets
from npuflow.sources.ctest.tools import Tools
from npuflow.suites.errors import InputError

CACHE_FILE = "CMakeCache.txt"
_STEP = "npuflow-step "
_LINK = re.compile(r': && (?:(?! && ).)* -o (?:"([^"]+)"|(\S+))')
_HARMLESS_STEP = re.compile(r"^:$|^cd |TEST_TARGET=|_discovery\.cmake|cmake_link_script")


class BuildTool:
    def __init__(self, cache: Mapping[str, str], config: str, tools: Tools) -> None:
        self.tree = Path(cache["CMAKE_CACHEFILE_DIR"])
        self.cmake = cache["CMAKE_COMMAND"]
        self.config = config
        """Empty unless the tree has several."""
        self._program = cache.get("CMAKE_MAKE_PROGRAM", "")
        self._tools = tools

    def regeneration(self) -> list[str]:
        """The command that runs CMake again if one of its inputs has changed."""
        raise NotImplementedError

    def build(self, targets: Iterable[BuildTarget], jobs: int, *, with_all: bool) -> list[str]:
        """The command that builds them side by side, and goes on after an error."""
        raise NotImplementedError

    def progress_file(self, log: Path) -> Path:
        """Where a build with this log adds a line for what it has made."""
        return log

    def linked(self, progress: str, targets: Targets) -> list[str]:
        """The programs that these lines show to be complete, with all their steps."""
        raise NotImplementedError

    async def default_targets(self, targets: Targets) -> set[str]:
        """Those that a plain build makes. The file API does not say."""
        raise NotImplementedError

    async def only_to_link(self, programs: Sequence[BuildTarget]) -> list[BuildTarget] | None:
        """Those that are sure to be linked, with no step around that but test discovery.

        None if all are known to be up to date.
        """
        raise NotImplementedError

    async def pending_commands(self, goals: Iterable[str]) -> list[str] | None:
        """What a build of them would run, or None if the tool cannot tell."""
        return None


class Ninja(BuildTool):
    @property
    def _manifest(self) -> str:
        return f"build-{self.config}.ninja" if self.config else "build.ninja"

    def regeneration(self) -> list[str]:
        return [self._program, "-f", self._manifest, self._manifest]

    def build(self, targets: Iterable[BuildTarget], jobs: int, *, with_all: bool) -> list[str]:
        goals = ["all"] if with_all else []
        goals += (target.name for target in targets)
        return [self._program, "-f", self._manifest, "-j", str(jobs), "-k", "0", *goals]

    def progress_file(self, log: Path) -> Path:
        return self.tree / ".ninja_log"  # unlike the output, it has only the steps that passed

    def linked(self, progress: str, targets: Targets) -> list[str]:
        files = re.findall(r"(?m)^\d+\t\d+\t\d+\t(.*)\t", progress)
        return list(filter(None, (targets.programs.get(str(self.tree / file)) for file in files)))

    async def default_targets(self, targets: Targets) -> set[str]:
        command = [self._program, "-f", self._manifest, "-t", "graph", "all"]
        labels = re.findall(r'\[label="(.*)"\]', await self._tools.output(command, self.tree))
        files = {os.path.normpath(f"{self.tree}/{n}" if n[:1] != "/" else n) for n in labels}
        suffix = f":{self.config}" if self.config else ""
        return {
            name
            for name, target in targets.items()
            if not files.isdisjoint(target.artifacts)
            or str(self.tree / target.folder / name) + suffix in files
        }

    async def only_to_link(self, programs: Sequence[BuildTarget]) -> list[BuildTarget] | None:
        commands = await self.pending_commands(program.name for program in programs)
        if commands == []:
            return None
        linked = {
            str(self.tree / (link[1] or link[2]))
            for command in commands or ()
            if (link := _LINK.match(command)) and _are_harmless(command.split(" && ")[2:])
        }
        return [program for program in programs if linked.issuperset(program.artifacts)]

    async def pending_commands(self, goals: Iterable[str]) -> list[str] | None:
        # Where CMake watches a glob, a dry run of the manifest itself ends at "Re-running CMake".
        wrapper = self._tools.new_path()
        wrapper.write_text(f"include {self._manifest}\n")
        command = [self._program, "-f", str(wrapper), "-n", "-v", *goals]
        try:
            output = await self._tools.output(command, self.tree, {"NINJA_STATUS": _STEP})
        except InputError:  # such as a missing source file, which the build will report
            return None
        return re.findall(f"(?m)^{_STEP}(.*)", output)


class Make(BuildTool):
    # The top Makefile builds one goal at a time. This one is what it runs for `all`.
    _RULES = "CMakeFiles/Makefile2"

    def regeneration(self) -> list[str]:
        return [self._program, "cmake_check_build_system"]

    def build(self, targets: Iterable[BuildTarget], jobs: int, *, with_all: bool) -> list[str]:
        goals = ["all"] if with_all else []
        goals += (str(Path(t.folder, "CMakeFiles", f"{t.name}.dir", "all")) for t in targets)
        return [self._program, "-f", self._RULES, "-j", str(jobs), "-k", *goals]

    def linked(self, progress: str, targets: Targets) -> list[str]:
        names = set(re.findall(r"(?m)Built target (\S+)$", progress))
        return sorted(names.intersection(targets.programs.values()))

    async def default_targets(self, targets: Targets) -> set[str]:
        text = (self.tree / self._RULES).read_text(encoding="utf-8", errors="surrogateescape")
        inputs: dict[str, list[str]] = {}
        for goal, needed in re.findall(r"(?m)^((?:.*/)?all): (.*/all)$", text):
            inputs.setdefault(goal, []).append(needed)
        goals = ["all"]
        for goal in goals:
            goals += inputs.pop(goal, ())
        return {Path(goal).parent.stem for goal in goals if goal.endswith(".dir/all")} & set(
            targets
        )

    async def only_to_link(self, programs: Sequence[BuildTarget]) -> list[BuildTarget] | None:
        """Make cannot say which of the programs that exist are out of date."""
        return [each for each in programs if not each.exists and self._only_links(each)]

    def _only_links(self, program: BuildTarget) -> bool:
        rules = self.tree / program.folder / "CMakeFiles" / f"{program.name}.dir" / "build.make"
        recipe = re.search(r'"Linking .*\n((?:\t.*\n)+)', rules.read_text(errors="replace"))
        return bool(recipe and _are_harmless(re.split(" && |\n\t", recipe[1].strip())))


def _are_harmless(steps: Iterable[str]) -> bool:
    return all(map(_HARMLESS_STEP.search, steps))


def read_cache(folder: Path) -> dict[str, str]:
    """The cache of the tree that `folder` lies in. A folder of installed tests has none."""
    for tree in (folder, *folder.parents):
        if (tree / CACHE_FILE).is_file():
            text = (tree / CACHE_FILE).read_text(encoding="utf-8", errors="surrogateescape")
            cache = dict(re.findall(r"(?m)^(CMAKE_\w+):\w+=(.*)$", text))
            return cache | {"location": str(tree)}
        if not (tree / "CMakeFiles").is_dir():
            break
    return {}


def chosen_config(cache: Mapping[str, str], asked: str) -> str:
    """The configuration as the tree spells it. It is empty for a tree that has only one."""
    if "Multi-Config" not in cache.get("CMAKE_GENERATOR", ""):
        return ""
    configs = cache.get("CMAKE_CONFIGURATION_TYPES", "").split(";")
    if config := next((name for name in configs if name.lower() == asked.lower()), ""):
        return config
    raise InputError(
        f"{cache['location']}: this tree has the configurations {', '.join(configs)}. "
        f"Choose one with CTest's -C, as in `-- -C {configs[0]}`."
    )


def build_tool(cache: Mapping[str, str], config: str, tools: Tools) -> BuildTool:
    tree, generator = Path(cache["location"]), cache.get("CMAKE_GENERATOR", "")
    home = cache.get("CMAKE_CACHEFILE_DIR")
    if not home or Path(home).resolve() != tree.resolve():
        raise InputError(
            f"{tree}: this tree was configured in {home or 'another place'}, so it cannot be built "
            "here. Configure it again, or use it as it is with --no-build."
        )
    if generator.startswith("Ninja"):
        return Ninja(cache, config, tools)
    if generator == "Unix Makefiles":
        return Make(cache, config, tools)
    raise InputError(
        f'{tree}: the generator "{generator}" is not supported. Use Ninja or Unix Makefiles, '
        "or build the tree yourself and pass --no-build."
    )
