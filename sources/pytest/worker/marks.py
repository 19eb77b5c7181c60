"""Read what a test's marks tell the runner."""

from __future__ import annotations

import pytest

from .link import Message

_NOT_TAGS = ("filterwarnings", "npuflow", "parametrize", "skipif", "usefixtures")


def describe_marks(item: pytest.Item) -> Message:
    test: Message = {}
    for mark in reversed(list(item.iter_markers())):  # the nearest comes last, and wins
        if mark.name == "npuflow":
            needs = test.setdefault("needs", {})
            needs.update({key: _as_text(value) for key, value in mark.kwargs.items()})
            needs.update({repr(value): "" for value in mark.args})
        elif mark.name not in _NOT_TAGS:
            test.setdefault("marks", []).append(mark.name)
        if mark.name == "xdist_group":
            test["group"] = str(mark.args[0] if mark.args else mark.kwargs.get("name", "default"))
    if expects := expectation(item):
        test["expects"] = expects
    return test


def expectation(item: pytest.Item) -> str:
    """The status that the test's marks give it in this process: skipped, xfailed, or none."""
    owners = (getattr(item, "cls", None), getattr(item, "_obj", None))
    if any(getattr(owner, "__unittest_skip__", False) is True for owner in owners):
        return "skipped"
    expects = ""
    for mark in item.iter_markers():
        if mark.name == "skip" or (mark.name == "skipif" and _surely_holds(mark)):
            return "skipped"
        if mark.name == "xfail" and _surely_holds(mark):
            expects = "xfailed"
    return expects


def _surely_holds(mark: pytest.Mark) -> bool:
    """A condition that is text, or an object, is pytest's to evaluate as the test starts."""
    conditions = (mark.kwargs["condition"],) if "condition" in mark.kwargs else mark.args
    return not conditions or any(isinstance(each, int) and each for each in conditions)


def _as_text(value: object) -> str | list[str]:
    """As it would be written in a suite file."""
    return [str(item) for item in value] if isinstance(value, (list, tuple, set)) else str(value)
