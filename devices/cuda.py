"""NVIDIA cards, from `nvidia-smi`."""

import re
from collections.abc import Mapping, Sequence

from npuflow.devices.card import Card, CardHealth, Inventory
from npuflow.devices.vendor_tool import ask, locate
from npuflow.suites.errors import MachineError

TOOL = "nvidia-smi"

_ROW = re.compile(r"^ *([0-9]+), *([A-Za-z0-9-]+|\[N/A\]), *(.*\S)", re.MULTILINE)
_NOT_FOUND = 6
# Not found, a loose power cable, a fault with interrupts, fallen off the bus.
_SICK_EXITS = (_NOT_FOUND, 8, 10, 15)
_SICK_WORDS = re.compile(
    r"GPU is lost|GPU requires reset|Unable to determine the device handle"
    r"|GPU Recovery Action\s*: (?:Reset|Reboot|Drain and Reset)",
    re.IGNORECASE,
)


def inventory(environ: Mapping[str, str]) -> Inventory:
    if not locate(TOOL, environ):
        return Inventory(absence=f"{TOOL} is not on PATH")
    answer = ask(TOOL, "--query-gpu=index,uuid,name", "--format=csv,noheader", environ=environ)
    cards = [_card(*row) for row in _ROW.findall(answer.text)]
    if not cards:
        if answer.rc == _NOT_FOUND or (answer.rc == 0 and not answer.text.strip()):
            return Inventory(absence=f"{TOOL} lists no card")
        raise MachineError(
            f"{answer.complaint}, not a list of cards. Check the driver. "
            "To run with no card, pass --device host."
        )
    notices = [f"Some cards may be missing: {answer.complaint}."] if answer.rc else []
    value = environ.get("CUDA_VISIBLE_DEVICES")
    visible = cards if value is None else _visible(value, cards)
    hidden = {card.id: f"CUDA_VISIBLE_DEVICES={value}" for card in cards if card not in visible}
    if hidden and visible and len(visible) < len((value or "").rstrip(", ").split(",")):
        notices.append(
            f"CUDA_VISIBLE_DEVICES={value} shows only {','.join(card.id for card in visible)}, "
            "since CUDA stops at the first entry that names no card."
        )
    orders_differ = (
        len({card.kind for card in cards}) > 1 and environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
    )
    if hidden and orders_differ and re.match(r"\s*\d", value or ""):
        notices.append(
            f"CUDA_VISIBLE_DEVICES={value} is read in {TOOL}'s order, which can differ from "
            "CUDA's on cards of several kinds. List UUIDs to be sure."
        )
    return Inventory(tuple(cards), hidden, tuple(notices))


def health(card: Card, environ: Mapping[str, str]) -> CardHealth:
    answer = ask(TOOL, "-q", "-i", *card.address, environ=environ)
    if words := _SICK_WORDS.search(answer.text):
        return CardHealth("sick", f"{TOOL} says {' '.join(words[0].split())}")
    if answer.rc:
        return CardHealth("sick" if answer.rc in _SICK_EXITS else "unknown", answer.complaint)
    return CardHealth("ok", f"{TOOL} reports no fault")


def _card(index: str, uuid: str, name: str) -> Card:
    # CUDA and nvidia-smi count in different orders, and each container from 0. A UUID is sure.
    # A Jetson's lacks the prefix by which the tools tell it from an index, and it has one card.
    known_as = uuid if uuid.startswith("GPU-") else index
    key = f"cuda-{index if uuid == '[N/A]' else uuid}"
    return Card("cuda", index, index, name, key, {"CUDA_VISIBLE_DEVICES": known_as}, (known_as,))


def _visible(value: str, cards: Sequence[Card]) -> list[Card]:
    """As CUDA reads it: indices or unique starts of UUIDs, up to the first invalid entry."""
    visible = []
    for entry in map(str.strip, value.split(",")):
        named = [card for card in cards if entry == card.id or _starts_uuid(entry, card)]
        if len(named) != 1:
            break
        visible += named
    return visible


def _starts_uuid(entry: str, card: Card) -> bool:
    uuid = card.key.removeprefix("cuda-").removeprefix("GPU-")
    return entry == uuid or (entry.startswith("GPU-") and f"GPU-{uuid}".startswith(entry))
