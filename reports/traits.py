"""What the failures of one problem share, and the passes of the same functions lack."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field
from typing import NamedTuple

from npuflow.records.record import CaseRecord, Record
from npuflow.reports.conditions import Params, in_order, separating
from npuflow.suites.frozen import frozen
from npuflow.suites.text import listed, one_line

_GRID_SIDE = 20
_MOST_COMPARED = 1_000_000
"""Cases, over all problems. Each problem of a function is compared with all of its cases."""

_Function = tuple[str, str]
"""Its file and its name."""


class FunctionTally(NamedTuple):
    file: str
    function: str
    failed: int
    """With this problem."""
    cases: int

    def __str__(self) -> str:
        name = "::".join(filter(None, (self.file, self.function)))
        return f"{one_line(name, 75)} ({self.failed:,} of {self.cases:,})"


class Grid(NamedTuple):
    """The results of a problem's functions by the values of two parameters, or of one."""

    down: str
    across: str
    rows: list[str]
    columns: list[str]
    failed: Counter[tuple[str, str]]
    """With this problem, by row and column."""
    passed: Counter[tuple[str, str]]
    others: Counter[tuple[str, str]]
    """Those that failed in another way."""
    is_cut: bool


@frozen()
class Traits:
    functions: Sequence[FunctionTally] = ()
    """Those with the most failures first."""
    only_with: str = ""
    """Such as "dtype=bf16 and n > 1024"."""
    passes_with: int = 0
    """How many cases of those functions passed with such values too."""
    card: str | None = None
    """The one card on which it happened, in a run on several."""
    passes_elsewhere: bool = False
    grid: Grid | None = field(default=None, compare=False)

    @property
    def facts(self) -> dict[str, str]:
        facts = {}
        if any(function.cases > 1 for function in self.functions) or self.functions[1:]:
            facts["in"] = listed(list(map(str, self.functions)), 5)
        if self.only_with:
            rest = f" ({self.passes_with:,} with these values passed)" if self.passes_with else ""
            facts["only with"] = one_line(self.only_with) + rest
        if self.card is not None:
            rest = "" if self.passes_elsewhere else " (no case like these passed on another card)"
            facts["only on"] = f"card {one_line(self.card)}{rest}"
        return facts


class Peers:
    """The cases of each function that has a failure."""

    def __init__(self, record: Record, failures: Iterable[CaseRecord]) -> None:
        self._compared = 0
        self._has_several_cards = len(record.start.cards) > 1
        self._cases: dict[_Function | None, list[CaseRecord]] = {_function(c): [] for c in failures}
        for case in record.cases.values():
            if (peers := self._cases.get(_function(case))) is not None:
                peers.append(case)
        self._passes = {
            function: [case for case in cases if case.status == "PASS"]
            for function, cases in self._cases.items()
        }

    def traits_of(self, failures: Sequence[CaseRecord]) -> Traits:
        counts = Counter(map(_function, failures))
        tallies = [FunctionTally(*f, n, len(self._cases[f])) for f, n in counts.most_common() if f]
        if self._compared > _MOST_COMPARED:
            return Traits(tallies)
        self._compared += sum(len(self._cases[function]) for function in counts)
        passes = [case for function in counts for case in self._passes[function]]
        failed, passed = list(map(_params, failures)), list(map(_params, passes))
        separation = separating(failed, passed)
        card, *other_cards = set(map(_card, failures))
        is_one_card = self._has_several_cards and len(failures) > 1 and not other_cards
        alike = [passes[number] for number in separation.passes]
        own = {case.case.id for case in failures}
        peers = (case for function in counts for case in self._cases[function])
        others = [_params(c) for c in peers if c.status == "FAIL" and c.case.id not in own]
        passes_elsewhere = any(_card(case) not in (card, None) for case in alike)
        # A file's tests stay on one card, so a card that also passed some of them is no clue.
        is_one_card &= passes_elsewhere or card not in map(_card, passes)
        return Traits(
            tallies,
            separation.text,
            len(alike) if separation.text else 0,
            card if is_one_card else None,
            is_one_card and passes_elsewhere,
            _grid(separation.names, failed, passed, others),
        )


def _function(case: CaseRecord) -> _Function | None:
    definition = case.case.definition
    return (definition.file, definition.function) if definition else None


def _params(case: CaseRecord) -> Params:
    """A text is shown without its quotes."""
    params = case.case.definition.params if case.case.definition else {}
    return {name: value.strip("'") or value for name, value in params.items()}


def _card(case: CaseRecord) -> str | None:
    """Where its result was decided. A failed build has none."""
    return next((stage.card for stage in case.last_attempt if stage.card is not None), None)


def _grid(
    telling: Sequence[str], failed: list[Params], passed: list[Params], others: list[Params]
) -> Grid | None:
    """Of the `telling` parameters, and then of those that the most failures have."""
    values: Mapping[str, set[str]] = defaultdict(set)
    for params in (*failed, *passed, *others):
        for name, value in params.items():
            values[name].add(value)
    common = [name for name, _ in Counter(n for params in failed for n in params).most_common()]
    common.sort(key=lambda name: len(values[name]) > _GRID_SIDE)
    names = [name for name in dict.fromkeys([*telling, *common]) if len(values[name]) > 1][:2]
    if not names:
        return None
    # A page has more room downwards.
    across, down = sorted(names, key=lambda name: len(values[name])) if names[1:] else (*names, "")

    def cells(cases: list[Params]) -> Counter[tuple[str, str]]:
        having = (params for params in cases if all(name in params for name in names))
        return Counter((params.get(down, ""), params[across]) for params in having)

    rows, columns = in_order(values[down]) or [""], in_order(values[across])
    failed_cells = cells(failed)
    return Grid(
        down,
        across,
        _around(rows, {row for row, _ in failed_cells}),
        _around(columns, {column for _, column in failed_cells}),
        failed_cells,
        cells(passed),
        cells(others),
        is_cut=max(len(rows), len(columns)) > _GRID_SIDE,
    )


def _around(values: list[str], failing: set[str]) -> list[str]:
    """As many as fit, around the first that fails."""
    first = next((at for at, value in enumerate(values) if value in failing), 0)
    start = max(0, min(first - _GRID_SIDE // 2, len(values) - _GRID_SIDE))
    return values[start : start + _GRID_SIDE]
