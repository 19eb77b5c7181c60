"""A command in a worktree uses that commit's code, wherever the checkout's has been installed."""

import os
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest
from git_repos import commit_all

from npuflow.runner.git.checkout import check_out
from npuflow.runner.git.isolation import isolation_of
from npuflow.suites.case import Case, Step

FINDER = """
import sys
from importlib.machinery import PathFinder
class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        return PathFinder.find_spec(name, [{!r}]) if name == "ops" else None
sys.meta_path.append(Finder)
"""


class Project:
    """The checkout is at "new", and the worktree at "old"."""

    def __init__(self, root, **changed):
        self.root, self.top = root, root / "top"
        old = {
            "src/ops/__init__.py": "",
            "src/ops/add.py": "AGE = 'old'",
            "add.cu": "",
            "run.sh": "",
        }
        new = {"src/ops/add.py": "AGE = 'new'", "src/ops/later.py": "", **changed}
        self.commit, _ = commit_all(self.top, [("main", old, ()), ("main", new, ())])
        venv.create(self.top / ".venv", symlinks=True)
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": self.top / ".venv"}))

    def install(self, how):
        source = self.top / "src"
        if how == "path":
            (self.site / "ops.pth").write_text(str(source))
        elif how == "finder":
            (self.site / "ops_finder.py").write_text(FINDER.format(str(source)))
            (self.site / "ops.pth").write_text("import ops_finder")
        else:
            shutil.copytree(source / "ops", self.site / "ops")
        self.tree = check_out(self.top, self.commit, self.root / "results", print)
        self.isolation = isolation_of(self.tree)
        self.isolation.borrow_environments(self.tree)
        return self

    def python(self, code):
        env = self.isolation.environment(os.environ)
        command = [".venv/bin/python", "-c", code]
        done = subprocess.run(command, cwd=self.tree, env=env, capture_output=True, text=True)
        return (done.stdout + done.stderr).splitlines()[-1]


@pytest.mark.parametrize("how", ["path", "finder", "copy"])
def test_an_installed_package_gives_way_to_the_commit_s_own(tmp_path, how):
    project = Project(tmp_path).install(how)
    assert project.python("import ops.add; print(ops.add.AGE)") == "old"
    assert project.python("import ops.later").startswith("ModuleNotFoundError")


@pytest.mark.parametrize(
    "start",
    ["PYTHONPATH=tests", "PYTHONPATH=", "export PYTHONPATH='a b';", 'env "PYTHONPATH=$PWD"'],
)
def test_it_gives_way_to_a_command_that_sets_its_own_pythonpath_too(tmp_path, start):
    project = Project(tmp_path).install("path")
    step = Step("run", f"{start} .venv/bin/python -c 'import ops.add; print(ops.add.AGE)'")
    (case,) = project.isolation.cases([Case("add", project.tree, run=(step,))])
    env = project.isolation.environment(os.environ)
    said = subprocess.check_output(case.run[0].command, shell=True, cwd=case.cwd, env=env)
    assert said == b"old\n"


@pytest.mark.parametrize(
    ("changed", "is_refused"),
    [
        ({"pyproject.toml": "[tool.npuflow]", "CHANGES.txt": "", ".github/ci.json": ""}, False),
        ({"add.cu": "new"}, True),
        ({"pyproject.toml": "[tool.scikit-build]\ncmake.args = ['-DFAST=1']"}, True),
    ],
)
def test_a_built_module_is_borrowed_only_if_its_sources_are_the_same(tmp_path, changed, is_refused):
    project = Project(tmp_path, **changed).install("path")
    (project.top / "src/ops/built.py").touch()
    said = project.python(
        "try: import ops.built\nexcept ImportError: print('no')\nelse: print('yes')"
    )
    assert said == ("no" if is_refused else "yes")
    assert (min(changed) in (project.isolation.refusal() or "")) == is_refused


@pytest.mark.parametrize(
    ("prepare", "is_lent"),
    [(".venv/bin/python setup.py build_ext -i", True), (".venv/bin/pip install -e .", False)],
)
def test_prepare_may_use_the_checkout_s_environment_but_not_change_it(tmp_path, prepare, is_lent):
    project = Project(tmp_path).install("path")
    (project.tree / ".venv").unlink()
    project.isolation.borrow_environments(project.tree, [prepare])
    assert (project.tree / ".venv").exists() == is_lent


def test_a_python_s_own_sitecustomize_still_runs(tmp_path):
    project = Project(tmp_path).install("path")
    own = tmp_path / "custom"
    own.mkdir()
    (own / "sitecustomize.py").write_text("import os; os.environ['CUSTOM'] = 'yes'")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(own))
        assert project.python("import os; print(os.environ['CUSTOM'])") == "yes"


def test_compile_caches_are_the_worktree_s_own_and_downloads_stay_shared(tmp_path):
    project = Project(tmp_path).install("path")
    (tmp_path / ".cache" / "huggingface").mkdir(parents=True)
    given = {"HOME": str(tmp_path), "TRITON_CACHE_DIR": "/shared", "OUR_JIT_CACHE": "/shared"}
    environ = project.isolation.environment(given | {"DATA": "/shared"})
    for name in ("TRITON_CACHE_DIR", "OUR_JIT_CACHE", "TORCH_EXTENSIONS_DIR", "XDG_CACHE_HOME"):
        assert Path(environ[name]).is_relative_to(project.tree.parent)
    downloads = Path(environ["XDG_CACHE_HOME"], "huggingface")
    assert downloads.resolve() == tmp_path / ".cache" / "huggingface"
    assert (environ["HOME"], environ["DATA"]) == (str(tmp_path), "/shared")


def test_a_full_path_into_the_checkout_leads_to_the_worktree_if_that_has_the_file(tmp_path):
    project = Project(tmp_path).install("path")
    top, tree = project.top, project.tree
    run = Step("run", f"sh {top}/run.sh {top}/weights {top}2/run.sh")
    (moved,) = project.isolation.cases([Case("a", top, run=(run,), env={"SOURCE": f"{top}/src"})])
    assert moved.run[0].command == f"sh {tree}/run.sh {top}/weights {top}2/run.sh"
    assert (moved.cwd, moved.env) == (tree, {"SOURCE": f"{tree}/src"})
