"""How many slots each card of a run gets, and how much memory they have between them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import ceil

from npuflow.devices.card import Card
from npuflow.devices.discovery import with_free_memory
from npuflow.devices.locks import holders
from npuflow.scheduling.card_memory import CONTEXT_BYTES
from npuflow.scheduling.workload import Pools
from npuflow.sources.registry import sources
from npuflow.suites.messages import Notify
from npuflow.suites.options import MAX_SLOTS
from npuflow.suites.suite import Suite

_MOST_AUTO_SLOTS = 16
_IDLE_WORKERS_PART = 3  # under `auto`, idle workers may take a third of a card


def with_slots(
    pools: Pools,
    asked: str | None,
    suite: Suite,
    cards: Sequence[Card],
    environ: Mapping[str, str],
    notify: Notify,
) -> Pools:
    """`asked` is `--npu-slots`. Without it, the suite's own tool may ask, as with `pytest -n 8`."""
    if asked == "auto":
        pools = replace(pools, slots=_MOST_AUTO_SLOTS, slots_adapt=True)
    elif asked:
        pools = replace(pools, slots=int(asked))
    elif pools.cards and (workers := _workers_asked(suite, environ)):
        pools = replace(pools, slots=min(ceil(workers / pools.cards), MAX_SLOTS), workers=workers)
    if pools.slots > 1 and (lone := [card.id for card in cards if card.one_process]):
        notify(f"Card {lone[0]} allows only one process at a time, so no card is shared.")
        return replace(pools, slots=1, slots_adapt=False)
    if pools.slots == 1 and not any(0 < case.cards < 1 for case in suite.cases):
        return pools
    free = tuple(map(_free_bytes, with_free_memory(cards, environ)))
    if pools.slots_adapt and any(free):
        fitting = max(1, max(free) // _IDLE_WORKERS_PART // CONTEXT_BYTES)
        pools = replace(pools, slots=min(pools.slots, fitting))
    return replace(pools, card_free_bytes=free)


def _workers_asked(suite: Suite, environ: Mapping[str, str]) -> int:
    asked = (sources()[entry.source].workers_asked(entry, environ) for entry in suite.entries)
    return max(filter(None, asked), default=0)


def _free_bytes(card: Card) -> int:
    """What another run of ours has on the card will be free by the time that we get it."""
    return (card.memory_bytes if holders(card.key) else card.free_memory_bytes) or 0
