"""Find what makes a suite need one session: its own run loop, or a gate that no controller can
judge. A gate is any code that may judge the run, or write a report of it, after the last test.
"""

from __future__ import annotations

import inspect
import os
import re
import shlex
import sys
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, Iterator, Sequence

import pytest

from .portability import is_portable, source_of
from .recording import REPORTING_HOOKS

_END_HOOKS = ("pytest_sessionfinish", "pytest_terminal_summary")
_RUN_HOOKS = re.compile(r"pytest_(runtest_(?!log)|fixture_|pyfunc_)")
_JUDGES_OR_WRITES = re.compile(r"\b(assert|raise|fail|_?exit|open|write_text|dump)\b")
_REMOVES_FILES = re.compile(r"\b(rmtree|unlink|os\.remove|rm -r?f|write_text)\b|open\(.*[\"']w")
_KNOWS_OF_WORKERS = re.compile(r"workerinput|PYTEST_XDIST_WORKER|is_xdist_|xdist_worker_id")
_A_WORKER = r"(workerinput|XDIST_WORKER|is_xdist_|worker_id)"
_SKIPS_IN_A_WORKER = re.compile(
    rf"(?s){_A_WORKER}.{{0,200}}(skip|ignore|pytest_deselected)|(skip|ignore).{{0,100}}{_A_WORKER}"
)
_SETS_STATUS = re.compile(r"\.(exitstatus|testsfailed) *[+|]?=[^=]|pytest\.exit\(")
_INI_KEY = re.compile(r"""addini\(\s*["'](\w+)""")
_OPTION = re.compile(r"""["'](--[a-z][\w-]*)["']""")


