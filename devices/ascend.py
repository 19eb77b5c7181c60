"""Huawei Ascend cards, from `npu-smi` and the /dev/davinciN nodes."""

import glob
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from npuflow.devices.card import Card, CardHealth, CardUsage, Inventory
from npuflow.devices.vendor_tool import ask, locate
from npuflow.devices.visibility import container_entries, hidden_by
from npuflow.suites.errors import MachineError
from npuflow.suites.frozen import frozen

TOOL = "npu-smi"
VARIABLE = "ASCEND_RT_VISIBLE_DEVICES"
DEFAULT_NODES = "/dev/davinci[0-9]*"
ACCEPTED_ALARMS = "NPUFLOW_ACCEPT_ALARMS"

_CONTAINERS_VARIABLE = "ASCEND_VISIBLE_DEVICES"
# 4, 4-7, or as Kubernetes has it: Ascend910-4, and Ascend910-2c-100-4 for a part of that chip.
_GIVEN = re.compile(r"(?:(?:Ascend|npu)\w*-(?:[\w.]+-)*)?(\d{1,9})(?:-(\d{1,9}))?", re.ASCII)
# A chip has two rows in `npu-smi info`. The last cell of the second starts with the use of its AI
# cores, and ends with the memory that kernels use, in MB. A table of processes follows.
_USAGE_ROWS = re.compile(
    r"^\| *(\d+) .*\n\| *(\d+) [^|]*\|[^|]*\| *(\d*)[^|]*? (\d+) */ *(\d+) *\|\s*$", re.MULTILINE
)
_PROCESS_ROW = re.compile(r"^\| *(\d+) +(\d+) *\| *(\d+) *\|.*\| *(\d+) *\|\s*$", re.MULTILINE)
_CHIP_OPTION_REFUSED = 215
# A container may see just one chip of these boards, so the board's id does not name the chip.
_SEVERAL_TO_A_BOARD = re.compile(r"310(?!B)|910(C|_93|$)", re.IGNORECASE)


@frozen()
class Chip:
    """A row of `npu-smi info -m`."""

    board: int
    number: int
    """On its board."""
    logical: int
    physical: int | None
    name: str


def is_installed(environ: Mapping[str, str]) -> bool:
    return bool(locate(TOOL, environ) or _node_numbers(_nodes(environ)[1]))


def inventory(environ: Mapping[str, str]) -> Inventory:
    pattern, matches = _nodes(environ)
    chosen = _node_numbers(matches)
    # The runtime counts every node that it can see, whichever of them the pattern picks.
    folders = {path.parent for path in matches}
    nodes = sorted(chosen.union(*(_node_numbers(folder.glob("davinci*")) for folder in folders)))
    notices: tuple[str, ...] = ()
    if locate(TOOL, environ):
        cards = _cards_of(_list_chips(environ), nodes)
        absence = f"{TOOL} lists no card"
    else:
        cards = [_card(physical, logical) for logical, physical in enumerate(nodes)]
        absence = f"{TOOL} is not on PATH and nothing matches {pattern}"
        notices = (f"{TOOL} is not on PATH: the cards are those of {pattern}, health unknown.",)
    listed = environ.get(VARIABLE, "")
    shown = _visible_to_runtime(listed, cards) if VARIABLE in environ else cards
    hidden = hidden_by(VARIABLE, environ, cards, shown)
    read = [card.logical_id for card in cards if card.id not in hidden]
    if hidden and read and len(read) < len(re.findall("[0-9]+", listed)):
        notices += (
            f"{VARIABLE}={listed} shows only {','.join(read)}, since the runtime "
            "stops at the first id that it cannot take. The ids must ascend, must exist, and must "
            "have only commas between them.",
        )
    given = environ.get(_CONTAINERS_VARIABLE, "")
    if given != listed:  # a run sets both to the same logical ids, and so does presmoke
        hidden |= hidden_by(_CONTAINERS_VARIABLE, environ, cards, _given_to_container(given, cards))
    hidden |= {str(node): f"NPU_CARD_DEV_GLOB={pattern}" for node in nodes if node not in chosen}
    return Inventory(tuple(cards), hidden, notices, absence)


