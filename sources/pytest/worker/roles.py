"""Configure pytest for the role of this session. The package's docstring lists the roles."""

from __future__ import annotations

import os
import re
from argparse import Namespace
from pathlib import Path
from typing import Any, Generator, Sequence

import pytest

from .link import Message, RunnerLink
from .packing import unpacked

_MARK = "npuflow(timeout, isolate, cards, locks, retries, tags): what the test needs of npuflow."
_RUNS_NO_TEST = {
    "looponfail": "--looponfail",
    "collectonly": "--collect-only",
    "setuponly": "--setup-only",
    "setupplan": "--setup-plan",
    "showfixtures": "--fixtures",
    "show_fixtures_per_test": "--fixtures-per-test",
    "markers": "--markers",
    "cacheshow": "--cache-show",
    "help": "--help",
    "version": "--version",
}
_CLEARS_FILES = re.compile(r"^cacheclear$|^clea[nr]_.*dir")  # which only the first session may do
_IDS_HOOK = "pytest_xdist_node_collection_finished"
_XDIST_VARIABLES = {
    "workerid": "PYTEST_XDIST_WORKER",
    "workercount": "PYTEST_XDIST_WORKER_COUNT",
    "testrunuid": "PYTEST_XDIST_TESTRUNUID",
}


class SessionRole:
    def __init__(self, settings: Message, link: RunnerLink) -> None:
        self.name: str = settings["role"]
        self.xdist_count = 0
        """How many workers xdist would have started."""
        self.briefing: Message = {}
        """What a worker was told by its controller."""
        self._settings = settings
        self._link = link
        for key, variable in _XDIST_VARIABLES.items():
            os.environ.pop(variable, None)
            if self.name == "worker":
                os.environ[variable] = str(settings["identity"][key])
        self._environ = dict(os.environ)

    @property
    def is_main(self) -> bool:
        return self.name == "main"

    @pytest.hookimpl(hookwrapper=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        """Plugins that start in this hook, as pytest-cov does, read these early options."""
        options = early_config.known_args_namespace
        if not self._settings["is_first"]:
            options.cov_append = True  # or it would erase what other sessions have measured
        if self.name == "aside":
            options.no_cov = True
        if getattr(options, "numprocesses", None):
            self._await_briefing()  # its conftest.py must see the controller's variables
        yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_main(self, config: Any) -> Generator[None]:
        options = config.option
        if self.name == "worker":
            self._await_briefing()
            self._become_worker(config)
        for name, flag in _RUNS_NO_TEST.items():
            if getattr(options, name, None):
                raise pytest.UsageError(f"{flag} runs no test. Give it to pytest itself.")
        options.usepdb = options.trace = False  # there is no terminal
        vars(options).update(self.briefing.get("seeds", self._settings["seeds"]))
        if self.name == "aside":
            options.xmlpath = None
        if not self._settings["is_first"]:
            for name, value in list(vars(options).items()):
                if value is True and _CLEARS_FILES.search(name):
                    setattr(options, name, False)
            if options.basetemp and self.name != "worker":  # pytest empties it
                Path(options.basetemp).mkdir(parents=True, exist_ok=True)
                options.basetemp = str(Path(options.basetemp, self._settings["name"]))
        yield

    def pytest_configure(self, config: pytest.Config) -> None:
        config.addinivalue_line("markers", _MARK)

    def pytest_plugin_registered(self, plugin: Any, manager: pytest.PytestPluginManager) -> None:
        """Take the place of xdist's own controller, however the suite has turned that on."""
        if type(plugin).__module__ != "xdist.dsession":
            return
        name = manager.get_name(plugin)
        manager.unregister(plugin)
        if name == "dsession":
            self.xdist_count = len(plugin.config.option.tx)
            if self.is_main:
                manager.register(_XdistIsOn(), name)

    def set_up_terminal(self, config: pytest.Config) -> None:
        terminal: Any = config.pluginmanager.get_plugin("terminalreporter")
        if not terminal:
            return
        writer = terminal._tw
        writer._file = self._link.terminal
        self._link.terminal.is_muted = self._settings.get("is_muted", True)
        if self.is_main and (columns := self._settings["terminal_columns"]):
            writer.fullwidth = terminal._screen_width = columns
            is_refused = os.environ.get("NO_COLOR") or os.environ.get("PY_COLORS") == "0"
            if config.option.color == "auto" and not is_refused:
                writer.hasmarkup = True

    def step_down(self, config: Any) -> None:
        """Plugins leave the cache and the reports alone in what they take for a worker."""
        self.name, self._link.terminal.is_muted = "worker", True
        config.workerinput, config.workeroutput = {"workerid": "gw0", "workercount": 1}, {}

    def options(self, config: pytest.Config) -> Message:
        """What the runner must know of the user's options."""
        options = config.option
        arguments = _without(config.invocation_params.args, options.file_or_dir)
        if self.xdist_count:
            arguments.append("-n0")
        if getattr(options, "cov_source", None):
            arguments.append("--no-cov")
        return {
            "arguments": arguments,
            "xdist_count": self.xdist_count,
            "dist": getattr(options, "dist", "no"),
            "max_failures": options.maxfail or 0,
            "is_narrowed": _is_narrowed(options),
            "root": str(config.rootpath),
            "file_patterns": config.getini("python_files"),
            "wants_ids": hasattr(config.hook, _IDS_HOOK)
            and bool(getattr(config.hook, _IDS_HOOK).get_hookimpls()),
            # A plugin that shuffles has drawn its seed by now, and every session needs the same.
            "seeds": {k: v for k, v in vars(options).items() if "seed" in k and type(v) is int},
        }

    def variables_for_workers(self) -> dict[str, str]:
        """xdist's workers inherit what the controller has set."""
        changed = {k: v for k, v in os.environ.items() if self._environ.get(k) != v}
        return changed if self.xdist_count else {}

    def _await_briefing(self) -> None:
        if self.name == "worker" and not self.briefing:
            self.briefing = self._link.receive()
            self.xdist_count = self.briefing["xdist_count"]
            os.environ.update(self.briefing["variables"])

    def _become_worker(self, config: Any) -> None:
        config.workerinput, config.workeroutput = unpacked(self.briefing["input"]), {}
        options = config.option
        if base := self.briefing["basetemp"]:
            own = f"popen-{config.workerinput['workerid']}"
            options.basetemp = str(Path(base, own + self._settings["folder_suffix"]))
        if hasattr(options, "numprocesses"):
            options.loadgroup = False  # which would add the group to each id
            options.numprocesses = options.maxprocesses = None
            options.dist, options.distload, options.tx = "no", False, []


class _XdistIsOn:
    """Plugins look for a plugin by the name of xdist's, to tell that they are in a controller."""


def _is_narrowed(options: Namespace) -> bool:
    """Whether pytest leaves tests out without collecting them."""
    leaves_out = (getattr(options, name, None) for name in ("lf", "ignore", "ignore_glob"))
    return any(leaves_out) or any("::" in word for word in options.file_or_dir)


def _without(arguments: Sequence[str], paths: Sequence[str]) -> list[str]:
    """In `--cov src src`, the path is the word that does not follow a flag."""
    words = ["", *arguments]
    for path in paths:
        places = [place for place in range(1, len(words)) if words[place] == path]
        if places:
            del words[max(places, key=lambda place: (words[place - 1][:1] != "-", place))]
    return [word for word in words[1:] if word != "--"]
