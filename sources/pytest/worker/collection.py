"""Collect the tests, describe them to the runner, and find the one that it asks for.

A test's key is its file, its function, a digest of its parameters, its place among the tests of
that function, and their count. Its id is no part of it, since ids can differ between processes.
"""

from __future__ import annotations

import re
from collections import defaultdict
from pathlib import Path
from typing import Any, Generator, Sequence
from zlib import crc32

import pytest

from .card_needs import counts_cards
from .deferral import Deferral
from .link import Message, RunnerLink
from .marks import describe_marks
from .parameters import ParameterTexts
from .verdict import failure_message, skip_reason

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+| id='\d{9,}'")


class Collection:
    def __init__(self, settings: Message, link: RunnerLink) -> None:
        self.uncollected: list[Message] = []
        """The files, classes and folders that were skipped, or that raised an error."""
        self._link = link
        self._settings = settings
        self._files = settings["files"] and set(settings["files"])
        self._paths: dict[str, str] = {}
        self._unselected: list[pytest.Item] = []
        self._functions: dict[tuple[str, str], list[pytest.Item]] = defaultdict(list)
        self._digests: dict[tuple[str, str], dict[str, pytest.Item]] = {}
        self._texts = ParameterTexts()
        self.deferral = Deferral()

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        """A process for a few tests need not collect the whole suite."""
        if not self._files or str(collection_path) in self._files:
            return None
        return (collection_path.is_file() and collection_path.name != "__init__.py") or None

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> pytest.CollectReport | None:
        if not isinstance(collector, pytest.Session):
            path = self._paths[collector.nodeid] = str(collector.path)
        if not isinstance(collector, pytest.File):
            return None
        if last_words := self._settings["crashes"].get(path):
            return pytest.CollectReport(collector.nodeid, "failed", last_words, [])
        if self._settings["lists"]:
            self._link.send({"collecting": path})
        return None

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.passed:
            return
        entry = {"node_id": report.nodeid or ".", "path": self._paths.get(report.nodeid, "")}
        if report.skipped:
            entry["skip"] = skip_reason(report)
        else:
            entry["error"] = f"could not be collected: {failure_message(report)}"
            entry["output"] = report.capstdout + report.capstderr + report.longreprtext
        self.uncollected.append(entry)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        if self._settings["lists"]:
            self._unselected = list(items)
            self._link.send({"collecting": ""})
        yield

    def index(self, items: Sequence[pytest.Item]) -> None:
        for item in items:
            self._functions[_function_of(item)].append(item)

    def find(self, key: Sequence[Any] | None, *, by_place: bool = False) -> list[pytest.Item]:
        """`by_place` is for parameters that are drawn anew in each process.

        The last place then also stands for any further tests that this process has.
        """
        if not key:
            return []
        path, function, digest, place, count = key
        if item := self._by_digest((path, function)).get(digest):
            return [item]
        items = self._functions.get((path, function), []) if by_place else []
        return items[place : None if place == count - 1 else place + 1]

    def why_missing(self, key: Sequence[Any]) -> Message:
        for parent in self.uncollected:
            inner = parent["node_id"].partition("::")[2]
            if parent["path"] == key[0] and key[1].startswith(inner):
                if "skip" in parent:
                    return {"status": "skipped", "message": parent["skip"]}
                self._link.log(parent["output"])
                return {"status": "failed", "message": parent["error"]}
        if (key[0], key[1]) in self._functions:
            return {"status": "skipped", "message": "its process drew fewer parameters"}
        return {"status": "failed", "message": "its process did not collect it"}

    def describe(self, items: Sequence[pytest.Item]) -> Message:
        """A test is a row, and names its function by number, since a suite may have a million."""
        functions: list[list[Any]] = []
        rows = {}
        for name, own in self._functions.items():
            digests = {id(item): digest for digest, item in self._by_digest(name).items()}
            for place, item in enumerate(own):
                node_id = _ADDRESS.sub("", item.nodeid)
                marks = describe_marks(item)
                if node_id != item.nodeid:
                    marks["is_unstable"] = True
                row = [len(functions), node_id, digests[id(item)], place, self._params(item), marks]
                rows[id(item)] = row
            fixtures = getattr(own[0], "fixturenames", ())
            measures_speed = any(each.startswith("benchmark") for each in fixtures)
            functions.append([*name, len(own), counts_cards(own[0]), measures_speed])
        as_found = dict.fromkeys(item.path for item in self._unselected if id(item) in rows)
        deselected = [item for item in self._unselected if id(item) not in rows]
        return {
            "functions": functions,
            "tests": [rows[id(item)] for item in items],
            "is_reordered": list(dict.fromkeys(item.path for item in items)) != list(as_found),
            "deselected_ids": [item.nodeid for item in deselected],
            "deselected": [
                [str(item.path), item.nodeid, describe_marks(item)]
                for item in (deselected if self._settings["lists_deselected"] else ())
            ],
        }

    def _params(self, item: pytest.Item) -> dict[str, str]:
        values = getattr(getattr(item, "callspec", None), "params", {})
        return {name: self._texts.of(value) for name, value in values.items()}

    def _by_digest(self, function: tuple[str, str]) -> dict[str, pytest.Item]:
        if function not in self._digests:
            self.index(self.deferral.make(function[0]))
            found = self._digests[function] = {}
            copies: dict[int, int] = defaultdict(int)
            items = self._functions.get(function, ())
            for item in sorted(items, key=lambda item: _ADDRESS.sub("", item.nodeid)):
                digest = crc32(ascii(self._params(item)).encode())
                found[f"{digest:x}.{copies[digest]}"] = item
                copies[digest] += 1
        return self._digests[function]


def _function_of(item: pytest.Item) -> tuple[str, str]:
    return str(item.path), item.nodeid.partition("::")[2].partition("[")[0]
