"""A slot of a card: its lock, its supervisor, and the executors whose processes have seen it."""

import asyncio
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from npuflow.devices.card import Card, ascending, card_env
from npuflow.devices.locks import CardLock, nested_key
from npuflow.processes.commands import Supervisor
from npuflow.records.events import SlotState
from npuflow.sources.executor import Executor, Placement

POLL_S = 0.02  # for locks that others hold or want; our own hand-offs never wait for it


@dataclass(slots=True, eq=False)
class Slot:
    number: int
    """Among the slots of all cards."""
    card_number: int
    card: Card
    lock: CardLock
    supervisor: Supervisor
    fds: Sequence[int]
    """What its commands inherit: its lock, and those of the run's names."""
    state: SlotState = SlotState.FREE
    shown: SlotState = SlotState.FREE
    is_open: bool = False
    runs: int = 0
    """Under way on it. Shares make several, and a probe counts as one."""
    executors: Counter[Executor] = field(default_factory=Counter)
    """Those that may have a process on it, each with the number of its runs there."""
    draining: bool = False
    """It is to be released once its runs have ended."""
    releasing: bool = False
    wedged: bool = False
    """A process that cannot be killed keeps the lock, so we must not unlock it."""
    idle_since_s: float = 0.0

    @property
    def is_kept(self) -> bool:
        return any(executor.keeps(self.number) for executor in self.executors)

    async def end_idle_processes(self, but: Executor | None = None) -> None:
        """A process keeps its memory on the card for as long as it lives."""
        others = [executor for executor in self.executors if executor is not but]
        keepers = [each for each in others if each.keeps(self.number) and not self.releasing]
        others = [executor for executor in others if executor not in keepers]
        idle = [executor for executor in others if not self.executors[executor]]
        await asyncio.gather(
            *(executor.leave(self.number) for executor in others),
            *(executor.make_room(self.number) for executor in keepers),
        )
        for executor in idle:
            if self.executors[executor] == 0:
                del self.executors[executor]


def card_locks(
    cards: Sequence[Card], per_card: int, priority: int, owner: str
) -> list[tuple[Card, CardLock]]:
    """One for each slot. A card that an outer run gave to our caller gets another key."""
    given = os.environ.get("NPUFLOW_CARD", "").split(",")
    locks = []
    for card in cards:
        if card.id in given:
            card = replace(card, key=nested_key(card.key))
        locks += [(card, CardLock(card.key, n, per_card, priority, owner)) for n in range(per_card)]
    return locks


def make_slots(
    locks: Sequence[tuple[Card, CardLock]],
    per_card: int,
    environ: Mapping[str, str],
    held_fds: Sequence[int],
    name_fds: Sequence[int],
) -> list[Slot]:
    slots = []
    for number, (card, lock) in enumerate(locks):
        fds = (*lock.fds, *name_fds)
        supervisor = Supervisor(environ, exclusive=True, held_fds=held_fds, inherited_fds=fds)
        slots.append(Slot(number, number // per_card, card, lock, supervisor, fds))
    return slots


def placement_on(slots: Sequence[Slot], further: Sequence[Slot] = ()) -> Placement:
    """From now on, the commands of the first slot inherit the locks of all, `further` ones too."""
    supervisor = slots[0].supervisor
    supervisor.inherited_fds = list({fd for slot in (*slots, *further) for fd in slot.fds})
    cards = ascending(slot.card for slot in slots)
    return Placement(supervisor, cards, tuple(slot.number for slot in slots), card_env(cards))