def health(card: Card, environ: Mapping[str, str]) -> CardHealth:
    if not card.address:
        return CardHealth("unknown", f"{TOOL} did not list this card")
    board, chip = card.address
    query = ("info", "-t", "health", "-i", board)
    answer = ask(TOOL, *query, "-c", chip, environ=environ)
    if answer.rc == _CHIP_OPTION_REFUSED:  # as on a 950
        answer = ask(TOOL, *query, environ=environ)
    accepted = _alarm_codes(environ.get(ACCEPTED_ALARMS, ""))
    return parse_health(answer.text, accepted) or CardHealth("unknown", answer.complaint)


def usage(cards: Sequence[Card], environ: Mapping[str, str]) -> dict[str, CardUsage]:
    text = ask(TOOL, "info", environ=environ).text
    ids, processes = {card.address: card.id for card in cards}, _PROCESS_ROW.findall(text)
    return {
        ids[board, chip]: CardUsage(
            total_bytes=int(total) << 20,
            free_bytes=(int(total) - int(used)) << 20,
            busy=int(busy) / 100 if busy else None,
            processes={
                int(pid): int(mb) << 20 for *at, pid, mb in processes if at == [board, chip]
            },
        )
        for board, chip, busy, used, total in _USAGE_ROWS.findall(text)
        if (board, chip) in ids
    }


def parse_health(text: str, accepted: Collection[str] = ()) -> CardHealth | None:
    fields: dict[str, str] = {}
    for line in text.splitlines():
        name, _, value = line.partition(":")
        fields.setdefault(name.strip().lower(), value.strip())  # the board's Mcu may follow
    status = fields.get("health status") or fields.get("health")
    if not status:
        return None
    errors = (fields.get(name, "") for name in ("error code", "error information"))
    detail = ", ".join([f"{TOOL} says {status}", *(e for e in errors if e not in ("", "NA"))])
    if status.lower() in ("ok", "warning"):
        return CardHealth("ok", detail)
    # Several codes may take several lines.
    listed = re.search(r"(?i)error code\s*:([^:]*)", text)
    if status.lower() == "alarm" and listed and (codes := _alarm_codes(listed[1])):
        if all(code in accepted for code in codes):
            return CardHealth("ok", f"{detail}, which {ACCEPTED_ALARMS} accepts")
        setting = f"{ACCEPTED_ALARMS}={','.join(dict.fromkeys([*accepted, *codes]))}"
        detail += f" (if that alarm is harmless, set {setting})"
    return CardHealth("sick" if status.lower() in ("alarm", "critical") else "unknown", detail)


def _alarm_codes(text: str) -> list[str]:
    return re.findall(r"\b(?:0X)?([0-9A-F]{4,})\b", text.upper())


def parse_chips(text: str) -> list[Chip] | None:
    """The chips of `npu-smi info -m` in logical order, or None if this is not that table."""
    lines = iter(text.lower().splitlines())
    header = next((line for line in lines if "npu id" in line and "chip name" in line), None)
    if header is None:
        return None
    columns = re.findall(r"\S.*?(?:id|name|count)\b|\S+", header)
    chips: list[Chip] = []
    for line in text.splitlines():
        # Only the name, which comes last, can hold a space.
        row = dict(zip(columns, line.strip().split(maxsplit=len(columns) - 1), strict=False))
        ids = (row.get("npu id", ""), row.get("chip id", "0"))
        logical = row.get("chip logic id", str(len(chips)))
        physical, name = row.get("chip phy-id", ""), row.get("chip name", "mcu")
        if all(map(str.isdecimal, (*ids, logical))) and name.lower() != "mcu":
            known = int(physical) if physical.isdecimal() else None
            chips.append(Chip(int(ids[0]), int(ids[1]), int(logical), known, name))
    return sorted(chips, key=lambda chip: chip.logical)


