"""Read an older suite file as one of today."""

from typing import Any

from npuflow.sources.suite_file.field_types import ItemError, parse_cards, parse_flag


def migrated(keys: Any) -> Any:
    """`card: false` becomes `cards: 0`. All else means the same, whatever the file's version."""
    if not isinstance(keys, dict) or "card" not in keys:
        return keys
    try:
        uses_card = parse_flag(keys["card"])
        keys = {"cards": str(int(uses_card))} | keys
        if uses_card != (parse_cards(keys["cards"]) > 0):
            raise ValueError('this has both "card" and "cards". Keep "cards" only.')
    except ValueError as error:
        raise ItemError("card", str(error)) from None
    del keys["card"]
    return keys
