"""Tell a known failure from a new one, and pin a run's failures as known.

In a kind of card, a case's id and a way of failing, `*` stands for any text and `\\*` for a star.
"""

import fnmatch
import glob
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from npuflow.records.logs import last_output
from npuflow.records.outcomes import Ending, Outcome, StageFacts
from npuflow.records.planned import PinnedFailures
from npuflow.records.record import CaseRecord, Record, StageRecord
from npuflow.records.signature import signature, without_values, words_in
from npuflow.runner.execution.baseline import Baseline, Pin, plain_text
from npuflow.suites.case import Definition, Stage
from npuflow.suites.frozen import frozen
from npuflow.suites.messages import quoted_list
from npuflow.suites.text import one_line

_STAR = re.compile(r"(?<!\\)\*")
_GTEST_FAILED = re.compile(r"^\[  FAILED  \] ([^\s,]+\.[^\s,]+)", re.MULTILINE)
_WAY_CHARS = 200


class KnownFailures:
    """Those of one kind of card."""

    def __init__(self, kinds: Mapping[str, Mapping[str, Pin]], card_kind: str) -> None:
        self._exact: dict[str, list[_PinLine]] = {}
        self._globs: list[_PinLine] = []
        for kind, pins in kinds.items():
            is_ours = _matcher(plain_text(kind))(plain_text(card_kind))
            for name, pin in pins.items() if is_ours else ():
                entry = _PinLine(kind, name, pin)
                if _STAR.search(name):
                    self._globs.append(entry)
                else:
                    self._exact.setdefault(name.replace("\\*", "*"), []).append(entry)

    def summary(self) -> PinnedFailures | None:
        pins = [entry.pin for entries in (*self._exact.values(), self._globs) for entry in entries]
        since = min((pin.since.isoformat() for pin in pins if pin.since), default=None)
        return PinnedFailures(len(pins), since) if pins else None

    def entries_of(self, case_id: str) -> list["_PinLine"]:
        globs = (entry for entry in self._globs if _matcher(entry.name)(case_id))
        return [*self._exact.get(case_id, ()), *globs]

    def excuse(self, case_id: str, ways: list[str]) -> str | None:
        """What to say of a failure, if every way in which the case failed is a known one."""
        pins = [entry.pin for entry in self.entries_of(case_id)]
        found = [
            next((pin for pin in pins if any(_matcher(own)(way) for own in pin.fails)), None)
            for way in ways
        ]
        if not all(found) or not (pin := found[0]):
            return None
        since = f" since {pin.since}" if pin.since else ""
        why = " ".join(filter(None, (pin.reason, pin.link))) or ways[0]
        return one_line(f"known failure{since}: {why}", limit=1000)

    def fixed(self, record: Record) -> list["_PinLine"]:
        """The entries whose cases have passed. A glob counts only once a whole run shows that."""
        has_passed: dict[_PinLine, bool] = {}
        for name, case in record.cases.items() if self._exact or self._globs else ():
            for entry in self.entries_of(name):
                passed = case.outcome in (Outcome.PASSED, Outcome.LEAKY)
                has_passed[entry] = passed and has_passed.get(entry, True)
        start = record.start
        if start.options.get("stages") == "build":  # a build that passes says nothing of the run
            return []
        is_whole = start.kind == "full" and not start.shard
        return [
            entry
            for entry, passed in has_passed.items()
            if passed and not entry.pin.flaky and (is_whole or not _STAR.search(entry.name))
        ]

    def notices(self, record: Record) -> Iterator[str]:
        if fixed := [entry.name for entry in self.fixed(record)]:
            yield (
                f"Passed, though pinned as a known failure: {quoted_list(fixed)}. To remove the "
                "pin, run `npuflow baseline SUITE --from RESULTS --failures` on this run."
            )
        if changed := [case.case.id for case in record.failures if self.entries_of(case.case.id)]:
            yield f"Failed in another way than the baseline has pinned: {quoted_list(changed)}."


@frozen()
class _PinLine:
    kind: str
    name: str
    pin: Pin = field(compare=False)


@dataclass(slots=True)
class PinChanges:
    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    unpinnable: list[str] = field(default_factory=list)
    """Failures with no failed stage, such as a pass that `xfail` forbids."""


def pin_failures(record: Record, baseline: Baseline) -> PinChanges:
    """Add what failed and remove what passed. All that a person has written of a case stays."""
    kind, changes = record.start.card_kind, PinChanges()
    known = KnownFailures(baseline.failures, kind)
    for entry in known.fixed(record):
        if entry.kind == kind:  # one for several kinds of card may still fail on the others
            del baseline.failures[kind][entry.name]
            changes.removed.append(entry.name)
    pins = baseline.failures.setdefault(kind, {})
    for case in record.failures:
        name, ways = case.case.id, _ways_in(record, case)
        if not ways:
            changes.unpinnable.append(name)
        elif not known.excuse(name, ways):
            old = pins.get(_literal(name)) or Pin(since=record.start.started_at.date())
            fails = dict.fromkeys((*(old.fails if old.flaky else ()), *map(_pattern_for, ways)))
            pins[_literal(name)] = old.model_copy(update={"fails": tuple(fails)})
            changes.added.append(name)
    return changes


def _ways_in(record: Record, case: CaseRecord) -> list[str]:
    stage = case.last_attempt[-1] if case.stages else None
    if not stage or not stage.failed:
        return []
    return ways_of_failing(stage.stage, stage, record.folder / stage.log, case.case.definition)


def ways_of_failing(
    stage: Stage, facts: StageFacts | StageRecord, log: Path, definition: Definition | None
) -> list[str]:
    """Each failed test inside the case is a way of its own, so that one more is not excused."""
    values = definition.params.values() if definition else ()
    how = signature(facts, log, values)
    inner = [
        f"{how.kind}: test {test.name}: {without_values(test.message, words_in(values))}"
        for test in facts.tests
        if test.status == "FAIL"
    ]
    if not inner:
        is_ours = how.kind == "failed" and facts.ending is Ending.FAILED  # such as a bad metric
        names = _GTEST_FAILED.findall(last_output(log, facts, lines=10_000))
        inner = [without_values(facts.detail, set()) if is_ours else str(how)]
        inner += (f"test {name}" for name in dict.fromkeys(names))
    return [way if stage is Stage.RUN else f"{stage}: {way}" for way in map(plain_text, inner)]


def _literal(text: str) -> str:
    return text.replace("*", "\\*")


def _pattern_for(way: str) -> str:
    """The beginning says enough, and keeps the line short."""
    if len(way) <= _WAY_CHARS:
        return _literal(way)
    return _literal(way[:_WAY_CHARS].rstrip("\\")) + "*"


@cache
def _matcher(pattern: str) -> Callable[[str], object]:
    parts = (glob.escape(part.replace("\\*", "*")) for part in _STAR.split(pattern))
    return re.compile(fnmatch.translate("*".join(parts))).match
