"""A card and its health, as plain frozen values."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

Device = Literal["ascend", "cuda", "host"]


@dataclass(frozen=True, slots=True)
class Card:
    """What one run gets. Each chip of a board with several is a card of its own."""

    device: Device
    id: str
    """Physical: what `--cards`, NPUFLOW_CARD and reports use."""
    logical_id: str
    """What the vendor's runtime calls it here. Each container counts its own cards from 0."""
    kind: str
    """Such as "Ascend 910B4", or "host"."""
    key: str
    """Names the physical card host-wide, from inside a container too. Safe in a file name."""
    env: Mapping[str, str] = field(default_factory=dict, hash=False)
    """The vendor's variables for a run that must see this card and no other."""
    address: tuple[str, ...] = ()
    """What the vendor's tool calls it: board and chip for npu-smi, the UUID for nvidia-smi."""


NO_CARD_ENV = dict.fromkeys(
    ("ASCEND_RT_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "NPUFLOW_CARD"), ""
)
"""The variables for a process that must see no card."""


def ascending(cards: Iterable[Card]) -> tuple[Card, ...]:
    """Each once, by physical id. Card 10 follows card 9."""
    return tuple(sorted(set(cards), key=lambda card: (len(card.id), card.id)))


def card_env(cards: Sequence[Card]) -> dict[str, str]:
    """The variables for a run that must see these cards and no others. `cards` ascend."""
    names = cards[0].env if cards else {}
    # A value that all have in common, such as ASCEND_DEVICE_ID=0, is no list.
    env = {name: ",".join(dict.fromkeys(card.env[name] for card in cards)) for name in names}
    return env | {"NPUFLOW_CARD": ",".join(card.id for card in cards)}


@dataclass(frozen=True, slots=True)
class CardHealth:
    state: Literal["ok", "sick", "unknown"]
    detail: str = ""


@dataclass(frozen=True, slots=True)
class Inventory:
    """What a back end finds on this machine."""

    cards: tuple[Card, ...] = ()
    hidden: Mapping[str, str] = field(default_factory=dict)
    """By physical id, the setting that hides a card from the caller."""
    notices: tuple[str, ...] = ()
    absence: str = ""
    """Why there is no card."""
