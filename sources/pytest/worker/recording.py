"""Record what pytest reports, as events that a controller can play to its own hooks."""

from __future__ import annotations

import warnings
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, Callable, Iterator

import pytest
from _pytest.junitxml import xml_key

from .packing import packed
from .verdict import VerdictReader

REPORTING_HOOKS = (
    "pytest_runtest_logstart",
    "pytest_runtest_logreport",
    "pytest_runtest_logfinish",
    "pytest_warning_recorded",
)


class Recording:
    def __init__(self) -> None:
        self.reader_of: Callable[[str], VerdictReader] | None = None
        """By node id, who hears the reports. It is None between tests."""
        self.is_on = True
        """It is off between tests, when the session hears only what has been recorded before."""
        self._events: list[tuple[Any, ...]] = []
        self._stats: dict[str, list[Any]] | None = None

    def take(self) -> dict[str, Any]:
        """Stop, and return the events."""
        events, self._events, self.is_on = self._events, [], False
        return {"events": packed(events)} if events else {}

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._config = session.config

    def stand_in_for_the_terminal(self) -> None:
        """A worker prints no progress. Its plugins may still read the terminal's statistics."""
        if terminal := self._config.pluginmanager.get_plugin("terminalreporter"):
            self._stats = terminal.stats
            for name in REPORTING_HOOKS:
                hook = getattr(self._config.hook, name)
                if any(each.plugin is terminal for each in hook.get_hookimpls()):
                    hook._remove_plugin(terminal)

    def stand_in_for_junit(self) -> None:
        """Two fixtures write straight to the JUnit plugin, which only the controller has."""
        if getattr(self._config.option, "xmlpath", None):
            stand_in: Any = _JunitStandIn(self._config.getini("junit_family"), self._add)
            self._config.stash[xml_key] = stand_in
            self._config.pluginmanager.register(stand_in)  # since pytest will unregister it

    @contextmanager
    def withholding(self) -> Iterator[None]:
        """Keep reports from the other plugins, until they are played.

        A failure that the retry policy forgives must not have turned pytest's own session red.
        """
        manager: Any = self._config.pluginmanager
        call = manager._inner_hookexec

        def filtered(hook: Any, listeners: Any, arguments: Any, *rest: Any) -> Any:
            if getattr(hook, "name", hook) in REPORTING_HOOKS:
                listeners = [each for each in listeners if each.plugin is self]
            return call(hook, listeners, arguments, *rest)

        manager._inner_hookexec = filtered
        try:
            yield
        finally:
            manager._inner_hookexec = call

    def _add(self, *event: Any) -> None:
        if self.is_on:
            self._events.append(event)

    def _add_report(self, kind: str, report: pytest.TestReport | pytest.CollectReport) -> None:
        if self.is_on:
            config = self._config
            self._add(kind, config.hook.pytest_report_to_serializable(config=config, report=report))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._add_report("collected", report)

    def pytest_runtest_logstart(self, nodeid: str, location: object) -> None:
        self._add("start", nodeid, location)

    def pytest_runtest_logfinish(self, nodeid: str, location: object) -> None:
        self._add("finish", nodeid, location)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._stats is not None:
            status = self._config.hook.pytest_report_teststatus(report=report, config=self._config)
            self._stats.setdefault(status[0], []).append(report)
        self._add_report("report", report)
        if self.reader_of:
            self.reader_of(report.nodeid).hear_report(report)

    def pytest_exception_interact(self, node: pytest.Item, call: pytest.CallInfo[None]) -> None:
        if self.reader_of and call.excinfo:
            self.reader_of(node.nodeid).hear_error(call.excinfo)

    def pytest_warning_recorded(
        self, warning_message: warnings.WarningMessage, when: str, nodeid: str, location: object
    ) -> None:
        warning, category = warning_message, warning_message.category
        what = (category.__module__, category.__name__, str(warning.message))
        self._add("warning", *what, warning.filename, warning.lineno, when, nodeid, location)
        if self.reader_of and when == "runtest":
            self.reader_of(nodeid).hear_warning(warning)


class _JunitStandIn:
    def __init__(self, family: str, add: Callable[..., None]) -> None:
        self.family = family
        self._add = add

    def add_global_property(self, name: str, value: object) -> None:
        self._add("property", name, str(value))

    def node_reporter(self, node_id: object) -> SimpleNamespace:
        def add_attribute(name: str, value: object) -> None:
            self._add("attribute", str(node_id), name, str(value))

        return SimpleNamespace(add_attribute=add_attribute)
