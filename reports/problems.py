"""Group the failures of a run by their cause, so that one broken header reads as one problem."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache

from npuflow.records.layout import file_name
from npuflow.records.outcomes import Raised
from npuflow.records.record import CaseRecord, Record
from npuflow.records.signature import error_of, without_arrays, without_values, words_in
from npuflow.reports import results
from npuflow.reports.traits import Peers, Traits
from npuflow.suites.text import counted, one_line

MOST_DESCRIBED = 100
"""Later problems get no traits."""

# Addresses, times and process ids differ between two sightings of one error.
_INCIDENTAL = re.compile(r"0x[\da-f]{6,}|\d+:\d\d:\d\d[.,\d]*|==\d+==|(?<=[A-Z])\(\d+,[^)]*\)")
_SAME_IN_ANY_PLACE = ("ImportError", "ModuleNotFoundError")


@dataclass(slots=True)
class Problem:
    cases: list[CaseRecord] = field(default_factory=list)
    """Those that passed last time come first."""
    errors: list[Raised] = field(default_factory=list)
    """One for each case."""
    blocked: list[CaseRecord] = field(default_factory=list)
    """The cases that could not run because of these."""
    traits: Traits = field(default_factory=Traits)

    @property
    def error(self) -> str:
        """On one line; empty if the first case printed nothing."""
        return error_line(self.errors[0])

    @property
    def title(self) -> str:
        first = self.cases[0]
        error = self.error or results.why(first)
        if len(self.cases) == 1:
            return f"{one_line(first.case.id)} failed: {error}"
        return f"{counted(len(self.cases), 'case')} failed in the same way: {error}"

    @property
    def facts(self) -> dict[str, str]:
        """What its cases share, by label, in the words that every report uses."""
        facts = {"raised at": one_line(self.errors[0].place), **self.traits.facts}
        return {label: text for label, text in facts.items() if text}


def error_line(error: Raised, lines: int = 2) -> str:
    """The start of a typed error, or the last line of what a log said."""
    if not error.place:
        return one_line(error.message.rpartition("\n")[2])
    start = " ".join([*filter(str.strip, without_arrays(error.message).split("\n"))][:lines])
    return one_line(f"{error.type}: {start}".removesuffix(": "), limit=100 * lines)


def by_history(record: Record, cases: Iterable[CaseRecord]) -> dict[str, list[str]]:
    """The ids of failed cases, under what history says of them."""
    ids = defaultdict(list)
    for case in cases:
        ids[results.history_text(record.start, case.case)].append(case.case.id)
    return ids


def tally(problems: Sequence[Problem]) -> str:
    failures = sum(len(problem.cases) for problem in problems)
    return f"{counted(len(problems), 'problem')} in {counted(failures, 'failed case')}"


def problems_of(record: Record) -> list[Problem]:
    """New ones first, and then the larger ones."""
    failures = sorted(record.failures, key=lambda case: not results.is_new(case))
    if not failures:
        return []
    errors = [_error(record, case) for case in failures]
    sources = list(map(_source, failures, errors))
    # A value of one case's parameter may be a fixed word in the messages of its siblings.
    values: dict[Hashable, set[str]] = defaultdict(set)
    for case, source in zip(failures, sources, strict=True):
        definition, name = case.case.definition, case.case.name
        values[source].update(definition.params.values() if definition else name.split("[")[1:])
    words = {source: words_in(own) for source, own in values.items()}

    problems: list[Problem] = []
    by_cause: dict[Hashable, Problem] = {}
    by_case: dict[str, Problem] = {}
    pattern = cache(lambda source, message: without_values(message, words[source]))
    for case, error, source in zip(failures, errors, sources, strict=True):
        causes = [(source, pattern(source, error.message)), *_very_words(case, error)]
        problem = next((by_cause[cause] for cause in causes if cause in by_cause), None)
        if problem is None:
            problems.append(problem := Problem())
        by_cause |= {cause: problem for cause in causes if cause not in by_cause}
        by_case[case.case.id] = problem
        problem.cases.append(case)
        problem.errors.append(error)
    for case in (case for case in record.cases.values() if case.ended and case.ended.blocked_by):
        if problem := by_case.get(record.cause_of(case).case.id):
            problem.blocked.append(case)

    problems.sort(key=lambda own: (not results.is_new(own.cases[0]), -len(own.cases)))
    peers = Peers(record, [case for own in problems[:MOST_DESCRIBED] for case in own.cases])
    for problem in problems[:MOST_DESCRIBED]:
        problem.traits = peers.traits_of(problem.cases)
    return problems


def _error(record: Record, case: CaseRecord) -> Raised:
    stage = results.last_stage(case)
    if not stage or not stage.failed:
        return Raised(case.outcome, "", "")
    return error_of(stage, record.folder / stage.log)


def _source(case: CaseRecord, error: Raised) -> Hashable:
    """Errors from one source are alike if they differ only in values.

    One wrong kernel gives each shape of its matrix the same complaint, with other numbers.
    """
    stage, planned = results.last_stage(case), case.case
    if error.place:
        return error.type, "" if error.type in _SAME_IN_ANY_PLACE else error.place
    matrix = (planned.repeat_of or planned.name).partition("[")[0]
    ending = stage and (stage.stage, without_values(stage.reason, frozenset()))
    return error.type, ending, matrix, planned.variant


def _very_words(case: CaseRecord, error: Raised) -> list[Hashable]:
    """Unrelated cases share a cause if their logs have the same error, word for word."""
    stage, planned, message = results.last_stage(case), case.case, error.message
    if not stage or not message or stage.error or error.type == "AssertionError":
        return []
    for own in (file_name(planned.id), planned.name):
        if own in message:
            message = re.sub(rf"(?<!\w){re.escape(own)}(?!\w)", "", message)
    return [(error.type, stage.stage, stage.reason, _INCIDENTAL.sub("", message))]
