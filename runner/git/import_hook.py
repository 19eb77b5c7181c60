"""Make Python import a worktree's code, where it would import the checkout's or an installed copy.

npuflow never imports this file. It is copied beside a worktree as sitecustomize.py, and put first
on PYTHONPATH. So every Python of the run loads it, and it may use only an old standard library.
"""

# pathlib is slow to import, and every Python of the run would pay for it.
# ruff: noqa: PTH110, PTH113, PTH117, PTH118, PTH119, PTH120, PTH123, PTH205, PTH208

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

HERE = os.path.dirname(__file__)


def _words(name: str) -> list[str]:
    with open(os.path.join(HERE, name), "rb") as file:
        return os.fsdecode(file.read()).split("\0")


def _is_in(path: str, folder: str) -> bool:
    return (path + "/").startswith(folder + "/")


def _is_installed(path: str) -> bool:
    return "/site-packages/" in path + "/" or "/dist-packages/" in path + "/"


class WorktreeFinder:
    """Asks the other finders, and then corrects their answer."""

    def __init__(self) -> None:
        # `rebuilt_for` is a file for whose sake the checkout's compiled modules are out of date.
        self.checkout, self.tree, self.rebuilt_for, *packages = _words("places")
        self.packages = {os.path.basename(path).partition(".")[0]: path for path in packages}
        self.originals = {self.tree: self.checkout}
        self.asking: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name in self.asking:  # another finder asks all the others too
            return None
        self.asking.add(name)
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)
        finally:
            self.asking.discard(name)
        if spec is None:
            return self._built_part(name, path or ())
        if not spec.origin or not spec.has_location:
            return spec
        if _is_installed(spec.origin):
            return self._for_installed(name, spec, spec.origin)
        twin = self.twin(spec.origin)
        if twin is None:
            return spec
        if os.path.exists(twin):
            return spec_from_file_location(name, twin)
        if not self._is_built(spec.origin):
            raise ModuleNotFoundError(f"No module named {name!r} at this commit", name=name)
        return self._borrowed(spec, spec.origin)

    def twin(self, path: str) -> str | None:
        """Its place in the worktree, if `path` is among the checkout's own files."""
        path = os.path.realpath(path)
        if not _is_in(path, self.checkout) or _is_in(path, os.path.dirname(self.tree)):
            return None
        for prefix in map(os.path.realpath, (sys.prefix, sys.base_prefix)):
            if _is_in(path, prefix) and not _is_in(self.checkout, prefix):
                return None
        return self.tree + path[len(self.checkout) :]

    def _for_installed(self, name: str, spec: ModuleSpec, origin: str) -> ModuleSpec | None:
        own = self.packages.get(name.partition(".")[0])
        if own is None or os.path.getctime(origin) > os.path.getctime(__file__):
            return spec  # it is another project's, or this run has installed it
        if "." in name:  # an editable install may keep its compiled modules there
            top = getattr(sys.modules.get(name.partition(".")[0]), "__file__", None) or ""
            return self._borrowed(spec, origin) if _is_in(top, own) else spec
        if os.path.isfile(own):
            return spec if spec.submodule_search_locations else spec_from_file_location(name, own)
        if not _is_copy(os.path.dirname(origin), own):
            return spec
        self.originals[own] = os.path.dirname(origin)
        return spec_from_file_location(name, os.path.join(own, "__init__.py"))

    def _built_part(self, name: str, path: Sequence[str]) -> ModuleSpec | None:
        """A module that the worktree's package lacks, because a build makes it."""
        folders = [
            original + folder[len(twin) :]
            for folder in path
            for twin, original in reversed(list(self.originals.items()))
            if _is_in(folder, twin)
        ]
        spec = PathFinder.find_spec(name, folders)
        if spec and spec.origin and spec.has_location and self._is_built(spec.origin):
            return self._borrowed(spec, spec.origin)
        return None

    def _is_built(self, file: str) -> bool:
        if not file.endswith(".py") or _is_version(file):
            return True
        place = os.path.relpath(os.path.realpath(file), self.checkout)
        return not _is_installed(file) and place not in _words("tracked")

    def _borrowed(self, spec: ModuleSpec, origin: str) -> ModuleSpec:
        if not self.rebuilt_for or _is_version(origin):
            return spec
        refusal = (
            f"the tests import {origin}, which was not built from this commit's "
            f"{self.rebuilt_for}. Give the suite a `prepare` that builds it in the worktree"
        )
        with open(os.path.join(HERE, "refusal"), "wb") as file:  # the test may catch the error
            file.write(os.fsencode(refusal))
        raise ImportError(refusal, name=spec.name)


def _is_version(file: str) -> bool:
    return os.path.basename(file) in ("version.py", "_version.py", "__version__.py")


def _is_copy(installed: str, own: str) -> bool:
    """A project may have a folder that merely has the name of a library, such as triton/."""
    names = {name for name in os.listdir(installed) if name.endswith(".py") or "." not in name}
    names = {name for name in names if name != "__pycache__" and not _is_version(name)}
    return 2 * len(names.intersection(os.listdir(own))) > len(names)


def _install() -> None:
    finder = WorktreeFinder()
    sys.meta_path.insert(0, finder)
    # pytest loads plugins straight from sys.path, so the worktree must come first there too.
    for entry in [entry for entry in sys.path if os.path.isabs(entry) and not _is_installed(entry)]:
        if twin := finder.twin(entry):
            sys.path.insert(sys.path.index(entry), twin)


def _load_the_hidden_one() -> None:
    """The Python may have a sitecustomize.py of its own."""
    others = [entry for entry in sys.path if not entry.endswith(os.path.basename(HERE))]
    spec = PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _install()
    _load_the_hidden_one()