def _list_chips(environ: Mapping[str, str]) -> list[Chip]:
    answer = ask(TOOL, "info", "-m", environ=environ)
    chips = parse_chips(answer.text)
    if chips is None or (answer.rc and not chips):
        raise MachineError(
            f"{answer.complaint}, not a table of chips. Check the driver, and that you are in "
            "the group that owns /dev/davinci*. To run with no card, pass --device host."
        )
    return chips


def _nodes(environ: Mapping[str, str]) -> tuple[str, list[Path]]:
    """The pattern for the device nodes, and what it matches."""
    pattern = environ.get("NPU_CARD_DEV_GLOB") or DEFAULT_NODES
    return pattern, [Path(path) for path in glob.glob(pattern)]  # noqa: PTH207 (it is absolute)


def _node_numbers(paths: Iterable[Path]) -> set[int]:
    matches = (re.fullmatch(r"\D*([0-9]+)", path.name) for path in paths)
    return {int(match[1]) for match in matches if match}


def _cards_of(chips: Sequence[Chip], nodes: Sequence[int]) -> list[Card]:
    by_physical = dict(zip(_physical_ids(chips, nodes), chips, strict=True))
    if nodes and set(nodes) < set(by_physical):
        # The tool sees the whole host, but the runtime counts only the nodes that it was given.
        by_physical = {
            node: replace(by_physical[node], logical=logical) for logical, node in enumerate(nodes)
        }
    cards = [_card(physical, chip.logical, chip) for physical, chip in by_physical.items()]
    if all(map(_is_whole_board, chips)):
        # A container may give its nodes other numbers, but the NPU ID is the same everywhere.
        return [replace(card, key=f"ascend-{card.address[0]}") for card in cards]
    return cards


def _is_whole_board(chip: Chip) -> bool:
    return chip.physical is None and not chip.number and not _SEVERAL_TO_A_BOARD.search(chip.name)


def _physical_ids(chips: Sequence[Chip], nodes: Sequence[int]) -> Sequence[int]:
    """The N of each chip's /dev/davinciN."""
    stated = [chip.physical for chip in chips if chip.physical is not None]
    boards = [chip.board for chip in chips]
    if len(stated) == len(chips):
        return stated
    if len(nodes) == len(chips) and sorted(boards) != list(nodes):
        return nodes  # a 310P's board id has nothing to do with its nodes
    if max(Counter(boards).values()) == 1:
        return boards
    return [chip.logical for chip in chips]


def _card(physical: int, logical: int, chip: Chip | None = None) -> Card:
    model = re.sub(r"(?i)^ascend\s*", "", chip.name) if chip else ""
    return Card(
        device="ascend",
        id=str(physical),
        logical_id=str(logical),
        kind=f"Ascend {model}".strip(),
        key=f"ascend-{physical}",
        env={
            VARIABLE: str(logical),
            _CONTAINERS_VARIABLE: str(logical),
            "ASCEND_DEVICE_ID": "0",
            "NPU_DEVICE_ID": "0",
        },
        address=(str(chip.board), str(chip.number)) if chip else (),
    )


def _visible_to_runtime(value: str, cards: Sequence[Card]) -> Sequence[Card]:
    """As the runtime reads it: ascending logical ids, up to the first bad id or stray character."""
    by_logical = {int(card.logical_id): card for card in cards}
    visible: list[Card] = []
    listed = re.match(r"[0-9]{1,9}(,[0-9]{1,9})*", value)
    for logical in map(int, listed[0].split(",") if listed else ()):
        if logical not in by_logical or (visible and logical <= int(visible[-1].logical_id)):
            break
        visible.append(by_logical[logical])
    return visible


def _given_to_container(value: str, cards: Sequence[Card]) -> Sequence[Card]:
    """A privileged container sees every card of its host, whichever of them it was given."""
    spans = [_GIVEN.fullmatch(entry) for entry in container_entries(value)]
    ranges = [range(int(span[1]), int(span[2] or span[1]) + 1) for span in spans if span]
    # With no more cards than ids, the engine has applied the list, and may have renamed the cards.
    if not ranges or len(cards) <= sum(map(len, ranges)):
        return cards
    return [card for card in cards if any(int(card.id) in ids for ids in ranges)]
