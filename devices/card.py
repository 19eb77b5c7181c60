"""A card and its health, as plain frozen values."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from npuflow.suites.frozen import frozen

Device = Literal["ascend", "cuda", "rocm", "other", "host"]
"""An "other" card is known only by its id, and by the variable that selects it."""

DeviceChoice = Literal["auto", "ascend", "cuda", "rocm", "host"]

COUNTED_FROM_0 = "0,1,..."
"""In `Card.env`: the variable numbers the cards that another variable has already chosen."""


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
    """The vendor's variables that select this card. Read them through `card_env`."""
    address: tuple[str, ...] = ()
    """What the vendor's tool calls it: board and chip for npu-smi, the UUID for nvidia-smi."""
    one_process: bool = False
    """Whether the driver lets only one process use it at a time."""
    memory_bytes: int | None = field(default=None, compare=False)
    free_memory_bytes: int | None = field(default=None, compare=False)
    """At the start of the run. Both are known only after `with_free_memory`."""


NO_CARD_ENV = dict.fromkeys(
    ("ASCEND_RT_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "NPUFLOW_CARD"),
    "",
)


def no_card_env(cards: Sequence[Card]) -> dict[str, str]:
    """The variables for a process that must see no card, in a run that has these."""
    return NO_CARD_ENV | {name: "" for card in cards if card.device == "other" for name in card.env}


def ascending(cards: Iterable[Card]) -> tuple[Card, ...]:
    """Each once, by physical id. Card 10 follows card 9."""
    return tuple(sorted(set(cards), key=lambda card: (len(card.id), card.id)))


def vendor_env(cards: Sequence[Card]) -> dict[str, str]:
    """The vendor's variables for a process that must see these cards alone. `cards` ascend."""
    env = {}
    for name, value in cards[0].env.items() if cards else ():
        if value == COUNTED_FROM_0:
            env[name] = ",".join(map(str, range(len(cards))))
        else:  # a value that all have in common, such as ASCEND_DEVICE_ID=0, is no list
            env[name] = ",".join(dict.fromkeys(card.env[name] for card in cards))
    return env


def card_env(cards: Sequence[Card]) -> dict[str, str]:
    """The variables for a run that has been given these cards."""
    return vendor_env(cards) | {"NPUFLOW_CARD": ",".join(card.id for card in cards)}


@frozen()
class CardHealth:
    state: Literal["ok", "degraded", "sick", "unknown"]
    """A degraded card works, but should rest while a better one is there."""
    detail: str = ""


@frozen()
class CardUsage:
    total_bytes: int
    free_bytes: int
    """What a further process could get."""
    busy: float | None = None
    """The share of about the last second in which it worked."""
    processes: Mapping[int, int] = field(default_factory=dict)
    """The bytes of each process. In a container, their pids may be those of the host."""


@frozen()
class Inventory:
    """What a back end finds on this machine."""

    cards: tuple[Card, ...] = ()
    hidden: Mapping[str, str] = field(default_factory=dict)
    """By physical id, the setting that hides a card from the caller."""
    notices: tuple[str, ...] = ()
    absence: str = ""
    """Why there is no card."""
