"""How often each case of a `--repeat` run failed, and on which cards."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from npuflow.records.record import CaseRecord, Record
from npuflow.reports.text import percent


class Rate(NamedTuple):
    runs: int
    failures: int

    @property
    def share(self) -> float:
        return self.failures / self.runs

    def __str__(self) -> str:
        return f"{self.failures:,} of {self.runs:,} ({percent(self.share)})"


class RepeatRates(NamedTuple):
    case: str
    total: Rate
    by_card: dict[str, Rate]
    """A run on several cards counts for each of them."""


def repeats_of(record: Record, cases: Iterable[CaseRecord]) -> list[RepeatRates]:
    """The highest failure rate first. Copies that were skipped or never ran do not count."""
    copies: dict[str, list[CaseRecord]] = defaultdict(list)
    for case in cases:
        if case.case.repeat_of and case.status != "SKIP":
            copies[case.case.original_id].append(case)
    repeats = [RepeatRates(id, _rate(own), _by_card(record, own)) for id, own in copies.items()]
    return sorted(repeats, key=lambda repeat: -repeat.total.share)


def _by_card(record: Record, copies: list[CaseRecord]) -> dict[str, Rate]:
    by_card: dict[str, list[CaseRecord]] = {card: [] for card in record.start.cards}
    for copy in copies:
        for card in (card for stage in copy.last_attempt for card in stage.cards):
            by_card.setdefault(card, []).append(copy)
    return {card: _rate(own) for card, own in by_card.items() if own}


def _rate(copies: list[CaseRecord]) -> Rate:
    return Rate(len(copies), sum(copy.status == "FAIL" for copy in copies))
