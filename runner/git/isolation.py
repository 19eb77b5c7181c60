"""Make the commands of a run in a worktree use that commit's code, and not the checkout's."""

import os
import re
import shlex
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

from npuflow.runner.git.build_inputs import changed_build_input
from npuflow.runner.git.commands import as_text, git
from npuflow.suites.case import Case, Step
from npuflow.suites.entry import Entry
from npuflow.suites.frozen import frozen
from npuflow.suites.suite import Suite

_PRIVATE = ".npuflow-worktree"

# These caches may know a kernel by its name, and would hand out another commit's build of it.
_COMPILE_CACHES = (
    *("TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUPY_CACHE_DIR"),
    *("PYTORCH_KERNEL_CACHE_PATH", "NUMBA_CACHE_DIR", "TILELANG_CACHE_DIR", "DG_JIT_CACHE_DIR"),
    *("FLASHINFER_WORKSPACE_BASE", "ASCEND_CACHE_PATH", "TRITON_HOME"),
)
_ANOTHER_COMPILE_CACHE = re.compile(r"(JIT|KERNEL|COMPIL|BUILD).*CACHE|CACHE.*(JIT|KERNEL)|JIT_DIR")
# These folders of ~/.cache hold downloads, or go by content. They stay shared.
_SHARED_CACHES = (
    *("huggingface", "modelscope", "torch/hub", "pip", "uv", "pypoetry", "ccache", "sccache"),
    *("bazel", "bazelisk", "ms-playwright"),
)
_NOT_MOVED = re.compile(r"HOME|PWD|OLDPWD|NPUFLOW_.*")
_SETS_PYTHONPATH = re.compile(r"(?<![\w${-])PYTHONPATH=(?=(?P<value>[^\s;&|)])?)")
_INSTALLS = re.compile(r"\b(pip\d*|uv|poetry|virtualenv)\b|-m\s*venv")


