"""Make a file's tests only when a worker is asked for one of them.

In a large suite, that takes most of the collection's time and memory. Every file is still imported,
since another file may rely on what that does.
"""

from __future__ import annotations

import re
from functools import partial
from typing import Any

import pytest

from .portability import source_of

_SEES_ALL_TESTS = re.compile(r"session\.(items|testscollected)")
_LOOP = re.compile(r"for \w+ in items:|(?s:def pytest_collection_modifyitems\(.*?\))")
_RELATES_TESTS = re.compile(
    r"\b(items|session|global|next)\b|[-+|]=|\] *=[^=]|\.(append|add|pop)\("
)


class Deferral:
    def __init__(self) -> None:
        self._waiting: dict[str, pytest.Module] = {}
        self._places: dict[Any, int] = {}
        self._is_over = self._is_making = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> pytest.CollectReport | None:
        self._places.setdefault(collector.path, len(self._places))
        if self._is_over or type(collector) is not pytest.Module:
            return None
        if str(collector.path) in self._waiting or not _treats_tests_alone(collector.config):
            return None
        call = pytest.CallInfo.from_call(lambda: collector.obj, "collect")
        if call.excinfo:
            vars(collector)["collect"] = partial(_raise, call.excinfo.value)
            return None
        self._is_over = bool(_SEES_ALL_TESTS.search(source_of(call.result)))
        if self._is_over:
            return None
        self._waiting[str(collector.path)] = collector
        return pytest.CollectReport(collector.nodeid, "passed", None, [])

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Any:
        """A conftest.py or a file that came later may need all the tests after all."""
        self._session, needs_all, self._is_over = session, self._is_over, True
        if self._waiting and not self._is_making and (needs_all or not self._may_wait(session)):
            while self._waiting:
                items += self._items_of(self._waiting.popitem()[1])
            items.sort(key=lambda item: self._places.get(item.path, 0))
        yield

    def make(self, path: str) -> list[pytest.Item]:
        """The file's tests, unless they have been made before."""
        if path not in self._waiting:
            return []
        session, items = self._session, self._items_of(self._waiting.pop(path))
        self._is_making = True
        config = session.config
        config.hook.pytest_collection_modifyitems(session=session, config=config, items=items)
        return items

    def _may_wait(self, session: pytest.Session) -> bool:
        conftests = session.config.pluginmanager._conftest_plugins
        sees_all = any(_SEES_ALL_TESTS.search(source_of(each)) for each in conftests)
        return not sees_all and _treats_tests_alone(session.config)

    def _items_of(self, module: pytest.Module) -> list[pytest.Item]:
        getattr(module.session, "_collection_cache", {}).pop(module, None)
        return list(module.session.genitems(module))


def _treats_tests_alone(config: pytest.Config) -> bool:
    """Whether no hook's work on one collected test depends on the others."""
    hook = config.hook
    for each in (
        *hook.pytest_collection_modifyitems.get_hookimpls(),
        *hook.pytest_collection_finish.get_hookimpls(),
    ):
        if each.function.__module__.partition(".")[0] not in ("_pytest", __package__):
            source = source_of(each.function)
            if not source or _RELATES_TESTS.search(_LOOP.sub("", source)):
                return False
    return True


def _raise(error: BaseException) -> None:
    """A file whose import has failed must not be imported twice."""
    raise error
