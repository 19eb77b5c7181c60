"""Collect the tests, and describe them to the runner."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import pytest

from .link import Link
from .verdict import failure_message, skip_reason

_NOT_TAGS = ("filterwarnings", "npuflow", "parametrize", "skipif", "usefixtures")


class Collection:
    def __init__(self, settings: dict[str, Any], link: Link) -> None:
        self._link = link
        self._is_listing = bool(settings.get("lists"))
        self._files = settings.get("files") and set(settings["files"])
        self._crashes: dict[str, str] = settings["crashes"]
        self._paths: dict[str, str] = {}
        self.uncollected: list[dict[str, Any]] = []
        """The files, classes and folders that were skipped, or that raised an error."""

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        """A process for a few tests need not collect the whole suite."""
        if not self._files or str(collection_path) in self._files:
            return None
        return (collection_path.is_file() and collection_path.name != "__init__.py") or None

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> pytest.CollectReport | None:
        path = self._paths[collector.nodeid] = str(collector.path)
        if not isinstance(collector, pytest.File):
            return None
        if path in self._crashes:
            return pytest.CollectReport(collector.nodeid, "failed", self._crashes[path], [])
        if self._is_listing:
            self._link.send({"collecting": path})
        return None

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.passed:
            if self._is_listing:
                self._link.send({"collecting": ""})
            return
        entry = {"node_id": report.nodeid or ".", "path": self._paths.get(report.nodeid, "")}
        if report.skipped:
            entry["skip"] = skip_reason(report)
        else:
            entry["error"] = f"could not be collected: {failure_message(report)}"
            entry["output"] = report.capstdout + report.capstderr + report.longreprtext
        self.uncollected.append(entry)

    def describe(self, items: list[pytest.Item]) -> list[dict[str, Any]]:
        return self.uncollected + [_described(item) for item in items] if self._is_listing else []


def _described(item: pytest.Item) -> dict[str, Any]:
    test: dict[str, Any] = {"node_id": item.nodeid, "path": str(item.path)}
    for mark in reversed(list(item.iter_markers())):  # the nearest comes last, and wins
        if mark.name == "npuflow":
            needs = test.setdefault("needs", {})
            needs.update({key: _as_text(value) for key, value in mark.kwargs.items()})
            needs.update({repr(value): "" for value in mark.args})
        elif mark.name not in _NOT_TAGS:
            test.setdefault("marks", []).append(mark.name)
        if mark.name == "xdist_group":
            test["group"] = str(mark.args[0] if mark.args else mark.kwargs.get("name", "default"))
    return test


def _as_text(value: object) -> str | list[str]:
    """As it would be written in a suite file."""
    return [str(item) for item in value] if isinstance(value, (list, tuple, set)) else str(value)
