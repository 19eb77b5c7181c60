"""NVIDIA cards, from `nvidia-smi`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from npuflow.devices.card import Card, CardHealth, CardUsage, Inventory
from npuflow.devices.vendor_tool import ToolAnswer, ask, locate
from npuflow.devices.visibility import container_entries, hidden_by, hidden_by_container, shown_by
from npuflow.suites.errors import InputError, MachineError

TOOL = "nvidia-smi"
VARIABLE = "CUDA_VISIBLE_DEVICES"
NODES = Path("/dev")

_CONTAINERS_VARIABLE = "NVIDIA_VISIBLE_DEVICES"
_ROW = re.compile(r"^ *([0-9]+), *([A-Za-z0-9-]+|\[N/A\]), *([^,]*), *(.*\S)", re.MULTILINE)
_LISTED = re.compile(r"^GPU (\d+):|^ +MIG (\S+) +Device +(\d+): \(UUID: (\S+)\)", re.MULTILINE)
# The last figure of each may be "[N/A]".
_USAGE_ROW = re.compile(r"^ *(\d+), *(\d+) MiB, *(\d+) MiB, *(\d*)", re.MULTILINE)
_PROCESS_ROW = re.compile(r"^ *([\w-]+), *(\d+), *(\d*)", re.MULTILINE)
_NOT_FOUND = 6
# Not found, a loose power cable, a fault with interrupts, fallen off the bus.
_SICK_EXITS = (_NOT_FOUND, 8, 10, 15)
_SICK_WORDS = re.compile(
    r"GPU is lost|GPU requires reset|Unable to determine the device handle"
    r"|GPU Recovery Action\s*: (?:Reset|Reboot|Drain and Reset)"
    r"|(?:Reset Required|Drain and Reset Recommended)\s*: Yes"  # before driver 570
    r"|Compute Mode\s*: Prohibited",
    re.IGNORECASE,
)
# The card still works, but its memory or its links wait for a repair at the next reset.
_DEGRADED_WORDS = re.compile(
    r"(?:\w+ Repair Pending|Pending(?: Page \w+)?|Remapping Failure Occurred|Unrepairable Memory)"
    r"\s*: Yes|GPU Recovery Action\s*: Drain P2P",
    re.IGNORECASE,
)


def is_installed(environ: Mapping[str, str]) -> bool:
    return bool(locate(TOOL, environ) or any(NODES.glob("nvidia[0-9]*")))


def inventory(environ: Mapping[str, str]) -> Inventory:
    if not locate(TOOL, environ):
        return Inventory(absence=f"{TOOL} is not on PATH")
    answer = _query("--query-gpu=index,uuid,compute_mode,name", environ)
    rows = _ROW.findall(answer.text)
    if not rows:
        if answer.rc == _NOT_FOUND or (answer.rc == 0 and not answer.text.strip()):
            return Inventory(absence=f"{TOOL} lists no card")
        raise MachineError(
            f"{answer.complaint}, not a list of cards. Check the driver. "
            "To run with no card, pass --device host."
        )
    notices = [f"Some cards may be missing: {answer.complaint}."] if answer.rc else []
    value = environ.get(VARIABLE)
    # CUDA does not count a card that is lost, so the indices are then no longer its own.
    is_whole = not answer.rc and [row[0] for row in rows] == list(map(str, range(len(rows))))
    by_index = is_whole and "GPU-" not in (value or "")
    cards = [_card(index, uuid, mode, name, by_index) for index, uuid, mode, name in rows]
    given = container_entries(environ.get(_CONTAINERS_VARIABLE, ""))
    if re.search(r"MIG-|\d:\d", ",".join([value or "", *given])):
        cards = _with_mig_instances(cards, ask(TOOL, "-L", environ=environ).text)

    hidden = hidden_by_container(_CONTAINERS_VARIABLE, environ, cards, _names)
    if value is not None:
        shown = shown_by(value, cards, _names)
        _check_order(value, cards, shown, environ)
        hidden |= hidden_by(VARIABLE, environ, cards, shown)
        if 0 < len(shown) < min(len(cards), len(value.rstrip(", ").split(","))):
            notices.append(
                f"{VARIABLE}={value} shows only {','.join(card.id for card in shown)}, "
                "since CUDA stops at the first entry that names no card."
            )
    return Inventory(tuple(cards), hidden, tuple(notices))


def health(card: Card, environ: Mapping[str, str]) -> CardHealth:
    answer = ask(TOOL, "-q", "-i", *card.address, environ=environ)
    if words := _SICK_WORDS.search(answer.text):
        return CardHealth("sick", f"{TOOL} says {' '.join(words[0].split())}")
    if answer.rc:
        return CardHealth("sick" if answer.rc in _SICK_EXITS else "unknown", answer.complaint)
    if words := _DEGRADED_WORDS.search(answer.text):
        return CardHealth("degraded", f"it waits for a reset ({' '.join(words[0].split())})")
    return CardHealth("ok", f"{TOOL} reports no fault")


def usage(cards: Sequence[Card], environ: Mapping[str, str]) -> dict[str, CardUsage]:
    """A MIG instance has none, since the tool gives the figures of its whole card."""
    text = _query("--query-gpu=index,memory.total,memory.free,utilization.gpu", environ).text
    rows = {index: figures for index, *figures in _USAGE_ROW.findall(text)}
    apps = _query("--query-compute-apps=gpu_uuid,pid,used_gpu_memory", environ).text if rows else ""
    found = {}
    for card in (card for card in cards if card.id in rows):
        total, free, busy = rows[card.id]
        own = [row for row in _PROCESS_ROW.findall(apps) if row[0] == card.address[0]]
        found[card.id] = CardUsage(
            total_bytes=int(total) << 20,
            free_bytes=0 if card.one_process and own else int(free) << 20,
            busy=int(busy) / 100 if busy else None,
            processes={int(pid): int(mib) << 20 for _, pid, mib in own if mib},
        )
    return found


def _query(query: str, environ: Mapping[str, str]) -> ToolAnswer:
    return ask(TOOL, query, "--format=csv,noheader", environ=environ)


def _card(index: str, uuid: str, mode: str, name: str, by_index: bool) -> Card:
    # A Jetson's UUID lacks the prefix by which the tools tell it from an index.
    known_as = uuid if uuid.startswith("GPU-") else index
    # Suites often call int() on the variable. By itself, CUDA would count the fastest card first.
    env = {VARIABLE: index if by_index else known_as, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    key = f"cuda-{index if uuid == '[N/A]' else uuid}"
    return Card("cuda", index, index, name, key, env, (known_as,), "Exclusive" in mode)


def _with_mig_instances(cards: Sequence[Card], listing: str) -> list[Card]:
    """Each instance takes the place of its card. Its id is NVIDIA's own, such as 0:2."""
    instances: dict[str, list[tuple[str, str, str]]] = {}
    for index, size, number, uuid in _LISTED.findall(listing):
        if index:
            own = instances[index] = []
        else:
            own.append((size, number, uuid))
    found = []
    for card in cards:
        for size, number, uuid in instances.get(card.id, ()):
            id, key = f"{card.id}:{number}", f"cuda-{uuid.replace('/', '-')}"
            found.append(
                Card("cuda", id, id, f"{card.kind} {size}", key, {VARIABLE: uuid}, card.address)
            )
        if not instances.get(card.id):
            found.append(replace(card, env={VARIABLE: card.address[0]}))
    return found


def _names(entry: str, card: Card) -> bool:
    """An index, or the start of a UUID."""
    uuid = card.key.removeprefix("cuda-")
    if entry in (card.id, card.env[VARIABLE], uuid.removeprefix("GPU-")):
        return True
    whole = uuid if uuid.startswith(("GPU-", "MIG-")) else f"GPU-{uuid}"
    return entry.startswith(("GPU-", "MIG-")) and whole.startswith(entry)


def _check_order(
    value: str, cards: Sequence[Card], shown: Sequence[Card], environ: Mapping[str, str]
) -> None:
    is_mixed = len({card.kind for card in cards}) > 1
    is_ambiguous = is_mixed and 0 < len(shown) < len(cards) and re.search(r"(^|,) *\d", value)
    if is_ambiguous and environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        raise InputError(
            f"{VARIABLE}={value} may mean other cards to CUDA than to {TOOL}, because this host "
            f"has several kinds. Set CUDA_DEVICE_ORDER=PCI_BUS_ID and use {TOOL}'s numbers, or "
            f"use the UUIDs that `{TOOL} -L` shows."
        )
