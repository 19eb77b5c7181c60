"""AMD cards, from `rocm-smi`, or from `amd-smi` where that is missing."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from npuflow.devices.card import COUNTED_FROM_0, Card, CardHealth, CardUsage, Inventory
from npuflow.devices.vendor_tool import ask, locate
from npuflow.devices.visibility import hidden_by, hidden_by_container, shown_by
from npuflow.suites.errors import MachineError

TOOL, NEWER_TOOL = "rocm-smi", "amd-smi"
VARIABLE = "ROCR_VISIBLE_DEVICES"

# HIP chooses among the cards that VARIABLE leaves, by the first of these that has a value.
_HIPS_VARIABLES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
# The name of a process, the number of its cards, its memory in bytes, and two more figures.
_PROCESS_MEMORY = re.compile(r", ([0-9]+), [^,]*, [^,]*$")

_Fields = dict[str, Any]


class _ListedGpu(NamedTuple):
    id: str
    bus: str
    uuid: str
    """As ROCm's variables spell it. Empty if the card has none."""
    node: int
    """The runtime counts the cards in the order of their nodes, and the tools by their buses."""
    name: str


def is_installed(environ: Mapping[str, str]) -> bool:
    return bool(locate(TOOL, environ) or locate(NEWER_TOOL, environ))


def inventory(environ: Mapping[str, str]) -> Inventory:
    if not is_installed(environ):
        return Inventory(absence=f"neither {TOOL} nor {NEWER_TOOL} is on PATH")
    cards = _cards(environ)
    shown, hidden = cards, hidden_by_container("AMD_VISIBLE_DEVICES", environ, cards, _is_id)
    if VARIABLE in environ:
        shown = _shown_by(environ[VARIABLE], cards)
        hidden |= hidden_by(VARIABLE, environ, cards, shown)
    if variable := next(filter(environ.get, _HIPS_VARIABLES), None):
        hidden |= hidden_by(variable, environ, shown, _shown_by(environ[variable], shown))
    return Inventory(tuple(cards), hidden, absence="AMD's tool lists no card")


def health(card: Card, environ: Mapping[str, str]) -> CardHealth:
    """The tools have no verdict on a card. But they leave out one that the driver has lost."""
    if card.address in [each.address for each in _cards(environ)]:
        return CardHealth("ok", "AMD's tool lists it")
    return CardHealth("sick", "AMD's tool no longer lists it")


def usage(cards: Sequence[Card], environ: Mapping[str, str]) -> dict[str, CardUsage]:
    return _usage_by_rocm_smi(environ) if locate(TOOL, environ) else _usage_by_amd_smi(environ)


def _usage_by_rocm_smi(environ: Mapping[str, str]) -> dict[str, CardUsage]:
    """It gives one figure for all the cards of a process, and does not say which they are."""
    answer = _ask_for_json(TOOL, ("--showmeminfo", "vram", "--showuse", "--showpids"), environ)
    processes = {}
    for name, row in _flat(answer).items():
        if re.fullmatch("pid[0-9]+", name) and (size := _PROCESS_MEMORY.search(str(row))):
            processes[int(name.removeprefix("pid"))] = int(size[1])
    found = {}
    for index, fields in _by_index(answer).items():
        total, used = (_number(fields.get(f"vram total {p}memory (b)")) for p in ("", "used "))
        if total and used is not None:
            busy = _share(fields.get("gpu use (%)"))
            found[index] = CardUsage(total, total - used, busy, processes)
    return found


def _usage_by_amd_smi(environ: Mapping[str, str]) -> dict[str, CardUsage]:
    metrics = _ask_amd_smi("metric", "--mem-usage", "--usage", environ=environ)
    listed: dict[str, _Fields] = {}
    with suppress(MachineError):
        listed = _ask_amd_smi("process", environ=environ)
    found = {}
    for index, fields in metrics.items():
        total, used = (_number(fields.get(f"{p}_vram"), unit=2**20) for p in ("total", "used"))
        rows = map(_flat, listed.get(index, {}).get("process_list") or ())
        sizes = [(row.get("pid"), row.get("vram_mem")) for row in rows]
        processes = {pid: n for pid, n in sizes if isinstance(pid, int) and isinstance(n, int)}
        if total and used is not None:
            busy = _share(fields.get("gfx_activity"))
            found[index] = CardUsage(total, total - used, busy, processes)
    return found


