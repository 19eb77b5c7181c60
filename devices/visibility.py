"""Read the variables that hide cards, as the runtimes and the container engines do."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from npuflow.devices.card import Card

Names = Callable[[str, Card], bool]
"""Whether an entry of a variable names this card."""


def shown_by(value: str, cards: Sequence[Card], names: Names) -> list[Card]:
    """CUDA and ROCm stop at the first entry that does not name exactly one card."""
    shown: list[Card] = []
    for entry in map(str.strip, value.split(",")):
        named = [card for card in cards if names(entry, card)]
        if len(named) != 1 or named[0] in shown:
            break
        shown += named
    return shown


def container_entries(value: str) -> list[str]:
    """The cards that a device plugin gave to this container. None if the value lists no cards."""
    entries = [entry.strip() for entry in value.split(",")]
    if value.startswith("/"):  # NVIDIA's plugin can mount a file for each card in this folder
        entries = []
        with suppress(OSError):
            entries = sorted(path.name for path in Path(value).iterdir())
    entries = [entry.rpartition("=")[2] for entry in entries]  # as in nvidia.com/gpu=0
    return [] if {"all", "void"} & set(entries) else list(filter(None, entries))


def hidden_by_container(
    variable: str, environ: Mapping[str, str], cards: Sequence[Card], names: Names
) -> dict[str, str]:
    """A privileged container sees every card of its host, whichever of them it was given."""
    entries = container_entries(environ.get(variable, ""))
    # With no more cards than entries, the engine has applied the list, and renumbered the cards.
    if not entries or (len(cards) <= len(entries) and entries != ["none"]):
        return {}
    given = [card for card in cards if any(names(entry, card) for entry in entries)]
    return hidden_by(variable, environ, cards, given)


def hidden_by(
    variable: str, environ: Mapping[str, str], cards: Sequence[Card], shown: Sequence[Card]
) -> dict[str, str]:
    """As `Inventory.hidden` has it."""
    return {card.id: f"{variable}={environ[variable]}" for card in cards if card not in shown}