class Gates:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        plugins = (plugin for plugin, _ in config.pluginmanager.list_plugin_distinfo())
        self._early = {id(each) for each in config.pluginmanager.get_plugins()}
        """A controller has only the plugins that are there before collection."""
        self._entry_points = {_package_of(plugin) for plugin in plugins}

    def reason(self, items: Sequence[pytest.Item], taken_loops: Sequence[Any]) -> str:
        """Why the suite must be one session, if it must. Before collection there are no `items`."""
        for each in (*taken_loops, *self._loops()):
            return f"{self._name(each.function)} replaces pytest's run loop"
        return next(self._reasons(items), "")

    def may_use_cards(self) -> bool:
        """Whether a hook of the suite may ask for a card as the session ends."""
        hooks = (each for each in self._end_hooks() if not self._is_installed(each.function))
        return not all(is_portable(each.function) for each in hooks)

    def take_loops(self) -> list[Any]:
        """Take the suite's own run loops off their hook, and return them in pytest's order."""
        loops = self._loops()
        for each in loops:
            self._config.hook.pytest_runtestloop._remove_plugin(each.plugin)
        return loops[::-1]

    def leave_to_the_controller(self, names: Sequence[str] = _END_HOOKS) -> None:
        """Plain pytest calls these hooks once, with all the reports, so a worker must not."""
        for name in names:
            for each in self._hooks(name):
                is_ours_to_move = name in _END_HOOKS or not self._is_installed(each.function)
                is_there = id(each.plugin) in self._early and not self._gathers(each)
                if is_ours_to_move and is_there and is_portable(each.function):
                    getattr(self._config.hook, name)._remove_plugin(each.plugin)

    def leave_to_the_workers(self) -> None:
        """Likewise for the hooks that hear reports, and that need the tests' own process."""
        for name in REPORTING_HOOKS:
            for each in self._hooks(name):
                if self._is_installed(each.function) or is_portable(each.function):
                    continue
                if not _KNOWS_OF_WORKERS.search(source_of(inspect.getmodule(each.function))):
                    getattr(self._config.hook, name)._remove_plugin(each.plugin)

    def _reasons(self, items: Sequence[pytest.Item]) -> Iterator[str]:
        if self._config.pluginmanager.has_plugin("stepwiseplugin"):
            yield "--stepwise needs one order for all tests"
        fixtures = _fixtures_of(items)
        for each in self._end_hooks():
            if self._gathers(each) or not self._is_in_use(each, fixtures):
                continue
            if id(each.plugin) not in self._early:
                yield f"{self._name(each.function)} is loaded only as the tests are collected"
            elif not (self._hears_only_reports(each) or is_portable(each.function)):
                yield f"{self._name(each.function)} may use what the tests leave in their process"
        for each in (*self._hooks("pytest_configure"), *self._hooks("pytest_sessionstart")):
            if not self._is_installed(each.function):
                source = source_of(each.function)
                if _REMOVES_FILES.search(source) and not _KNOWS_OF_WORKERS.search(source):
                    yield f"{self._name(each.function)} would clear files as each worker starts"
        for fixture in fixtures:
            if fixture.scope not in ("session", "package") or self._is_installed(fixture.func):
                continue
            if _JUDGES_OR_WRITES.search(self._teardown_of(fixture.func)):
                yield f"the teardown of {self._name(fixture.func)} may judge all the tests"
        for module in _modules_of(self._config, items):
            if _SKIPS_IN_A_WORKER.search(source_of(module)):
                path = os.path.relpath(module.__file__, self._config.rootpath)
                yield f"{path} may skip tests in a worker"

    def _teardown_of(self, function: Any) -> str:
        """Its source, with that of the suite's own functions and methods that it calls."""
        source = source_of(function)
        source = source if "addfinalizer" in source else source.partition("yield")[2]
        names = getattr(inspect.unwrap(function), "__globals__", {})
        owners = [each for each in names.values() if issubclass(type(each), (type, ModuleType))]
        for name in set(re.findall(r"\w+", source)):
            for called in (names.get(name), *(vars(owner).get(name) for owner in owners)):
                if type(called) is FunctionType and self._is_the_suites(called):
                    source += source_of(called)
        return source

    def _is_the_suites(self, function: Any) -> bool:
        return (
            not self._is_installed(function) and self._config.rootpath in _file_of(function).parents
        )

    def _hooks(self, name: str) -> list[Any]:
        """Those of the suite and of its plugins."""
        hook = getattr(self._config.hook, name, None)
        own = ("_pytest", "xdist", __package__)
        listeners = hook.get_hookimpls() if hook else ()
        return [each for each in listeners if _package_of(each.function) not in own]

    def _loops(self) -> list[Any]:
        return [each for each in self._hooks("pytest_runtestloop") if not _is_wrapper(each)]

    def _end_hooks(self) -> Iterator[Any]:
        for name in _END_HOOKS:
            yield from self._hooks(name)
        yield from filter(_is_wrapper, self._hooks("pytest_runtestloop"))
        for each in self._hooks("pytest_unconfigure"):  # most of these only clean up
            is_own = not self._is_installed(each.function)
            if is_own and _JUDGES_OR_WRITES.search(source_of(each.function)):
                yield each

    def _of_same_plugin(self, name: str, hook: Any) -> list[Any]:
        if self._is_installed(hook.function):
            package = _package_of(hook.function)
            return [each for each in self._hooks(name) if _package_of(each.function) == package]
        file = _file_of(hook.function)
        return [each for each in self._hooks(name) if _file_of(each.function) == file]

    def _gathers(self, hook: Any) -> bool:
        """Whether its plugin exchanges data with the workers itself."""
        source = source_of(inspect.getmodule(hook.function))
        if self._is_installed(hook.function) and "def pytest_configure_node" in source:
            return True
        return bool(self._of_same_plugin("pytest_testnodedown", hook))

    def _hears_only_reports(self, hook: Any) -> bool:
        """Whether it belongs to an object that its plugin made for a controller."""
        names = dir(hook.plugin)
        if inspect.ismodule(hook.plugin) or "pytest_runtest_logreport" not in names:
            return False
        makers = self._of_same_plugin("pytest_configure", hook)
        knows_of_workers = any(_KNOWS_OF_WORKERS.search(source_of(e.function)) for e in makers)
        return knows_of_workers and not any(map(_RUN_HOOKS.match, names))

    def _is_in_use(self, hook: Any, fixtures: Sequence[Any]) -> bool:
        """pytest loads every installed plugin. Most do nothing until an option or fixture asks."""
        if not self._is_installed(hook.function):
            return True
        package = _package_of(hook.function)
        if any(_package_of(fixture.func) == package for fixture in fixtures):
            return True
        if _SETS_STATUS.search(source_of(hook.function)):
            return True
        adders = self._of_same_plugin("pytest_addoption", hook)
        sources = "".join(source_of(inspect.getmodule(each.function)) for each in adders)
        if not sources:
            return not re.search(r"\bfixture\b", source_of(inspect.getmodule(hook.function)))
        configured = vars(self._config).get("_inicfg", vars(self._config).get("inicfg", ()))
        if any(name in configured for name in _INI_KEY.findall(sources)):
            return True
        words = [*self._config.invocation_params.args, *self._config.getini("addopts")]
        words += shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))
        given = {str(word).partition("=")[0] for word in words} & set(_OPTION.findall(sources))
        return any(not re.search(r"-(no|skip|disable)\b", option) for option in given)

    def _is_installed(self, function: Any) -> bool:
        file = _file_of(function)
        if file.name == "conftest.py" or file.name.startswith("test_"):
            return False
        is_in_site = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
        return is_in_site or _package_of(function) in {"_pytest", *self._entry_points}

    def _name(self, function: Any) -> str:
        where = _package_of(function)
        if not self._is_installed(function):
            where = os.path.relpath(_file_of(function), self._config.rootpath)
        return f"{getattr(function, '__name__', 'a hook')} in {where}"


def reads_worker_id(config: pytest.Config, items: Sequence[pytest.Item]) -> bool:
    """Whether a test file, or a conftest.py, asks which of xdist's workers it is in."""
    sources = map(source_of, _modules_of(config, items))
    return any(_KNOWS_OF_WORKERS.search(source) or "worker_id" in source for source in sources)


def _modules_of(config: pytest.Config, items: Sequence[pytest.Item]) -> list[Any]:
    firsts = {item.path: item for item in items}.values()
    modules = [getattr(item, "module", None) for item in firsts]
    return [module for module in (*config.pluginmanager._conftest_plugins, *modules) if module]


def _fixtures_of(items: Sequence[pytest.Item]) -> list[Any]:
    infos = {id(info): info for info in (getattr(i, "_fixtureinfo", None) for i in items) if info}
    found = (each[-1] for info in infos.values() for each in info.name2fixturedefs.values() if each)
    return list(dict.fromkeys(found))


def _is_wrapper(hook: Any) -> bool:
    return bool(hook.hookwrapper or getattr(hook, "wrapper", False))


def _package_of(owner: Any) -> str:
    name = owner.__name__ if inspect.ismodule(owner) else getattr(owner, "__module__", None)
    return str(name).partition(".")[0]


def _file_of(function: Any) -> Path:
    code = getattr(inspect.unwrap(function), "__code__", None)
    module = sys.modules.get(getattr(function, "__module__", ""))
    return Path(code.co_filename if code else getattr(module, "__file__", None) or "?")
