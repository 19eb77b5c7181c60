"""What the cards really did while they were held, as far as the vendor's tool and the tests say."""

from collections.abc import Iterator, Sequence
from heapq import nlargest
from operator import itemgetter
from typing import NamedTuple

from npuflow.records.events import CardUsed, SlotState
from npuflow.records.record import CaseRecord, Record
from npuflow.reports.observation import Observation, slot_states
from npuflow.scheduling.analysis.advice import DeviceLoad
from npuflow.scheduling.analysis.idle import union

_HUNGRIEST = 10
_LEAST_SAMPLES = 10
"""Fewer say little of how busy a card was."""


class CardWork(NamedTuple):
    card: str
    held_s: float
    worked_s: float | None
    """None if the vendor's tool has not said enough of how busy the card was."""
    peak_bytes: int
    """Of all processes on it, ours or not."""
    total_bytes: int
    samples: Sequence[CardUsed]


class DeviceUse(NamedTuple):
    cards: list[CardWork]
    """Those that were sampled."""
    hungriest: list[tuple[str, int]]
    """Cases, with the most that they had of a card's memory."""

    @property
    def held_s(self) -> float:
        """Summed over the cards that have a `worked_s`."""
        return sum(card.held_s for card in self.cards if card.worked_s is not None)

    @property
    def worked_s(self) -> float:
        return sum(card.worked_s or 0.0 for card in self.cards)


def device_use(record: Record, run: Observation) -> DeviceUse:
    peaks = (
        (name, stage.device_memory_bytes)
        for name, case in record.cases.items()
        for stage in case.stages
        if stage.device_memory_bytes
    )
    # A case that ran twice is there twice, and its larger peak counts.
    largest = dict(nlargest(4 * _HUNGRIEST, peaks, key=itemgetter(1))[::-1])
    hungriest = nlargest(_HUNGRIEST, largest.items(), key=itemgetter(1))
    return DeviceUse(list(_cards(record, run)), hungriest)


def peak_bytes(case: CaseRecord) -> int:
    return max((stage.device_memory_bytes for stage in case.stages), default=0)


def device_load(use: DeviceUse, run: Observation) -> DeviceLoad | None:
    """For the advice. None unless it is known how long each card worked."""
    cards = {card.card: card for card in use.cards if card.worked_s is not None}
    used = {run.cards[slot // run.pools.slots] for s in run.timeline.spans for slot in s.slots}
    if not used or not used <= cards.keys():
        return None
    size_bytes = min(card.total_bytes for card in cards.values())
    return DeviceLoad(
        use.worked_s,
        run.pools.card_free_bytes if any(run.pools.card_free_bytes) else (size_bytes,),
        {number: peak for number, case in enumerate(run.cases) if (peak := peak_bytes(case))},
        {number for number, case in enumerate(run.cases) if case.metrics},
    )


def _cards(record: Record, run: Observation) -> Iterator[CardWork]:
    for number, card in enumerate(run.cards):
        if not (samples := [sample for sample in record.card_uses if sample.card == card]):
            continue
        locked = [
            (change.at_s, end_s)
            for change, end_s in slot_states(record)
            if change.card == card and change.state is SlotState.HELD
        ]
        runs = [
            (span.start_s, span.end_s)
            for span in run.timeline.spans
            if any(slot // run.pools.slots == number for slot in span.slots)
        ]
        held_s = sum(end_s - start_s for start_s, end_s in union(locked + runs))
        known = [(s.at_s - s.start_s, s.busy) for s in samples if s.busy is not None]
        sampled_s = sum(seconds for seconds, _ in known)
        worked_s = sum(seconds * busy for seconds, busy in known)
        yield CardWork(
            card,
            held_s,
            held_s * worked_s / sampled_s if sampled_s and len(known) >= _LEAST_SAMPLES else None,
            max(sample.used_bytes for sample in samples),
            samples[-1].total_bytes,
            samples,
        )
