"""Play recorded events to the hooks of the session that prints and writes pytest's files."""

from __future__ import annotations

import sys
import warnings
from io import BufferedReader, FileIO
from pathlib import Path
from typing import Any

import pytest
from _pytest.junitxml import xml_key

from .link import Message, RunnerLink
from .nodes import Nodes
from .packing import unpacked


class Playback:
    def __init__(self, name: str, session: pytest.Session, nodes: Nodes, link: RunnerLink) -> None:
        self._name = name
        self._session = session
        self._config = session.config
        self._nodes = nodes
        self._link = link
        self._played = 0
        self._properties: dict[tuple[str, str], str] = {}

    def begin(self, found: Message, *, has_collected: bool) -> None:
        """Tell this session what has been collected."""
        session = self._session
        terminal: Any = self._config.pluginmanager.get_plugin("terminalreporter")
        if not has_collected:
            self._play_collection(found)
        # Each of these counts once its case has failed, which a known failure does not.
        session.testsfailed -= min(session.testsfailed, found["error_count"])
        session.testscollected = found["count"]
        self._nodes.collected(found["ids"])
        if terminal and not has_collected:
            deselected = [] if self._nodes.xdist_count else found["deselected_ids"]
            terminal._numcollected, terminal.showfspath = found["count"] + len(deselected), False
            if deselected:
                terminal.stats["deselected"] = list(map(_DeselectedItem, deselected))
            terminal.report_collect(True)

    def _play_collection(self, found: Message) -> None:
        for kind, *details in unpacked(found["events"]) if found["events"] else []:
            if kind == "collected":
                self._config.hook.pytest_collectreport(report=self._report(details[0]))
            elif kind == "warning":
                is_our_own_too = details[5] == "config"
                # xdist counts such a warning once for each of its workers.
                for _ in range(self._nodes.xdist_count or (0 if is_our_own_too else 1)):
                    self._warn(*details)

    def play_file(self, path: str, size: int, *, is_muted: bool) -> None:
        """Play the records that have been added since the last call, up to `size` bytes."""
        self._link.terminal.is_muted = is_muted
        if size > self._played:
            with BufferedReader(FileIO(path)) as file:
                file.seek(self._played)
                while self._played < size and (line := file.readline()):
                    self._played += len(line)
                    self.play(self._link.decode(line.decode()))
        self._link.terminal.is_muted = False

    def play(self, record: Message) -> None:
        if record.get("by") == self._name and not record.get("is_held"):
            return
        self._session.testsfailed += "is_uncollected" in record
        events = unpacked(record["events"]) if record.get("events") else []
        if "lost" in record:
            events += _events_of_lost_test(record["node_id"], *record["lost"])
        hook = self._hooks_for(record["path"])
        for kind, *details in events:
            if kind == "report":
                hook.pytest_runtest_logreport(report=self._test_report(details[0], record))
            elif kind == "start":
                hook.pytest_runtest_logstart(nodeid=details[0], location=details[1])
            elif kind == "finish":
                hook.pytest_runtest_logfinish(nodeid=details[0], location=details[1])
            elif kind == "warning":
                self._warn(*details)
            elif junit := self._config.stash.get(xml_key, None):
                self._add_to_junit(junit, record["by"], kind, details)

    def _hooks_for(self, path: str) -> Any:
        """As in plain pytest, a conftest.py hears only of the tests below its folder."""
        return (
            self._session.gethookproxy(Path(path))
            if path and self._session.items
            else self._config.hook
        )

    def _report(self, data: Message) -> Any:
        return self._config.hook.pytest_report_from_serializable(config=self._config, data=data)

    def _test_report(self, data: Message, record: Message) -> pytest.TestReport:
        report: pytest.TestReport = self._report(data)
        if report.failed and record.get("excuse"):
            report.outcome, report.wasxfail = "skipped", record["excuse"]
        self._nodes.label(report, record.get("by"))
        return report

    def _add_to_junit(self, junit: Any, by: str, kind: str, details: list[str]) -> None:
        if kind == "attribute":
            junit.node_reporter(details[0]).add_attribute(*details[1:])
        # A session fixture records the same property in every worker.
        elif self._properties.setdefault((details[0], details[1]), by) == by:
            junit.add_global_property(*details)

    def _warn(self, *details: Any) -> None:
        module, name, text, file, line, when, node_id, location = details
        category: Any = getattr(sys.modules.get(module), name, None)
        try:
            message = category(text)
            is_faithful = isinstance(message, Warning) and str(message) == text
        except Exception:
            is_faithful = False
        if not is_faithful:  # to import its module could start the device
            category = type(name, (Warning,), {"__module__": module})
            message = category(text)
        warning = warnings.WarningMessage(message, category, file, line)
        self._config.hook.pytest_warning_recorded.call_historic(
            kwargs={
                "warning_message": warning,
                "when": when,
                "nodeid": node_id,
                "location": location,
            }
        )


class _DeselectedItem:
    """What a plugin finds in the terminal's statistics, where plain pytest has the item."""

    def __init__(self, node_id: str) -> None:
        self.nodeid, self.name = node_id, node_id.rpartition("::")[2]
        self.keywords: dict[str, Any] = {}
        self.user_properties: list[Any] = []


def _events_of_lost_test(node_id: str, outcome: str, text: str) -> list[tuple[Any, ...]]:
    """The test crashed, hung or could not start, so pytest made no report of it."""
    file, _, inner = node_id.partition("::")
    location = (file, 0, inner.replace("::", "."))
    why = (file, 0, text) if outcome == "skipped" else text
    events: list[tuple[Any, ...]] = [("start", node_id, location)]
    for when in ("setup", "call", "teardown"):
        result: Any = (outcome, why) if when == "call" else ("passed", None)
        report = pytest.TestReport(node_id, location, {}, result[0], result[1], when)
        events.append(("report", {**report._to_json(), "$report_type": "TestReport"}))
    return [*events, ("finish", node_id, location)]
