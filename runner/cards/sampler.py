"""Sample the memory and the work of a run's cards, for its journal and for its commands."""

import asyncio
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from npuflow.devices.card import CardUsage
from npuflow.processes.commands import Running, command_ids
from npuflow.records.events import CardUsed
from npuflow.runner.cards.slots import Slot
from npuflow.runner.cards.survey import CardSurvey
from npuflow.runner.results.recorder import Recorder

SHARED_PAUSE_S = 0.5
PAUSE_S = 1.0
"""Where no card is shared. It grows to a tenth of the run's age, up to the limit below."""
_LONGEST_PAUSE_S = 10.0
_REST = 4  # times as long as the tool took, so that a slow tool is called less often
_SHORTEST_EVENT_S = 1.0  # which is also about how far back the tools look for their utilisation
_EVENTS_PER_AGE = 200  # so that a card has only 1,200 events in ten hours


@dataclass(slots=True)
class _Samples:
    """Those of one card that the journal does not have yet."""

    start_s: float
    end_s: float = 0.0
    usages: list[CardUsage] = field(default_factory=list)


class CardSampler:
    """Nothing ever waits for it."""

    def __init__(self, slots: Sequence[Slot], survey: CardSurvey, recorder: Recorder) -> None:
        self._slots = slots
        self._survey = survey
        self._recorder = recorder
        self._samples: dict[int, _Samples] = {}
        self._sampling: asyncio.Task[None] | None = None
        self._began_at = self._answered_at = time.monotonic()
        self._rest_s = 0.0

    def poll(self) -> None:
        """Call it often."""
        if not self._survey.has_tool:
            return
        held = self._held()
        for card in self._samples.keys() - held:
            self._write(card)
            del self._samples[card]
        is_due = not self._sampling and time.monotonic() >= self._answered_at + self._pause_s()
        # A card that was filled is watched too, so that it comes back once it has been emptied.
        if is_due and (held or self._survey.filled):
            self._sampling = asyncio.create_task(self._sample())

    def close(self) -> None:
        if self._sampling:
            self._sampling.cancel()
        for card in self._samples:
            self._write(card)

    def _held(self) -> set[int]:
        return {slot.card_number for slot in self._slots if slot.lock.held}

    def _pause_s(self) -> float:
        if len(self._slots) > len(self._survey.cards) or any(s.runs > 1 for s in self._slots):
            return max(SHARED_PAUSE_S, self._rest_s)
        age_s = self._answered_at - self._began_at
        return max(PAUSE_S, min(age_s / 10, _LONGEST_PAUSE_S), self._rest_s)

    async def _sample(self) -> None:
        asked_at, held = time.monotonic(), self._held()
        await asyncio.shield(self._survey.measure())
        usages = self._survey.usages
        ours = {card: usages[card] for card in held & self._held() & usages.keys()}
        for card, usage in ours.items():
            self._add(card, usage)
        pids = {pid for usage in ours.values() for pid in usage.processes}
        ids = await asyncio.to_thread(command_ids, pids)
        for card, usage in ours.items():
            self._charge_commands(card, usage, ids, asked_at)
        pause_s, self._answered_at = self._pause_s(), time.monotonic()
        self._rest_s = _REST * (self._answered_at - asked_at)
        if not usages:  # a tool that does not know is asked ever more rarely
            self._rest_s = max(self._rest_s, 2 * pause_s)
        self._sampling = None

    def _add(self, card: int, usage: CardUsage) -> None:
        now_s = self._recorder.now_s()
        samples = self._samples.setdefault(card, _Samples(max(0.0, now_s - _SHORTEST_EVENT_S)))
        samples.end_s = now_s
        samples.usages.append(usage)
        if now_s - samples.start_s >= max(_SHORTEST_EVENT_S, now_s / _EVENTS_PER_AGE):
            self._write(card)

    def _write(self, card: int) -> None:
        samples = self._samples[card]
        if not samples.usages:
            return
        busy = [usage.busy for usage in samples.usages if usage.busy is not None]
        event = CardUsed(
            at_s=round(samples.end_s, 3),
            start_s=round(samples.start_s, 3),
            card=self._survey.cards[card].id,
            used_bytes=max(usage.total_bytes - usage.free_bytes for usage in samples.usages),
            total_bytes=samples.usages[-1].total_bytes,
            busy=round(fmean(busy), 3) if busy else None,
        )
        self._recorder.add(event, is_news=False)
        self._samples[card] = _Samples(samples.end_s)

    def _charge_commands(
        self, card: int, usage: CardUsage, ids: Mapping[int, int], asked_at: float
    ) -> None:
        """Raise each command's `device_bytes` to what its processes have on this card."""
        taken: Counter[int] = Counter()
        for pid, size in usage.processes.items():
            taken[ids[pid]] += size
        # A command on several cards is under the supervisor of the first.
        everyone = {id: each for s in self._slots for id, each in s.supervisor.running.items()}
        sizes = {everyone[id]: size for id, size in taken.items() if id in everyone}
        for running, size in (sizes or self._of_a_lone_command(card, usage, asked_at)).items():
            running.device_bytes = max(running.device_bytes, size)

    def _of_a_lone_command(
        self, card: int, usage: CardUsage, asked_at: float
    ) -> dict[Running, int]:
        """In a container the tool may name no process of ours. Then the card's growth counts."""
        slots = [slot for slot in self._slots if slot.card_number == card]
        commands = {each for slot in slots for each in slot.supervisor.running.values()}
        idle = self._survey.idle_usages.get(card)
        if not idle or len(commands) != 1 or any(slot.lock.holders() for slot in slots):
            return {}
        grown = idle.free_bytes - usage.free_bytes
        return {each: grown for each in commands if each.started_at < asked_at}
