"""Choose the kind of card and the cards for a run, and ask after their health."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from npuflow.devices import ascend, cuda
from npuflow.devices.card import Card, CardHealth, Device, Inventory
from npuflow.suites.errors import InputError, MachineError, NpuflowError

DEFAULT_HOST_CARDS = ("0", "1")

_INVENTORIES = {"ascend": ascend.inventory, "cuda": cuda.inventory}
_HEALTH_QUERIES = {"ascend": ascend.health, "cuda": cuda.health}


@dataclass(frozen=True, slots=True)
class Found:
    device: Device
    cards: tuple[Card, ...]
    """At least one."""
    notices: tuple[str, ...] = ()


def find_cards(
    device: str,
    wanted: Sequence[str] | None,
    *,
    required: str | None = None,
    environ: Mapping[str, str],
    logical: bool = False,
) -> Found:
    """The `wanted` cards, or every visible one.

    `wanted` holds physical ids, or logical ones if `logical`. `required` is the kind of card that
    the suite asks for; it settles what "auto" means.
    """
    kind = required if device == "auto" and required else device
    ids = None if wanted is None else _checked(wanted)
    if kind == "host":
        return Found("host", _host_cards(ids))
    if kind != "auto" and kind not in _INVENTORIES:
        raise InputError(f"{kind!r} is not a kind of card. Use auto, ascend, cuda or host.")
    absences = []
    for vendor in _INVENTORIES if kind == "auto" else (kind,):
        inventory = _INVENTORIES[vendor](environ)
        if inventory.cards:
            cards = _select(inventory, ids, logical)
            return Found(cards[0].device, cards, inventory.notices)
        absences.append(inventory.absence)
    why = "; ".join(absences)
    if kind == "auto":
        notice = f"No accelerator was found ({why}), so cases run on host cards: slots on the CPU."
        return Found("host", _host_cards(ids), (notice,))
    asker = "The suite" if device == "auto" else "--device"
    raise MachineError(
        f"{asker} asks for {kind} cards, and this machine has none: {why}. "
        "Check the driver and PATH, or pass --device host to run with no card."
    )


def check_health(card: Card, environ: Mapping[str, str]) -> CardHealth:
    """Blocks for as long as the vendor's tool takes, up to its time limit."""
    if card.device == "host":
        return CardHealth("ok")
    try:
        return _HEALTH_QUERIES[card.device](card, environ)
    except NpuflowError as error:
        return CardHealth("unknown", str(error))


def presmoke_arch(cards: Sequence[Card]) -> str | None:
    """The arch that all of `cards` have, if presmoke knows it."""
    archs = {_arch(card.kind) for card in cards}
    return archs.pop() if len(archs) == 1 else None


def _arch(kind: str) -> str | None:
    if re.match(r"Ascend (950|910_95)", kind):
        return "dav-3510"
    # The 910A, the 910 Pro and a 910B with no number after it are an older arch.
    return "dav-2201" if re.match(r"Ascend 910($|B.|[C_])", kind) else None


def _checked(wanted: Sequence[str]) -> list[str]:
    ids = [card.strip() for card in wanted if card.strip()]
    if not ids:
        raise InputError("The list of cards is empty. Name some, such as 0,1, or leave it out.")
    card, count = Counter(ids).most_common(1)[0]
    if count > 1:
        raise InputError(
            f"Card {card} is listed {count} times. For several runs on a card, use --npu-slots."
        )
    return ids


def _host_cards(ids: Sequence[str] | None) -> tuple[Card, ...]:
    for name in ids or ():
        if not re.fullmatch(r"\w[\w.-]{0,63}", name, re.ASCII):
            raise InputError(
                f"{name!r} cannot name a host card. Use up to 64 letters and digits, "
                "with commas between cards: 0,1."
            )
    return tuple(
        Card("host", name, name, "host", f"host-{name}") for name in ids or DEFAULT_HOST_CARDS
    )


def _select(inventory: Inventory, ids: Sequence[str] | None, logical: bool) -> tuple[Card, ...]:
    by_id = {card.logical_id if logical else card.id: card for card in inventory.cards}
    visible = {name: card for name, card in by_id.items() if card.id not in inventory.hidden}
    device = inventory.cards[0].device
    if not visible:
        settings = " and ".join(dict.fromkeys(inventory.hidden.values()))
        raise InputError(
            f"Every {device} card is hidden by {settings}. "
            "Change or unset it, or pass --device host to run with no card."
        )
    choice = f"Choose from {', '.join(visible)} ({'logical' if logical else 'physical'} ids)."
    for name in ids or ():
        if name not in by_id:
            raise InputError(f"This machine has no {device} card {name!r}. {choice}")
        if name not in visible:
            setting = inventory.hidden[by_id[name].id]
            raise InputError(f"Card {name} is hidden by {setting}. {choice}")
    return tuple(visible[name] for name in ids or visible)
