"""Turn RESOURCE_GROUPS into cards or a share of one, and into CTest's resource variables."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from npuflow.devices.card import Card
from npuflow.sources.ctest.listing import ListedTest
from npuflow.suites.errors import InputError

CARD_TYPES = ("gpus", "npus")

Spec = Mapping[str, Mapping[str, int]]
"""The slots of each resource, by its type and its id."""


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


@dataclass(frozen=True, slots=True)
class _Grant:
    group: int
    kind: str
    slots: int
    resource: int | str
    """A place among the test's cards, or the id of another kind of resource."""


@dataclass(frozen=True, slots=True)
class ResourceGrants:
    cards: float = 0
    shortage: str = ""
    """Why the test cannot run."""
    grants: tuple[_Grant, ...] = ()

    @property
    def other_types(self) -> list[str]:
        return sorted({grant.kind for grant in self.grants} - set(CARD_TYPES))

    def variables(self, cards: Sequence[Card]) -> dict[str, str]:
        """An override may have given the test fewer cards than it declared, or none."""
        if not self.grants or (self.cards and not cards):
            return {}
        kinds: dict[str, set[str]] = {}
        given: dict[str, list[str]] = {}
        for grant in self.grants:
            name, place = f"CTEST_RESOURCE_GROUP_{grant.group}", grant.resource
            resource = place if isinstance(place, str) else cards[place % len(cards)].logical_id
            kinds.setdefault(name, set()).add(grant.kind)
            given.setdefault(f"{name}_{grant.kind.upper()}", []).append(
                f"id:{resource},slots:{grant.slots}"
            )
        env = {"CTEST_RESOURCE_GROUP_COUNT": str(len(kinds))}
        env |= {name: ",".join(sorted(own)) for name, own in kinds.items()}
        env |= {name: ";".join(own) for name, own in given.items()}
        if cards and cards[0].device == "cuda":
            env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # the order of the ids
        return env


def allocate(test: ListedTest, spec: Spec | None, cards: Sequence[Card]) -> ResourceGrants:
    """`spec` is None while the test that generates it has not run. Cards are then taken whole."""
    wanted = [
        (group, each[".type"], each["slots"])
        for group, described in enumerate(test.values("RESOURCE_GROUPS"))
        for each in described["requirements"]
    ]
    used: dict[str, list[int]] = {}
    grants = {}
    width = 0.0
    for number, (group, kind, slots) in sorted(enumerate(wanted), key=lambda each: -each[1][2]):
        known = (spec or {}).get(kind, {})
        loads = used.setdefault(kind, [0] * len(wanted if kind in CARD_TYPES else known))
        if kind in CARD_TYPES:
            size = max(1, slots) if spec is None else _slots_per_card(known, cards)
            sizes = [size] * len(wanted)
        else:
            sizes = list(known.values())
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


def _slots_per_card(known: Mapping[str, int], cards: Sequence[Card]) -> int:
    """The least, since a test may get any of the run's cards."""
    own = [known[card.logical_id] for card in cards if card.logical_id in known]
    return min(own or known.values(), default=1)


def _shortage(kind: str, slots: int, sizes: Iterable[int]) -> str:
    most = max(sizes, default=0)
    have = "too few are left" if most >= slots else f"the largest has {most}"
    return (
        f'RESOURCE_GROUPS wants {slots} slots of one of the "{kind}", and {have}. '
        "Give the slots with CTest's --resource-spec-file"
    )
