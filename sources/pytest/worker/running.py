"""Run the tests that the runner asks for, one at a time."""

from __future__ import annotations

import copy
import os
import traceback
from collections import defaultdict
from contextlib import nullcontext, suppress
from typing import Any, Generator, Sequence

import pytest
from _pytest.main import pytest_runtestloop as pytests_own_loop

from . import device
from .collection import Collection
from .link import Message, RunnerLink
from .marks import expectation
from .recording import Recording
from .verdict import VerdictReader, first_line


class ItemRunner:
    def __init__(
        self,
        link: RunnerLink,
        collection: Collection,
        recording: Recording,
        card_variables: device.CardVariables,
    ) -> None:
        self.interruption: BaseException | None = None
        """What ended the session during a test, such as `pytest.exit`."""
        self._link = link
        self._collection = collection
        self._recording = recording
        self._card_variables = card_variables
        self._memory = device.MemoryGauge()
        self._has_run: set[pytest.Item] = set()
        self._last: pytest.Item | None = None
        self._replaced: dict[str, str | None] = {}
        self._facts: Message = {}

    def run(self, session: pytest.Session, order: Message) -> Message:
        """With `expects`, more cards are to be had. A test that differs here is left for them."""
        is_narrow = "expects" in order
        items = self._collection.find(order["test"], by_place=order.get("by_place", False))
        if is_narrow and not (items and expectation(items[0]) == order["expects"]):
            return {"status": "skipped", "message": "needs more cards", "is_missing": True}
        if not items:
            return {**self._collection.why_missing(order["test"]), "is_missing": True}
        self._set_variables({**order["env"], **order.get("own_env", {})})
        reader = VerdictReader(self._link.log)
        self._recording.reader_of, self._recording.is_on, self._facts = lambda _: reader, True, {}
        upcoming = [*items[1:], next(iter(self._collection.find(order["next"])), None)]
        self._memory.start()
        try:
            with self._recording.withholding() if order.get("hold") else nullcontext():
                for item, following in zip(items, upcoming):
                    self._run_item(session, item, following, reader)
        except BaseException as error:
            self.interruption = error
            why = self._facts["interruption"] = self._logged(error)
            reader.fail(f"it ended pytest's session: {why}")
        self._recording.reader_of = None
        self._link.end_if_forked(int(reader.result["status"] == "failed"))
        self._note_device(reader.result["status"])
        return {**reader.result, **self._facts, **self._recording.take()}

    def _note_device(self, status: str) -> None:
        if status == "failed":
            with suppress(Exception):  # a teardown that raised did not get as far as this
                self.pytest_runtest_teardown()
        if status != "passed":
            self._facts["has_seen_cards"] = self._card_variables.was_read
        if status == "skipped":
            self._facts["sees_no_card"] = device.sees_no_card()
        if (peak := self._memory.stop()) is not None:
            self._facts["device_memory_bytes"] = peak

    def _run_item(
        self,
        session: pytest.Session,
        item: pytest.Item,
        upcoming: pytest.Item | None,
        reader: VerdictReader,
    ) -> None:
        if upcoming is item:  # pytest would skip the test's own teardown, and so its next set-up
            upcoming = copy.copy(item)
        if item in self._has_run:
            item._report_sections.clear()
            if _has_failed_fixture(item):
                session._setupstate.teardown_exact(None)
        self._has_run.add(item)
        self._last = item
        properties = list(item.user_properties)
        doctest_globals = dict(item.dtest.globs) if hasattr(item, "dtest") else {}
        failures = session.testsfailed
        session.config.hook.pytest_runtest_protocol(item=item, nextitem=upcoming)
        if session.testsfailed > failures:
            reader.fail("pytest counted a failure of it")
        # The test may be asked for again.
        if len(item.user_properties) > len(properties):
            item.user_properties = properties
        if doctest_globals:
            item.dtest.globs.update(doctest_globals)  # type: ignore[attr-defined]

    def run_freely(self, session: pytest.Session, loops: Sequence[Any], keys: list[Any]) -> Message:
        """Let the suite's own loop run all the tests. Return a result, or None, for each key."""
        logs: dict[str, list[str]] = defaultdict(list)
        readers: dict[str, VerdictReader] = {}

        def reader_of(node_id: str) -> VerdictReader:
            return readers.setdefault(node_id, VerdictReader(logs[node_id].append))

        self._recording.reader_of, self._recording.is_on = reader_of, False
        session.config.option.continue_on_collection_errors = True
        try:
            if all(loop.function(*[session for _ in loop.argnames]) is None for loop in loops):
                pytests_own_loop(session)
        except BaseException as error:
            self.interruption = error
        self._recording.reader_of = None
        results = {name: {**readers[name].result, "log": "\n".join(logs[name])} for name in readers}
        found = (self._collection.find(key, by_place=True) for key in keys)
        return {"results": [results.get(items[0].nodeid) if items else None for items in found]}

    def tear_down(self, session: pytest.Session, key: Sequence[Any] | None) -> Message:
        """End the fixtures that were kept for a test that is not coming after all."""
        upcoming = next(iter(self._collection.find(key)), None)
        call = pytest.CallInfo.from_call(
            lambda: session._setupstate.teardown_exact(upcoming), "teardown"
        )
        if not (call.excinfo and self._last):
            return {}
        self._recording.is_on = True
        report = pytest.TestReport.from_item_and_call(self._last, call)
        self._last.ihook.pytest_runtest_logreport(report=report)
        self._link.log(report.longreprtext)
        return {"teardown_error": first_line(call.excinfo.exconly()), **self._recording.take()}

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_teardown(self) -> None:
        """This comes after the test's fixtures, and so after its mocks, have ended."""
        try:
            device.synchronize()
        except Exception:
            self._facts["is_poisoned"] = True
            raise

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None]:
        """A session fixture may pick the card. A test may set the variables for its children."""
        was_guarding = self._card_variables.is_guarding
        self._card_variables.is_guarding = fixturedef.scope == "session"
        yield
        self._card_variables.is_guarding = was_guarding

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        if fixturedef.scope != "function":
            self._facts["ended_shared_fixture"] = True

    def _logged(self, error: BaseException) -> str:
        self._link.log(traceback.format_exc())
        return first_line(pytest.ExceptionInfo.from_current().exconly(tryshort=True) or str(error))

    def _set_variables(self, variables: dict[str, str]) -> None:
        for name in self._replaced.keys() - variables.keys():
            os.environ.pop(name, None)
            if (before := self._replaced.pop(name)) is not None:
                os.environ[name] = before
        for name, value in variables.items():
            if name not in self._replaced:
                self._replaced[name] = os.environ.get(name)
            os.environ[name] = value


def _has_failed_fixture(item: pytest.Item) -> bool:
    """pytest keeps a shared fixture's error, and would only raise that again in a retry."""
    fixtures = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
    results = (each.cached_result for named in fixtures.values() for each in named)
    return any(result and result[2] for result in results)
