"""Whether what was compiled in a checkout also fits another commit."""

import re
from pathlib import Path
from typing import Any

from npuflow.runner.git.commands import git
from npuflow.runner.git.edits import changed_tracked_files

# Any other file may go into a compiled module.
_NO_INPUT = re.compile(
    r"""(^|/)(\.[^/]+|docs?)/ | (^|/)(\.[^/]+|LICENSE[^/]*|tox\.ini|pytest\.(ini|toml))$
    | (?<!setup)\.py$ | (?<!CMakeLists)\.txt$
    | \.(pyi|md|rst|ipynb|sh|ya?ml|json|csv|lock|png|jpg|svg|html|css)$""",
    re.VERBOSE,
)
_OTHER_TOOLS = {"npuflow", "pytest", "ruff", "mypy", "pyright", "black", "isort", "coverage", "tox"}


def changed_build_input(checkout: Path, tree: Path) -> str:
    """A file that differs between the two, and that a build may read. Empty if there is none."""
    commit = git(tree, "rev-parse", "HEAD")
    committed = git(checkout, "diff", "--name-only", "-z", "--no-renames", commit, "HEAD", "--")
    for name in (*committed.split("\0"), *changed_tracked_files(checkout)):
        if name.endswith("pyproject.toml"):
            if _build_settings(checkout / name) != _build_settings(tree / name):
                return name
        elif name and not _NO_INPUT.search(name):
            return name
    return ""


def _build_settings(path: Path) -> tuple[Any, dict[str, Any]]:
    import tomllib  # off the path to the first case

    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        settings = {}
    tools = {
        name: own for name, own in settings.get("tool", {}).items() if name not in _OTHER_TOOLS
    }
    return settings.get("build-system"), tools
