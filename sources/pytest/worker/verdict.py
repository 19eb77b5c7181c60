"""Read one test's verdict and its log from pytest's reports."""

from __future__ import annotations

import warnings
from typing import Any, Generator

import pytest

from .link import Link

_MESSAGE_CHARS = 300
_OWN_CHECKS = (AssertionError, pytest.fail.Exception, pytest.skip.Exception)


def failure_message(report: pytest.TestReport | pytest.CollectReport) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    text = crash.message if crash else getattr(report.longrepr, "errorstring", "")
    if not text:
        lines = report.longreprtext.splitlines()
        text = next((line[1:] for line in reversed(lines) if line.startswith("E ")), "")
    return first_line(text or report.longreprtext) or "failed"


def skip_reason(report: pytest.TestReport | pytest.CollectReport) -> str:
    text = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
    return first_line(text.split("Skipped: ", 1)[-1]) or "skipped"


def first_line(text: str) -> str:
    line = text.strip().partition("\n")[0][:_MESSAGE_CHARS]
    return line.encode(errors="backslashreplace").decode()  # a lone surrogate cannot be stored


class Verdict:
    def __init__(self, link: Link, logs_failures: bool) -> None:
        self._link = link
        self._logs_failures = logs_failures
        self._is_muted = False
        self.begin()

    def begin(self) -> None:
        self.result: dict[str, Any] = {"status": "failed", "message": "pytest reported no result"}
        """`status` is passed, failed, skipped or xfailed."""
        self._has_failed = False
        self._reruns = 0
        self._logged: set[object] = set()

    def fail(self, message: str) -> None:
        """The first failure names the result."""
        if not self._has_failed:
            self._has_failed = True
            self.result.update(status="failed", message=message)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Keep pytest's progress dots out of the logs. Plugins still read its statistics."""
        if session.config.pluginmanager.has_plugin("terminalreporter"):
            writer: Any = session.config.get_terminal_writer()
            write = writer.write
            writer.write = lambda *text, **style: None if self._is_muted else write(*text, **style)

    def _muted(self) -> Generator[None]:
        self._is_muted = True
        yield
        self._is_muted = False

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_logstart(self) -> Generator[None]:
        self._has_failed = False  # pytest-rerunfailures starts each of its tries so
        yield from self._muted()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_logfinish(self) -> Generator[None]:
        yield from self._muted()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None]:
        yield from self._muted()
        self._log(report)
        if report.when == "teardown" and report.user_properties:
            self.result["properties"] = [list(map(str, pair)) for pair in report.user_properties]
        if report.failed:
            message = failure_message(report)
            if report.when == "teardown":
                self.result["teardown_error"] = message
            self.fail(message if report.when == "call" else f"error in {report.when}: {message}")
        elif not (report.passed or report.skipped):
            self._reruns += 1
        elif not self._has_failed and not hasattr(report, "context"):  # which subtests have
            self._conclude(report)

    def _conclude(self, report: pytest.TestReport) -> None:
        if report.passed and report.when == "call":
            reruns = f"passed on rerun {self._reruns} of a pytest plugin" if self._reruns else ""
            self.result.update(status="passed", message=reruns)
        elif report.skipped and report.when != "teardown":
            if hasattr(report, "wasxfail"):
                reason = first_line(report.wasxfail.split("reason: ", 1)[-1])
                message = f"expected failure: {reason}" if reason else "expected failure"
                self.result.update(status="xfailed", message=message)
            else:
                self.result.update(status="skipped", message=skip_reason(report))

    def _log(self, report: pytest.TestReport) -> None:
        for section in report.sections:  # a report repeats the sections of the ones before it
            if section[1] and section not in self._logged:
                self._logged.add(section)
                self._link.write("----- {} -----\n{}".format(*section))
        if self._logs_failures and not (report.passed or report.skipped):
            self._link.write(f"----- {report.outcome} in {report.when} -----")
            self._link.write(report.longreprtext)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None]:
        yield
        if call.excinfo and not isinstance(call.excinfo.value, _OWN_CHECKS):
            self.result["raised"] = True

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        if fixturedef.scope != "function":
            self.result["ended_shared_fixture"] = True

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        warning = warning_message
        text = f"{warning.filename}:{warning.lineno}: {warning.category.__name__}: "
        text += str(warning.message)
        if when == "runtest" and text not in self._logged:
            self._logged.add(text)
            self._link.write(text)