@frozen()
class WorktreeIsolation:
    checkout: Path
    tree: Path

    @property
    def _private(self) -> Path:
        return self.tree.parent / _PRIVATE

    def create(self) -> None:
        """Write what `import_hook` reads."""
        self._private.mkdir()
        rebuilt_for = changed_build_input(self.checkout, self.tree)
        packages = (str(self.tree / path) for path in _packages(_python_files(self.tree)))
        places = (str(self.checkout), str(self.tree), rebuilt_for, *packages)
        for name, words in (("places", places), ("tracked", _python_files(self.checkout))):
            (self._private / name).write_bytes(os.fsencode("\0".join(words)))
        hook = Path(__file__).with_name("import_hook.py")
        shutil.copyfile(hook, self._private / "sitecustomize.py")

    def environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        """What every command of a new run starts from."""
        (self._private / "refusal").unlink(missing_ok=True)
        shared = Path(environ.get("XDG_CACHE_HOME") or Path(environ.get("HOME", "/"), ".cache"))
        own = self._cache("XDG_CACHE_HOME")
        for name in _SHARED_CACHES:
            if (shared / name).exists() and not os.path.lexists(own / name):
                (own / name).parent.mkdir(exist_ok=True)
                (own / name).symlink_to(shared / name)
        unset = dict.fromkeys((*_COMPILE_CACHES, "XDG_CACHE_HOME", "PYTHONPATH"), "")
        return self._variables(unset | dict(environ))

    def borrow(self, path: Path) -> None:
        """Link to a file of the checkout that git does not track, unless the worktree has one."""
        if (twin := self._twin(path)) and not os.path.lexists(twin):
            twin.parent.mkdir(parents=True, exist_ok=True)
            twin.symlink_to(path)

    def borrow_environments(self, folder: Path, prepare: Sequence[str] = ()) -> None:
        """The virtual environments at the top, and in the twin of this folder of the worktree.

        If `prepare` is still to come, it gets only those that it uses and would not change.
        """
        commands = "\n".join(prepare)
        for own in {self.checkout, self.checkout / os.path.relpath(folder, self.tree)}:
            for environment in (marker.parent for marker in own.glob("*/pyvenv.cfg")):
                is_used = f"{environment.name}/bin/" in commands and not _INSTALLS.search(commands)
                if is_used or not prepare:
                    self.borrow(environment)

    def refusal(self) -> str | None:
        """Why a command of the run could not be given this commit's code."""
        with suppress(FileNotFoundError):
            return as_text(os.fsdecode((self._private / "refusal").read_bytes()))
        return None

    def suite(self, suite: Suite) -> Suite:
        entries = tuple(map(self._entry, suite.entries))
        prepare = tuple(map(self._command, suite.prepare))
        return replace(suite, cases=self.cases(suite.cases), entries=entries, prepare=prepare)

    def cases(self, cases: Iterable[Case]) -> tuple[Case, ...]:
        return tuple(map(self._case, cases))

    def _case(self, case: Case) -> Case:
        def moved(steps: Iterable[Step]) -> tuple[Step, ...]:
            return tuple(replace(step, command=self._command(step.command)) for step in steps)

        case = replace(case, cwd=Path(self._moved(str(case.cwd))), env=self._variables(case.env))
        return replace(
            case, build=moved(case.build), run=moved(case.run), verify=moved(case.verify)
        )

    def _entry(self, entry: Entry) -> Entry:
        overrides = tuple(
            replace(o, changes={**o.changes, "env": self._variables(o.changes["env"])})
            if "env" in o.changes
            else o
            for o in entry.overrides
        )
        args = tuple(map(self._moved, entry.settings.args))
        settings = entry.settings.model_copy(update={"args": args})
        template = self._case(entry.template)
        return replace(entry, template=template, overrides=overrides, settings=settings)

    def _variables(self, variables: Mapping[str, str]) -> dict[str, str]:
        return {name: self._value(name, value) for name, value in variables.items()}

    def _value(self, name: str, value: str) -> str:
        is_another_cache = _ANOTHER_COMPILE_CACHE.search(name) and value.startswith(("/", "~", "$"))
        if name in (*_COMPILE_CACHES, "XDG_CACHE_HOME") or is_another_cache:
            return str(self._cache(name))
        if _NOT_MOVED.fullmatch(name):
            return value
        if name not in ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH"):
            return self._moved(value)
        # The twin goes first although it may not exist yet, since `prepare` or a build can make it.
        folders = [str(self._private)] if name == "PYTHONPATH" else []
        for folder in value.split(":") if value else ():
            twin = self._twin(Path(folder)) if name != "PYTHONPATH" else None
            folders += (str(twin), folder) if twin else (folder,)
        return ":".join(folders)

    def _command(self, text: str) -> str:
        """Move its paths, and put the import hook first in any PYTHONPATH that it sets."""
        hook = shlex.quote(str(self._private))
        return _SETS_PYTHONPATH.sub(
            lambda found: found[0] + hook + (":" if found["value"] else ""), self._moved(text)
        )

    def _moved(self, text: str) -> str:
        """With each full path into the checkout changed to the worktree, if that has the file."""

        def moved(found: re.Match[str]) -> str:
            twin = self._twin(Path(found[0]))
            return str(twin) if twin and twin.exists() and not twin.is_symlink() else found[0]

        if str(self.checkout) not in text:
            return text
        path = rf"(?<![\w./-]){re.escape(str(self.checkout))}(/[\w./@+-]*)?(?![\w.-])"
        return re.sub(path, moved, text)

    def _twin(self, path: Path) -> Path | None:
        if not path.is_relative_to(self.checkout) or path.is_relative_to(self.tree.parent):
            return None
        return self.tree / path.relative_to(self.checkout)

    def _cache(self, variable: str) -> Path:
        folder = self._private / "caches" / variable.lower()
        folder.mkdir(parents=True, exist_ok=True)
        return folder


def isolation_of(folder: Path) -> WorktreeIsolation | None:
    """None unless `folder` is in a worktree that `check_out` made, or in a folder beside it."""
    for parent in folder.parents:
        with suppress(OSError):
            checkout, tree, *_ = (parent / _PRIVATE / "places").read_bytes().split(b"\0")
            return WorktreeIsolation(Path(os.fsdecode(checkout)), Path(os.fsdecode(tree)))
    return None


def _python_files(top: Path) -> list[str]:
    return git(top, "ls-files", "-z", "--recurse-submodules", "--", "*.py").split("\0")


def _packages(files: Iterable[str]) -> list[PurePosixPath]:
    """What an install of the project could hold. The nearest to the top come last, and so win."""
    paths = [PurePosixPath(name) for name in files if name.count("/") <= 3]
    folders = {path.parent for path in paths if path.name == "__init__.py"}
    modules = (path for path in paths if str(path.parent) in (".", "src") and path.name)
    outermost = (path for path in (*folders, *modules) if path.parent not in folders and path.name)
    return sorted(outermost, key=lambda path: -len(path.parts))
