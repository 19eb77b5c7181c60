"""Read one test's verdict and its log from pytest's reports."""

from __future__ import annotations

import re
import warnings
from typing import Callable

import pytest

from .link import Message

_MESSAGE_CHARS = 300
_WHOLE_MESSAGE_CHARS = 4000
_OWN_CHECKS = (AssertionError, pytest.fail.Exception, pytest.skip.Exception)
_NO_SUCH_CARD = re.compile(
    r"(?i)invalid device (ordinal|id|index)|device (index|id).{0,80}(out of range|invalid)"
    r"|duplicate gpu detected|error code is 107001"
)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def failure_message(report: pytest.TestReport | pytest.CollectReport) -> str:
    return first_line(_whole_message(report)) or "failed"


def _whole_message(report: pytest.TestReport | pytest.CollectReport) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    text = crash.message if crash else getattr(report.longrepr, "errorstring", "")
    if not text:
        lines = report.longreprtext.splitlines()
        text = next((line[1:] for line in reversed(lines) if line.startswith("E ")), "")
    return _storable((text or report.longreprtext).strip()[:_WHOLE_MESSAGE_CHARS])


def _error_of(report: pytest.TestReport) -> Message:
    crash = getattr(report.longrepr, "reprcrash", None)
    place = {"file": _storable(str(crash.path)), "line": crash.lineno} if crash else {}
    return {"message": _whole_message(report), **place}


def skip_reason(report: pytest.TestReport | pytest.CollectReport) -> str:
    text = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
    return first_line(text.split("Skipped: ", 1)[-1]) or "skipped"


def first_line(text: str) -> str:
    return _storable(text.strip().partition("\n")[0][:_MESSAGE_CHARS])


def _storable(text: str) -> str:
    """A lone surrogate cannot be written as UTF-8."""
    return _COLOUR.sub("", text).encode(errors="backslashreplace").decode()


class VerdictReader:
    """Hears the reports of one attempt at one test."""

    def __init__(self, log: Callable[[str], None]) -> None:
        self.result: Message = {"status": "failed", "message": "pytest reported no result"}
        """`status` is passed, failed, skipped or xfailed."""
        self._log = log
        self._has_failed = False
        self._error_type = ""
        self._logged: set[object] = set()

    def fail(self, message: str) -> None:
        """The first failure names the result."""
        if not self._has_failed:
            self._has_failed = True
            self.result.update(status="failed", message=message)

    def hear_report(self, report: pytest.TestReport) -> None:
        for section in report.sections:  # a report repeats the sections of the ones before it
            if section[1] and section not in self._logged:
                self._logged.add(section)
                self._log("----- {} -----\n{}".format(*section))
        if report.passed or report.skipped:
            self._conclude(report)
            return
        self._log(f"----- {report.outcome} in {report.when} -----\n{report.longreprtext}")
        if report.failed:
            self._hear_failure(report)
        elif report.when != "teardown":
            self.result["reruns"] = self.result.get("reruns", 0) + 1

    def hear_error(self, error: pytest.ExceptionInfo[BaseException]) -> None:
        """This follows the report that the error has failed, unless a plugin holds that back."""
        self._error_type = error.typename
        if self._has_failed and not self.result.get("error", {}).get("type", True):
            self.result["error"]["type"] = error.typename
        if not isinstance(error.value, _OWN_CHECKS):
            self.result["raised"] = True

    def hear_warning(self, warning: warnings.WarningMessage) -> None:
        text = f"{warning.filename}:{warning.lineno}: {warning.category.__name__}: "
        text += str(warning.message)
        if text not in self._logged:
            self._logged.add(text)
            self._log(text)

    def _hear_failure(self, report: pytest.TestReport) -> None:
        message = failure_message(report)
        if any(map(_NO_SUCH_CARD.search, (_whole_message(report), report.capstderr))):
            self.result["lacks_card"] = True
        if report.when == "teardown":
            self.result["teardown_error"] = message
        if not self._has_failed:
            self.result["error"] = {**_error_of(report), "type": self._error_type}
        self.fail(message if report.when == "call" else f"error in {report.when}: {message}")

    def _conclude(self, report: pytest.TestReport) -> None:
        if self._has_failed:
            return
        if hasattr(report, "context"):  # which subtests have
            if report.skipped:
                self.result["skipped_part"] = skip_reason(report)
        elif report.passed and report.when == "call":
            self.result.update(status="passed", message="")
        elif report.skipped and report.when != "teardown":
            if hasattr(report, "wasxfail"):
                reason = first_line(report.wasxfail.split("reason: ", 1)[-1])
                message = f"expected failure: {reason}" if reason else "expected failure"
                self.result.update(status="xfailed", message=message)
                if hasattr(report.longrepr, "reprcrash"):
                    self.result["error"] = _error_of(report)
            else:
                self.result.update(status="skipped", message=skip_reason(report))
