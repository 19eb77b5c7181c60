"""An entry that stands for all the tests of another tool, such as a pytest suite."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from fnmatch import fnmatchcase
from operator import attrgetter
from typing import Any

from npuflow.suites.case import Case
from npuflow.suites.errors import InputError
from npuflow.suites.frozen import frozen
from npuflow.suites.limits import MAX_CASES, MAX_EDGES

_ADDED_UP = {"tags", "locks", "paths", "needs", "after", "env"}
_PLACES = {field.name: place for place, field in enumerate(fields(Case))}
_values_of = attrgetter(*_PLACES)


@frozen()
class Override:
    """Changes the tests whose own id matches the glob `match`, and that have `tag`."""

    match: str | None
    tag: str | None
    changes: Mapping[str, Any]
    """Values for fields of `Case`, and for the keys that only one source reads."""

    def applies_to(self, test_id: str, tags: Sequence[str]) -> bool:
        # An id such as test_add[fp16] is not a glob that matches itself.
        matches = self.match in (None, test_id) or fnmatchcase(test_id, self.match or "")
        return matches and (self.tag is None or self.tag in tags)


@frozen()
class Entry:
    source: str
    """The source's name in the registry, which is also the entry's key in a suite file."""
    settings: Any
    """The value of that key, as the source's `entry_model`."""
    template: Case
    """Holds the entry's name, and the defaults of its tests."""
    given: frozenset[str] = frozenset()
    """The fields of `template` that the user set. The source may choose the others."""
    overrides: tuple[Override, ...] = ()
    prefix: str = ""
    """Goes before a test's own id to make the name of its case."""

    @property
    def name(self) -> str:
        return self.template.name

    def case_name(self, test_id: str) -> str:
        return self.prefix + test_id

    def test_id(self, case: Case) -> str:
        """What the entry's own tool calls the case."""
        return (case.repeat_of or case.name).removeprefix(self.prefix)

    def case(self, test_id: str, **own: Any) -> Case:
        keys = self.keys(test_id, own)
        keys["name"], keys["entry"] = self.case_name(test_id), self.name
        values = list(_values_of(self.template))  # `replace` takes three times as long
        for name in keys.keys() & _PLACES:
            values[_PLACES[name]] = keys[name]
        return Case(*values)

    def keys(self, test_id: str, own: Mapping[str, Any]) -> dict[str, Any]:
        """A test's `own` keys win over the template, and overrides win last.

        Variables, tags, locks, paths and edges add up instead.
        """
        keys: dict[str, Any] = {}
        self._change(keys, own)
        for override in self.overrides:
            if override.applies_to(test_id, keys.get("tags", self.template.tags)):
                self._change(keys, override.changes)
        return keys

    def _change(self, keys: dict[str, Any], changes: Mapping[str, Any]) -> None:
        added_up: dict[str, Any] = {}
        for name in changes.keys() & _ADDED_UP:
            if before := keys.get(name, getattr(self.template, name)):
                if name == "env":
                    added_up[name] = {**before, **changes[name]}
                else:
                    added_up[name] = tuple(dict.fromkeys((*before, *changes[name])))
        keys.update(changes)
        keys.update(added_up)


def with_tests(cases: Sequence[Case], tests: Mapping[str, Sequence[Case]]) -> tuple[Case, ...]:
    """`cases` with each entry's template replaced by its `tests`, in the edges too."""
    listed = [test for case in cases for test in tests.get(case.id, (case,))]
    if len(listed) > MAX_CASES:
        raise InputError(f"The suite has over {MAX_CASES:,} cases. Select fewer tests.")
    ids: set[str] = set()
    for case in listed:
        if case.id in ids:
            raise InputError(f'Two cases have the name "{case.id}". Rename one of them.')
        ids.add(case.id)

    if not any(case.needs or case.after for case in listed):
        return tuple(listed)
    members = {entry: tuple(test.id for test in own) for entry, own in tests.items()}
    edges = (name for case in listed for name in (*case.needs, *case.after))
    if sum(len(members.get(name, (name,))) for name in edges) > MAX_EDGES:
        raise InputError(
            f"The suite has over {MAX_EDGES:,} edges, because two entries are joined test by test. "
            "Put a single case between them."
        )

    def targets(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(member for name in names for member in members.get(name, (name,)))

    return tuple(
        case
        if members.keys().isdisjoint((*case.needs, *case.after))
        else replace(case, needs=targets(case.needs), after=targets(case.after))
        for case in listed
    )
