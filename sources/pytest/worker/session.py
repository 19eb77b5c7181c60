"""One pytest session that runs the tests that the runner asks for, one at a time."""

from __future__ import annotations

import copy
import faulthandler
import inspect
import json
import os
import signal
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

from . import device
from .collection import Collection, Key, by_key
from .link import Link
from .options import CoverageReport, SessionOptions
from .verdict import Verdict, first_line


def serve(settings_file: str) -> int:
    settings = json.loads(Path(settings_file).read_bytes())
    link = Link(settings["socket"], settings["output"])
    faulthandler.enable(link.output_fd)
    signal.signal(settings["dump_signal"], signal.SIG_DFL)
    faulthandler.register(settings["dump_signal"], link.output_fd, chain=True)

    options, collection = SessionOptions(settings), Collection(settings, link)
    verdict = Verdict(link, logs_failures=not settings.get("precompiles"))
    loop = _TestLoop(link, options, collection, verdict)
    plugins: list[object] = [options, collection, verdict, loop]
    if settings.get("reports_coverage"):
        plugins.append(CoverageReport(settings["coverage_dir"]))
    sys.argv = [str(Path(pytest.__file__).with_name("__main__.py")), *settings["arguments"]]
    status = int(pytest.main(settings["arguments"], plugins))
    loop.note_imports()
    link.send({"status": status, "is_explained": status in loop.explained_statuses})
    faulthandler.unregister(settings["dump_signal"])
    faulthandler.enable(2)
    link.close()
    return status


class _TestLoop:
    def __init__(
        self, link: Link, options: SessionOptions, collection: Collection, verdict: Verdict
    ) -> None:
        self._link = link
        self._options = options
        self._collection = collection
        self._verdict = verdict
        self._items: dict[Key, pytest.Item] = {}
        self._has_run: set[pytest.Item] = set()
        self._variables: dict[str, str] = {}
        self._environ = dict(os.environ)
        self._is_poisoned = False
        self._failures_in_tests = 0
        self.explained_statuses = {pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED}
        """With any other exit status, something besides the tests has failed the session."""

    def pytest_load_initial_conftests(self) -> None:
        self._link.share_capture()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._items = by_key(session.items)
        changed = {k: os.environ.get(k) for k, v in self._environ.items() if os.getenv(k) != v}
        tests = self._collection.describe(self._items)
        self.note_imports()  # a test may crash
        self._link.send({"tests": tests, "options": self._options.found, "changed": changed})
        while request := self._link.receive():
            upcoming = self._items.get(tuple(request["next"]))
            if "test" in request:
                self._link.send(self._run(session, request, upcoming))
            else:
                self._link.send(self._tear_down(session, upcoming))
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """A plugin may count a failure of its own, which no test's verdict shows."""
        errors = sum("error" in each for each in self._collection.uncollected)
        if 0 < session.testsfailed <= errors + self._failures_in_tests:
            self.explained_statuses.add(pytest.ExitCode.TESTS_FAILED)

    def note_imports(self) -> None:
        """A bisect asks for this, to check that the code comes from the commit that it tries."""
        if folder := self._environ.get("NPUFLOW_IMPORTS"):
            # A lazy module must not wake up, and so is not asked for its attribute.
            modules = list(sys.modules.values())
            files = (inspect.getattr_static(module, "__file__", None) for module in modules)
            ours = str(Path(__file__).parent)
            text = "\0".join(f for f in files if isinstance(f, str) and not f.startswith(ours))
            Path(folder, str(os.getpid())).write_bytes(os.fsencode(text))

    def _run(
        self, session: pytest.Session, request: dict[str, Any], upcoming: pytest.Item | None
    ) -> dict[str, Any]:
        path, node_id, _ = request["test"]
        item = self._items.get(tuple(request["test"]))
        if item is None:
            return {**self._why_missing(path, node_id), "is_missing": True}
        if upcoming is item:  # pytest would skip the test's own teardown, and so its next set-up
            upcoming = copy.copy(item)
        self._set_variables(request["env"])
        self._verdict.begin()
        item._report_sections.clear()
        collected_properties = len(item.user_properties)
        doctest_globals = dict(item.dtest.globs) if hasattr(item, "dtest") else {}
        failures = session.testsfailed
        try:
            if item in self._has_run and _has_failed_fixture(item):
                session._setupstate.teardown_exact(None)
            self._has_run.add(item)
            session.config.hook.pytest_runtest_protocol(item=item, nextitem=upcoming)
        except BaseException as error:  # such as pytest.exit(), which may stop at any point
            self._verdict.fail(f"it ended pytest's session: {self._logged(error)}")
            self._is_poisoned = True
        if session.testsfailed > failures:  # a plugin may run it twice, and count both
            self._verdict.fail("pytest counted a failure in one of its runs")
            self._failures_in_tests += session.testsfailed - failures
        del item.user_properties[collected_properties:]
        if doctest_globals:  # a run empties them, and the test may be asked for again
            item.dtest.globs.update(doctest_globals)  # type: ignore[attr-defined]
        result = self._verdict.result
        if result.get("raised") or result["status"] == "failed":
            with suppress(Exception):  # a teardown that raised did not get as far as this
                self.pytest_runtest_teardown()
        stop = session.shouldfail or session.shouldstop
        return {**result, "is_poisoned": self._is_poisoned, "stop": stop and first_line(str(stop))}

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_teardown(self) -> None:
        """This comes after the test's fixtures, and so after its mocks, have ended."""
        try:
            device.synchronize()
        except Exception:
            self._is_poisoned = True
            raise

    def _tear_down(self, session: pytest.Session, upcoming: pytest.Item | None) -> dict[str, Any]:
        """End the fixtures that were kept for a test that is not coming after all."""
        try:
            session._setupstate.teardown_exact(upcoming)
        except BaseException as error:
            return {"teardown_error": self._logged(error)}
        return {"teardown_error": ""}

    def _logged(self, error: BaseException) -> str:
        self._link.write(traceback.format_exc())
        return first_line(pytest.ExceptionInfo.from_current().exconly(tryshort=True) or str(error))

    def _why_missing(self, path: str, node_id: str) -> dict[str, str]:
        for parent in self._collection.uncollected:
            if parent["path"] == path and node_id.startswith(parent["node_id"]):
                if "skip" in parent:
                    return {"status": "skipped", "message": parent["skip"]}
                self._link.write(parent["output"])
                return {"status": "failed", "message": parent["error"]}
        message = "its worker did not collect it. Every process must collect the same tests"
        self._link.write(f"{node_id}: {message}.")
        return {"status": "failed", "message": message}

    def _set_variables(self, variables: dict[str, str]) -> None:
        for name in self._variables.keys() - variables.keys():
            os.environ.pop(name, None)
        os.environ.update(variables)
        self._variables = variables


def _has_failed_fixture(item: pytest.Item) -> bool:
    """pytest keeps a shared fixture's error, and would only raise that again in a retry."""
    fixtures = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
    results = (each.cached_result for named in fixtures.values() for each in named)
    return any(result and result[2] for result in results)
