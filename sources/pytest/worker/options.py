"""Take over the user's options that speak of the whole session, of which a worker has a part."""

from __future__ import annotations

import os
import shutil
from argparse import Namespace
from pathlib import Path
from typing import Any, Generator, Sequence

import pytest

_MARK = "npuflow(timeout, isolate, cards, locks, retries, tags): what the test needs of npuflow."
_STEPWISE = "--stepwise needs one order for all tests. Use -x, and then npuflow's --rerun-failed."
_REFUSED = {
    "usepdb": "--pdb needs a terminal. Run the test with `npuflow debug`, or with pytest itself.",
    "trace": "--trace needs a terminal. Run the test with `npuflow debug`, or with pytest itself.",
    "collectonly": "--collect-only runs no test. Use --plan, or `npuflow list`.",
    "help": "--help runs no test. Give it to pytest itself, or put it before the `--`.",
    "setuponly": "--setup-only runs no test. Give it to pytest itself.",
    "stepwise": _STEPWISE,
    "stepwise_skip": _STEPWISE,
    "setupplan": "--setup-plan runs no test. Give it to pytest itself.",
}
_WHOLE_FILES = ("loadfile", "loadscope")


class SessionOptions:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self.found: dict[str, Any] = {}
        """What the runner must know, to do for all workers what these options ask for."""

    @pytest.hookimpl(hookwrapper=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        """pytest-cov starts in this hook, and a conftest.py may choose its card here."""
        options = early_config.known_args_namespace
        uses_xdist = _turn_off_xdist(options)
        for name in [name for name in os.environ if name.startswith("PYTEST_XDIST_")]:
            del os.environ[name]
        if uses_xdist:
            # Every worker is the first of one, because it sees only its own cards.
            os.environ["PYTEST_XDIST_WORKER"] = "gw0"
            os.environ["PYTEST_XDIST_WORKER_COUNT"] = "1"
            os.environ["PYTEST_XDIST_TESTRUNUID"] = f"{self._settings['seed']:032x}"
        self.found["coverage"] = bool(getattr(options, "cov_source", None)) and not options.no_cov
        if self.found["coverage"]:
            self._settle_coverage(options)
        yield

    def _settle_coverage(self, options: Namespace) -> None:
        if not self._settings.get("judges_coverage"):
            options.cov_fail_under = 0
        if not self._settings.get("reports_coverage"):
            options.cov_report = {"": None}
            options.no_cov = bool(self._settings.get("precompiles"))
            folder = Path(self._settings["coverage_dir"])
            os.environ["COVERAGE_FILE"] = str(folder / self._settings["name"])

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None]:
        options = config.option
        for name, message in _REFUSED.items():
            if getattr(options, name, False):
                raise pytest.UsageError(message)
        keeps_files_whole = getattr(options, "dist", "no") in _WHOLE_FILES
        uses_xdist = _turn_off_xdist(options)
        junit = getattr(options, "xmlpath", None)
        is_shuffled = getattr(options, "randomly_seed", None) == "default"
        self.found.update(
            splits_files=uses_xdist and not keeps_files_whole,
            max_failures=options.maxfail or 0,
            junit=junit and str(Path(os.path.expandvars(junit)).expanduser().absolute()),
            is_shuffled=is_shuffled,
            arguments=_without(config.invocation_params.args, options.file_or_dir)
            + ["-n0"] * uses_xdist
            + ["--no-cov"] * self.found["coverage"],
        )
        options.maxfail, options.xmlpath = 0, None
        if is_shuffled:
            options.randomly_seed = self._settings["seed"]
        if self._settings.get("precompiles"):
            options.tbstyle = "no"
        if options.basetemp:  # pytest empties this folder as it starts
            Path(options.basetemp).mkdir(parents=True, exist_ok=True)
            options.basetemp = str(Path(options.basetemp, self._settings["name"]))
        yield

    def pytest_configure(self, config: pytest.Config) -> None:
        config.addinivalue_line("markers", _MARK)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """What these store at the end would change what `--lf` collects in the next worker."""
        if cache := getattr(session.config, "cache", None):
            self.found["cache"] = str(cache._cachedir)
        for name in ("lfplugin", "nfplugin"):
            if plugin := session.config.pluginmanager.get_plugin(name):
                session.config.pluginmanager.unregister(plugin)


class CoverageReport:
    """A session with no tests, in which pytest-cov reports on the data of all the workers."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool:
        plugin: Any = session.config.pluginmanager.get_plugin("_cov")
        combined = plugin.cov_controller.cov.config.data_file
        for data in self._folder.iterdir():
            shutil.copyfile(data, f"{combined}.{data.name}")
        return True


def _turn_off_xdist(options: Namespace) -> bool:
    """Return whether it was on."""
    if not hasattr(options, "numprocesses"):
        return False
    was_on = bool(options.numprocesses)
    options.numprocesses, options.dist, options.tx = 0, "no", []
    options.distload = options.looponfail = False
    return was_on


def _without(arguments: Sequence[str], paths: Sequence[str]) -> list[str]:
    """In `--cov src src`, the path is the word that does not follow a flag."""
    words = ["", *arguments]
    for path in paths:
        places = [place for place in range(1, len(words)) if words[place] == path]
        if places:
            del words[max(places, key=lambda place: (words[place - 1][:1] != "-", place))]
    return [word for word in words[1:] if word != "--"]
