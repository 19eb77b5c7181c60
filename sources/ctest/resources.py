"""Turn RESOURCE_GROUPS into cards or a share of one, and into CTest's resource variables."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from npuflow.devices.card import Card
from npuflow.sources.ctest.listing import ListedTest
from npuflow.sources.ctest.visible_cards import shown_by
from npuflow.suites.errors import InputError
from npuflow.suites.frozen import frozen

CARD_TYPES = ("gpus", "npus")

Spec = Mapping[str, Mapping[str, int]]
"""The slots of each resource, by its type and its id."""
CardIds = Mapping[str, Mapping[Card, str]]
"""What a specification calls each card, by type."""


class _Resource(BaseModel, defer_build=True):
    id: str
    slots: NonNegativeInt = 1


class _SpecFile(BaseModel, defer_build=True):
    local: list[dict[str, list[_Resource]]] = Field(max_length=1)


def read_spec(path: Path) -> Spec:
    try:
        sockets = _SpecFile.model_validate_json(path.read_text(encoding="utf-8-sig")).local
    except OSError as error:
        problem = error.strerror
    except UnicodeError:
        problem = "it is not UTF-8 text"
    except ValidationError as error:
        first = error.errors()[0]
        problem = ": ".join(filter(None, (".".join(map(str, first["loc"])), first["msg"])))
    else:
        types = sockets[0] if sockets else {}
        return {kind: {each.id: each.slots for each in found} for kind, found in types.items()}
    raise InputError(f"{path}: cannot be read as a resource specification: {problem}.")


def card_ids(spec: Spec, cards: Sequence[Card], environ: Mapping[str, str]) -> CardIds:
    """A card that the specification lacks has no id."""
    shown = shown_by(environ, cards)
    return {kind: _ids(list(spec[kind]), cards, shown) for kind in CARD_TYPES if spec.get(kind)}


def _ids(ids: list[str], cards: Sequence[Card], shown: Sequence[str] | None) -> dict[Card, str]:
    """An id is a card's number on the host, unless the ids just count the cards that are shown."""
    by_number = {card: card.logical_id for card in cards if card.logical_id in ids}
    are_numbers = all(map(str.isdecimal, ids))
    if not any(card.env for card in cards):  # slots on the CPU have no numbers of their own
        return by_number or dict(zip(cards, ids, strict=False))
    counts = shown and set(ids) == set(map(str, range(min(len(ids), len(shown)))))
    if are_numbers and not counts:
        return by_number
    ids = sorted(ids, key=int) if are_numbers else ids
    entries = shown or map(str, range(len(ids)))
    return {
        card: name
        for name, entry in zip(ids, entries, strict=False)
        for card in cards
        if entry == card.logical_id or (not entry.isdecimal() and _has_name(card, entry))
    }


def _has_name(card: Card, start: str) -> bool:
    return any(value.startswith(start) for value in (*card.address, *card.env.values()))


@frozen()
class _Grant:
    group: int
    kind: str
    slots: int
    resource: int | str
    """A place among the test's cards, or the id of another kind of resource."""


@frozen()
class ResourceGrants:
    cards: float = 0
    shortage: str = ""
    """Why the test cannot run."""
    grants: tuple[_Grant, ...] = ()

    @property
    def other_types(self) -> list[str]:
        return sorted({grant.kind for grant in self.grants} - set(CARD_TYPES))

    def variables(self, cards: Sequence[Card], ids: CardIds) -> dict[str, str]:
        """An override may have given the test fewer cards than it declared, or none."""
        if not self.grants or (self.cards and not cards):
            return {}
        kinds: dict[str, set[str]] = {}
        given: dict[str, list[str]] = {}
        for grant in self.grants:
            name, place = f"CTEST_RESOURCE_GROUP_{grant.group}", grant.resource
            if isinstance(place, str):
                resource = place
            else:
                card = cards[place % len(cards)]
                resource = ids.get(grant.kind, {}).get(card, card.logical_id)
            kinds.setdefault(name, set()).add(grant.kind)
            given.setdefault(f"{name}_{grant.kind.upper()}", []).append(
                f"id:{resource},slots:{grant.slots}"
            )
        env = {"CTEST_RESOURCE_GROUP_COUNT": str(len(kinds))}
        env |= {name: ",".join(sorted(own)) for name, own in kinds.items()}
        env |= {name: ";".join(own) for name, own in given.items()}
        return env


def allocate(test: ListedTest, spec: Spec | None, ids: CardIds) -> ResourceGrants:
    """With no specification, CTest limits nothing. Each group then takes a whole card."""
    wanted = [
        (group, each[".type"], each["slots"])
        for group, described in enumerate(test.values("RESOURCE_GROUPS"))
        for each in described["requirements"]
    ]
    used: dict[str, list[int]] = {}
    grants = {}
    width = 0.0
    for number, (group, kind, slots) in sorted(enumerate(wanted), key=lambda each: -each[1][2]):
        known = spec.get(kind, {}) if spec is not None else {"0": sum(each[2] for each in wanted)}
        loads = used.setdefault(kind, [0] * len(wanted if kind in CARD_TYPES else known))
        sizes = list(known.values())
        if kind in CARD_TYPES:
            # A test may get any of the run's cards, so the smallest one counts.
            least = min([known[n] for n in ids.get(kind, {}).values()] or sizes, default=0)
            sizes = [max(1, slots) if spec is None else least] * len(wanted)
        place = next((n for n, size in enumerate(sizes) if loads[n] + slots <= size), None)
        if place is None:
            return ResourceGrants(shortage=_shortage(kind, slots, sizes))
        loads[place] += slots
        if kind in CARD_TYPES:
            width = max(width, place + 1 if place else max(loads[0], 1) / max(sizes[0], 1))
        resource = place if kind in CARD_TYPES else list(known)[place]
        grants[number] = _Grant(group, kind, slots, resource)
    whole_or_share = int(width) if width >= 1 else width
    return ResourceGrants(whole_or_share, grants=tuple(grants[number] for number in sorted(grants)))


def _shortage(kind: str, slots: int, sizes: Iterable[int]) -> str:
    most = max(sizes, default=0)
    have = "too few are left" if most >= slots else f"the largest has {most}"
    return (
        f'RESOURCE_GROUPS wants {slots} slots of one of the "{kind}", and {have}. '
        "See the resource specification"
    )
