"""Choose the kind of card and the cards for a run, and ask after their health."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from npuflow.devices import ascend, cuda, rocm
from npuflow.devices.card import Card, CardHealth, CardUsage, Device, Inventory
from npuflow.devices.vendor_tool import LIMIT_VARIABLE
from npuflow.suites.errors import InputError, MachineError, NpuflowError
from npuflow.suites.frozen import frozen
from npuflow.suites.quantities import split_ids

DEFAULT_HOST_CARDS = ("0", "1")

_FIRST_READING_S = 3.0


class _BackEnd(Protocol):
    """The module for one vendor's cards. A call that gets no answer raises MachineError."""

    VARIABLE: str
    """The one that selects its cards."""

    def is_installed(self, environ: Mapping[str, str]) -> bool:
        """Whether this machine is meant to have such cards. It starts no tool."""

    def inventory(self, environ: Mapping[str, str]) -> Inventory: ...
    def health(self, card: Card, environ: Mapping[str, str]) -> CardHealth: ...
    def usage(self, cards: Sequence[Card], environ: Mapping[str, str]) -> dict[str, CardUsage]: ...


_BACK_ENDS: dict[str, _BackEnd] = {"ascend": ascend, "cuda": cuda, "rocm": rocm}


@frozen()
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
    variable: str | None = None,
    environ: Mapping[str, str],
    logical: bool = False,
) -> Found:
    """The `wanted` cards, or every visible one.

    `wanted` holds physical ids, or logical ones if `logical`. What "auto" means is settled by
    `variable`, which selects the cards of some other vendor, or else by the kind that the suite
    has `required`.
    """
    ids = None if wanted is None else _checked(wanted)
    kind = required if device == "auto" and required else device
    if variable and not re.fullmatch(r"[A-Za-z_]\w{0,63}", variable, re.ASCII):
        raise InputError(f"{variable!r} cannot name a variable. Give one like MLU_VISIBLE_DEVICES.")
    if variable and device in ("auto", "other"):
        # Cards that a back end knows must have its locks, or two runs could share one.
        known = (name for name, each in _BACK_ENDS.items() if variable == each.VARIABLE)
        kind = next((name for name in known if _BACK_ENDS[name].is_installed(environ)), "other")
        if kind == "other":
            return Found("other", _other_cards(variable, ids, environ))
    if kind == "host":
        return Found("host", _host_cards(ids, variable, environ))
    if kind != "auto" and kind not in _BACK_ENDS:
        raise InputError(f"{kind!r} is not a kind of card. Use auto, ascend, cuda, rocm or host.")
    absences = {}
    for vendor in _BACK_ENDS if kind == "auto" else (kind,):
        inventory = _BACK_ENDS[vendor].inventory(environ)
        if inventory.cards:
            cards = _select(inventory, ids, logical)
            return Found(cards[0].device, cards, inventory.notices)
        absences[vendor] = inventory.absence
    fix = "Check the driver and PATH, or pass --device host to run with no card."
    if kind != "auto":
        asker = "The suite" if device == "auto" else "--device"
        raise MachineError(
            f"{asker} asks for {kind} cards, and this machine has none: {absences[kind]}. {fix}"
        )
    # On the CPU, the tests that need a card would skip themselves, and the run would be green.
    for vendor, back_end in _BACK_ENDS.items():
        if back_end.is_installed(environ):
            raise MachineError(
                f"This machine has a driver for {vendor} cards, but {absences[vendor]}. {fix}"
            )
    notice = "No vendor's tool is on PATH, so cases run on host cards: slots on the CPU."
    return Found(
        "host", _host_cards(ids, variable, environ), (f"No accelerator was found. {notice}",)
    )


def check_health(card: Card, environ: Mapping[str, str]) -> CardHealth:
    """Blocks for as long as the vendor's tool takes, up to its time limit."""
    if card.device not in _BACK_ENDS:
        return CardHealth("ok")
    try:
        return _BACK_ENDS[card.device].health(card, environ)
    except NpuflowError as error:
        return CardHealth("unknown", str(error))


def read_usage(cards: Sequence[Card], environ: Mapping[str, str]) -> dict[str, CardUsage]:
    """By id, for those of the cards of which their tool tells. Blocks like `check_health`."""
    if not cards or cards[0].device not in _BACK_ENDS:
        return {}
    try:
        found = _BACK_ENDS[cards[0].device].usage(cards, environ)
    except NpuflowError:
        return {}
    return {c.id: found[c.id] for c in cards if c.id in found and found[c.id].total_bytes}


def with_free_memory(cards: Sequence[Card], environ: Mapping[str, str]) -> tuple[Card, ...]:
    """The run waits for this, so it has a shorter time limit, unless the user has set one."""
    usages = read_usage(cards, {LIMIT_VARIABLE: str(_FIRST_READING_S), **environ})
    return tuple(
        replace(card, memory_bytes=usage.total_bytes, free_memory_bytes=usage.free_bytes)
        if (usage := usages.get(card.id))
        else card
        for card in cards
    )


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


def _host_cards(
    ids: Sequence[str] | None, variable: str | None, environ: Mapping[str, str]
) -> tuple[Card, ...]:
    """A run on these has locked no real card, so it must see none."""
    env = {each.VARIABLE: "" for each in _BACK_ENDS.values() if each.is_installed(environ)}
    if variable:
        env[variable] = ""
    names = _plain_names(ids or DEFAULT_HOST_CARDS)
    return tuple(Card("host", name, name, "host", f"host-{name}", env) for name in names)


def _other_cards(
    variable: str, ids: Sequence[str] | None, environ: Mapping[str, str]
) -> tuple[Card, ...]:
    """No tool lists them, so they are those that the user names."""
    value = environ.get(variable, "all")
    visible = None if value == "all" else split_ids(value) or []
    names = _plain_names(list(dict.fromkeys(ids or visible or ())))
    if not names:
        raise InputError(f"Name the cards for {variable}, as in --cards 0,1. No tool lists them.")
    for name in names:
        if visible is not None and name not in visible:
            raise InputError(f"Card {name} is hidden by {variable}={value}. Change or unset it.")
    kind = variable.removesuffix("_VISIBLE_DEVICES")
    return tuple(Card("other", n, n, kind, f"{variable}-{n}", {variable: n}) for n in names)


def _plain_names(ids: Sequence[str]) -> Sequence[str]:
    """They become parts of the names of lock files."""
    for name in ids:
        if not re.fullmatch(r"\w[\w.-]{0,63}", name, re.ASCII):
            raise InputError(
                f"{name!r} cannot name a card. Use up to 64 letters and digits, "
                "with commas between cards: 0,1."
            )
    return ids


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