def _cards(environ: Mapping[str, str]) -> list[Card]:
    """In the runtime's order."""
    listed = _from_rocm_smi(environ) if locate(TOOL, environ) else _from_amd_smi(environ)
    # The partitions of one card can share its UUID and its bus.
    uuids, buses = Counter(gpu.uuid for gpu in listed), Counter(gpu.bus for gpu in listed)
    cards = []
    for logical, gpu in enumerate(sorted(listed, key=lambda gpu: (gpu.node, int(gpu.id)))):
        known_as = gpu.uuid if gpu.uuid and uuids[gpu.uuid] == 1 else str(logical)
        place = gpu.bus if buses[gpu.bus] == 1 else f"{gpu.bus}-{gpu.id}"
        key = "rocm-" + re.sub(r"[^\w.]", "-", place.lower())
        env = {VARIABLE: known_as} | dict.fromkeys(_HIPS_VARIABLES, COUNTED_FROM_0)
        cards.append(Card("rocm", gpu.id, str(logical), gpu.name, key, env, (key,)))
    return cards


def _from_rocm_smi(environ: Mapping[str, str]) -> list[_ListedGpu]:
    asked = ("--showuniqueid", "--showbus", "--showproductname")
    cards = _by_index(_ask_for_json(TOOL, asked, environ))
    return [
        _ListedGpu(
            index,
            str(fields.get("pci bus", index)),
            _uuid(fields.get("unique id")),
            _number(fields.get("node id")) or 0,
            str(fields.get("card series") or "AMD GPU"),
        )
        for index, fields in cards.items()
    ]


def _from_amd_smi(environ: Mapping[str, str]) -> list[_ListedGpu]:
    try:
        cards = _ask_amd_smi("list", "-e", environ=environ)
    except MachineError:  # older versions lack -e
        cards = _ask_amd_smi("list", environ=environ)
    chips: dict[str, _Fields] = {}
    with suppress(MachineError):
        chips = _ask_amd_smi("static", "--asic", environ=environ)
    return [
        _ListedGpu(
            index,
            str(fields.get("bdf", index)),
            _uuid(fields.get("hip_uuid")),
            _number(fields.get("hip_id", fields.get("node_id"))) or 0,
            str(chips.get(index, {}).get("market_name") or "AMD GPU"),
        )
        for index, fields in cards.items()
    ]


def _by_index(answer: Any) -> dict[str, _Fields]:
    """The fields of each card in an answer of `rocm-smi`."""
    cards = answer.items() if isinstance(answer, dict) else ()
    return {name[4:]: _flat(card) for name, card in cards if re.fullmatch("card[0-9]+", name)}


def _ask_amd_smi(*arguments: str, environ: Mapping[str, str]) -> dict[str, _Fields]:
    answer = _ask_for_json(NEWER_TOOL, arguments, environ)
    cards = map(_flat, answer.get("gpu_data", ()) if isinstance(answer, dict) else answer)
    return {str(fields["gpu"]): fields for fields in cards if isinstance(fields.get("gpu"), int)}


def _ask_for_json(tool: str, arguments: Sequence[str], environ: Mapping[str, str]) -> Any:
    """Warnings can come before and after it."""
    answer = ask(tool, *arguments, "--json", environ=environ)
    for start in re.finditer(r"^[\[{]", answer.text, re.MULTILINE):
        with suppress(ValueError):
            found = json.JSONDecoder().raw_decode(answer.text, start.start())[0]
            if "error" not in found:
                return found
    raise MachineError(
        f"{answer.complaint}, not a list of cards. Check the driver, and that you are in the "
        "group that owns /dev/kfd. To run with no card, pass --device host."
    )


def _flat(card: Any) -> _Fields:
    """Versions differ in the case of a field's name, and in the section that holds it."""
    fields: _Fields = {}
    for name, value in card.items() if isinstance(card, dict) else ():
        if isinstance(value, dict) and "value" not in value:
            fields |= _flat(value)
        else:
            fields[name.lower()] = value["value"] if isinstance(value, dict) else value
    return fields


def _number(value: object, unit: int = 1) -> int | None:
    """Such as 283 or "283 MB". None for "N/A"."""
    digits = re.match(r"[0-9]+", str(value))
    return int(digits[0]) * unit if digits else None


def _share(percent: object) -> float | None:
    return None if (number := _number(percent)) is None else number / 100


def _uuid(value: object) -> str:
    """`rocm-smi` drops the leading zeros, which the runtime needs."""
    digits = re.fullmatch(r"(?:0x|GPU-)([0-9a-fA-F]{1,16})", str(value))
    return f"GPU-{int(digits[1], 16):016x}" if digits and int(digits[1], 16) else ""


def _shown_by(value: str, cards: Sequence[Card]) -> list[Card]:
    def names(entry: str, card: Card) -> bool:
        return entry == str(cards.index(card)) or _is_uuid(entry, card)

    return shown_by(value, cards, names)


def _is_id(entry: str, card: Card) -> bool:
    return entry == card.id or _is_uuid(_uuid(entry), card)


def _is_uuid(entry: str, card: Card) -> bool:
    return entry.startswith("GPU-") and card.env[VARIABLE].lower().startswith(entry.lower())
