"""A timeline laid out for drawing: a lane for each card slot and each worker that was used."""

from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

from npuflow.records.outcomes import Ending
from npuflow.reports.observation import Observation
from npuflow.scheduling.analysis.health import ScheduleHealth
from npuflow.scheduling.analysis.run_conditions import Stretch
from npuflow.scheduling.analysis.timeline_index import PoolKind
from npuflow.scheduling.workload import RUN
from npuflow.suites.case import STAGES

_WORKER_WORDS = {PoolKind.CPU: "CPU run", PoolKind.BUILD: "build", PoolKind.VERIFY: "verify"}


class Look(StrEnum):
    BUILD = "build"
    RUN = "run"
    VERIFY = "verify"
    REPEATED = "repeated"
    """Its case was tried again."""
    INTERRUPTED = "interrupted"
    FAILED = "failed"


class Bar(NamedTuple):
    span: int
    case: int
    start_s: float
    end_s: float
    look: Look
    critical: bool
    cards: float
    """More than 1 for a run that also has bars in other lanes, and less for a share."""


class Lane(NamedTuple):
    label: str
    pool: PoolKind
    tracks: list[list[Bar]]
    """Those that fill the lane, and then those that share it. No bars of one track overlap."""
    idle: Sequence[Stretch] = ()
    card: str | None = None
    slot: int = 0

    @property
    def bars(self) -> list[Bar]:
        return [bar for track in self.tracks for bar in track]

    @property
    def busy_s(self) -> float:
        return sum((bar.end_s - bar.start_s) * min(bar.cards, 1) for bar in self.bars)

    def strips(self) -> Iterator[tuple[float, float, list[Bar]]]:
        """Each track, after its top and its height as shares of the lane's height."""
        whole, *shared = self.tracks
        yield 0.0, 1.0, whole
        count = max(2, len(shared))  # A share never looks like a whole card.
        yield from ((number / count, 1 / count, bars) for number, bars in enumerate(shared))

    def add(self, bar: Bar) -> None:
        """In order of start."""
        for track in self.tracks[1:] if bar.cards < 1 else self.tracks:
            if not track or track[-1].end_s <= bar.start_s:
                track.append(bar)
                return
        self.tracks.append([bar])


def lanes_of(run: Observation, health: ScheduleHealth) -> list[Lane]:
    """Cards first. `health` is that of the run, or of its plan."""
    indexed, slots = health.indexed, run.pools.slots
    lanes: dict[PoolKind, list[Lane]] = {pool: [] for pool in PoolKind}
    if uses_cards(run):
        for slot, idle in enumerate(health.idle):
            card, own = run.cards[slot // slots], slot % slots
            label = f"card {card}" if slots == 1 else f"card {card} slot {own}"
            lanes[PoolKind.CARDS].append(Lane(label, PoolKind.CARDS, [[]], idle, card, own))
    critical = {link.span for link in health.critical_path}
    is_real = indexed.timeline is run.timeline
    for index, span in enumerate(indexed.timeline.spans):
        pool, lane = indexed.pools[index], indexed.lanes[index]
        if lane == len(lanes[pool]):
            lanes[pool].append(Lane(f"{_WORKER_WORDS[pool]} {lane + 1}", pool, [[]]))
        look = _look(run, index) if is_real else Look(STAGES[span.stage])
        cards = run.cases[span.case].case.cards if pool is PoolKind.CARDS else 1
        bar = Bar(index, span.case, span.start_s, span.end_s, look, index in critical, cards)
        for own in (lane, *span.other_slots):
            lanes[pool][own].add(bar)
    return [lane for pool in PoolKind for lane in lanes[pool]]


def uses_cards(run: Observation) -> bool:
    workload = run.workload
    pairs = zip(workload.has_stage, workload.uses_card, strict=True)
    return any(has_stage[RUN] and on_card for has_stage, on_card in pairs)


def _look(run: Observation, index: int) -> Look:
    span, stage = run.timeline.spans[index], run.stages[index]
    if stage.failed and not stage.inconclusive:
        return Look.FAILED
    if stage.ending is Ending.INTERRUPTED:
        return Look.INTERRUPTED
    return Look.REPEATED if span in run.circumstances.losses else Look(stage.stage)
