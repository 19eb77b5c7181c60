"""Collect the tests, and describe them to the runner."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Tuple

import pytest

from .link import Link
from .verdict import failure_message, skip_reason

Key = Tuple[str, str, int]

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

    def describe(self, items: dict[Key, pytest.Item]) -> list[dict[str, Any]]:
        if not self._is_listing:
            return []
        return self.uncollected + [_described(key, item) for key, item in items.items()]


def by_key(items: list[pytest.Item]) -> dict[Key, pytest.Item]:
    """Two tests may have one id, as the parameters 1, 1 and 10 have in pytest 7."""
    keyed: dict[Key, pytest.Item] = {}
    for item in items:
        key = str(item.path), item.nodeid, 0
        while key in keyed:
            key = key[0], key[1], key[2] + 1
        keyed[key] = item
    return keyed


def _described(key: Key, item: pytest.Item) -> dict[str, Any]:
    test: dict[str, Any] = {"path": key[0], "node_id": key[1]}
    if key[2]:
        test["copy"] = key[2]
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
