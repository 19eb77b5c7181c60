"""Read an older suite file as one of today."""

from collections.abc import Iterator
from typing import Any

from npuflow.sources.suite_file.document import Document, Place
from npuflow.sources.suite_file.field_types import parse_cards, parse_flag


def migrate(document: Document) -> None:
    """`card: false` becomes `cards: 0`. All else means the same, whatever the file's version."""
    for place, keys in _sections(document.root):
        if not isinstance(keys, dict) or "card" not in keys:
            continue
        try:
            uses_card = parse_flag(keys["card"])
            cards = parse_cards(keys.setdefault("cards", str(int(uses_card))))
        except ValueError as error:
            raise document.error((*place, "card"), str(error)) from None
        if uses_card != (cards > 0):
            message = 'this has both "card" and "cards". Keep "cards" only.'
            raise document.error((*place, "card"), message)
        del keys["card"]


def _sections(root: Any) -> Iterator[tuple[Place, Any]]:
    """The defaults, the cases and their overrides, whatever shape they have."""
    if isinstance(root, dict):
        yield ("defaults",), root.get("defaults")
    for index, entry in _items(root, "cases"):
        yield ("cases", index), entry
        for position, override in _items(entry, "overrides"):
            yield ("cases", index, "overrides", position), override


def _items(section: Any, key: str) -> Iterator[tuple[int, Any]]:
    if isinstance(section, dict) and isinstance(section.get(key), list):
        yield from enumerate(section[key])
