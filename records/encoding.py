"""Events as lines of JSON, and back.

After the first line, a field that has its default is left out. So a changed default needs a new
version.

The journal of a large suite is shortened in two more ways. Its cases follow the first line, a
thousand to a line, each with only the fields in which it differs from the one before. And a list of
cases names them by their numbers, as ranges.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import fields, replace
from functools import cache
from operator import attrgetter
from typing import Annotated, Any

from pydantic import Field, TypeAdapter
from pydantic_core import to_json, to_jsonable_python

from npuflow.records.events import JOURNAL_VERSION, BatchPassed, Event, Replanned, RunStarted
from npuflow.records.migration import upgraded_start
from npuflow.records.planned import PlannedCase
from npuflow.suites.errors import InputError

CASES_PER_LINE = 1000

_CASE_FIELDS = [field.name for field in fields(PlannedCase)]
_values_of = attrgetter(*_CASE_FIELDS)
_ORDERS = ("order", "run_order", "verify_order")

_Ranges = list[list[int] | str]
"""A case that was added during the run has no number, and so keeps its id."""


@cache
def _reading_adapter() -> TypeAdapter[Event]:
    return TypeAdapter(Annotated[Event, Field(discriminator="event")])


@cache
def _adapter_of(kind: type) -> TypeAdapter[Any]:
    """A run writes few kinds of event. An adapter for all kinds would delay its start."""
    return TypeAdapter(kind)


class EventEncoder:
    def __init__(self, planned_ids: Sequence[str]) -> None:
        self._numbers: dict[str, int] = {}
        if len(planned_ids) > CASES_PER_LINE:
            self._numbers = {name: number for number, name in enumerate(planned_ids)}

    def lines(self, event: Event) -> Iterator[bytes]:
        if isinstance(event, RunStarted):
            yield from self._first_lines(event)
            return
        kind: type = type(event)
        if self._numbers and isinstance(event, Replanned | BatchPassed):
            own = _adapter_of(kind).dump_python(event, mode="json", exclude_defaults=True)
            yield to_json(_with_lists({"event": event.event, **own}, self._ranges)) + b"\n"
        else:
            own = _adapter_of(kind).dump_json(event, exclude_defaults=True)
            yield b'{"event":"%s",%s\n' % (event.event.encode(), own[1:])

    def _first_lines(self, start: RunStarted) -> Iterator[bytes]:
        """To leave out defaults needs an adapter, for which the first build would have to wait."""
        if not self._numbers:
            yield to_json(start) + b"\n"
            return
        cases = start.cases
        head = to_jsonable_python(replace(start, cases=())) | {"case_count": len(cases)}
        yield to_json(_with_lists(head, self._ranges)) + b"\n"
        for first in range(0, len(cases), CASES_PER_LINE):
            yield to_json(list(_differences(cases[first : first + CASES_PER_LINE]))) + b"\n"

    def _ranges(self, ids: Iterable[str]) -> _Ranges:
        ranges: _Ranges = []
        for name in ids:
            if (number := self._numbers.get(name)) is None:
                ranges.append(name)
            elif ranges and isinstance(last := ranges[-1], list) and last[1] == number:
                last[1] += 1
            else:
                ranges.append([number, number + 1])
        return ranges


class EventDecoder:
    """Give it each line in turn. A bad one raises ValueError, KeyError or TypeError."""

    def __init__(self, keeps_cases: bool = True) -> None:
        """Without `keeps_cases`, the first event of a large suite has none, which saves memory."""
        self._keeps_cases = keeps_cases
        self._head: dict[str, Any] | None = None
        self._cases: list[PlannedCase] = []
        self._cases_to_come = 0
        self._ids: list[str] = []

    def event(self, line: bytes) -> Event | None:
        """None while the first event is not complete."""
        if self._head is None:
            self._head = _current_start(json.loads(line))
            self._cases_to_come = self._head.get("case_count", 0)
            return None if self._cases_to_come else _reading_adapter().validate_python(self._head)
        if self._cases_to_come:
            return self._start_with(list(_cases_from(json.loads(line))))
        if self._ids:
            return _reading_adapter().validate_python(_with_lists(json.loads(line), self._named))
        return _reading_adapter().validate_json(line)

    def _start_with(self, cases: Sequence[PlannedCase]) -> Event | None:
        assert self._head
        self._ids += [case.id for case in cases]
        if self._keeps_cases:
            self._cases += cases
        if len(self._ids) < self._cases_to_come:
            return None
        self._cases_to_come = 0
        head, all_cases, self._head, self._cases = self._head, self._cases, {}, []
        return _reading_adapter().validate_python(
            _with_lists(head, self._named) | {"cases": all_cases}
        )

    def _named(self, ranges: _Ranges) -> list[str]:
        parts = ([part] if isinstance(part, str) else self._ids[slice(*part)] for part in ranges)
        return [name for part in parts for name in part]


def _current_start(start: dict[str, Any]) -> dict[str, Any]:
    if (version := start["version"]) > JOURNAL_VERSION:
        raise InputError(
            f"this journal has version {version}, and this npuflow reads up to "
            f"{JOURNAL_VERSION}. Upgrade npuflow."
        )
    return upgraded_start(start) if version == 1 else start


def _with_lists(event: dict[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    """With each of its lists of cases converted."""
    for name in ("cases",) if event["event"] == "batch_passed" else _ORDERS:
        if event.get(name):
            event[name] = convert(event[name])
    for batch in event.get("batches", ()):
        batch["cases"] = convert(batch["cases"])
    return event


def _differences(cases: Iterable[PlannedCase]) -> Iterator[dict[str, Any]]:
    before = _values_of(PlannedCase("", ()))
    for case in cases:
        values = _values_of(case)
        triples = zip(_CASE_FIELDS, values, before, strict=True)
        yield {name: value for name, value, old in triples if value is not old and value != old}
        before = values


def _cases_from(differences: Iterable[dict[str, Any]]) -> Iterator[PlannedCase]:
    """What two cases have in common is one object."""
    values = dict(zip(_CASE_FIELDS, _values_of(PlannedCase("", ())), strict=True))
    for changed in differences:
        own = _adapter_of(PlannedCase).validate_python({"name": "", "stages": ()} | changed)
        values |= {name: getattr(own, name) for name in changed}
        yield PlannedCase(*values.values())
